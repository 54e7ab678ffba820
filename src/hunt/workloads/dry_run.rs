//! `run --dry-run`: generates and compiles the first cases of a run, with no GPU.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::HuntRequest;
use super::feed::{self, Built, Feed};
use crate::abi::table::Fuse;
use crate::cancel::Cancel;
use crate::config::Config;
use crate::device::Device;
use crate::error::Cancelled;
use crate::hunt::summary::SkippedWorkload;
use crate::machine::harness_source;
use crate::toolkit::{Compiler, Toolkit};
use crate::workload::recipe_for;

#[derive(Serialize)]
pub struct DryRun {
    arch: String,
    workloads: Vec<Generated>,
    skipped_workloads: Vec<SkippedWorkload>,
    /// Of all the cases, plans included: the same for the same seed, target and tools.
    digest: String,
}

#[derive(Default, Serialize)]
struct Generated {
    workload: &'static str,
    cases: usize,
    shapes: usize,
    variants: usize,
    /// Summed over the variants.
    sites: usize,
    fuses: usize,
    notes: Vec<String>,
    example: String,
}

impl HuntRequest {
    /// `episodes` is for each workload, and each episode compiles one variant.
    pub fn dry_run(
        &self,
        device: &Device,
        episodes: u64,
        config: &Config,
        cancel: &Cancel,
    ) -> Result<DryRun> {
        let mut skipped_workloads = Vec::new();
        let search = self.search(device, 0, None, &mut skipped_workloads).map_err(|error| {
            let reasons: Vec<&str> =
                skipped_workloads.iter().map(|skipped| skipped.reason.as_str()).collect();
            error.context(format!("for {}, {}", device.arch(), reasons.join("; ")))
        })?;
        let toolkit = Toolkit::locate(config.tools.cuda.as_deref(), None);
        let compiler = Arc::new(Compiler::new(
            toolkit,
            crate::machine::sources(config.tools.kernels.as_deref())?,
            &device.arch(),
        )?);
        let episodes = 0..episodes * search.material.workloads().len() as u64;
        let mut feed = Feed::new(
            search,
            episodes,
            compiler.clone(),
            feed::compile_threads(config.run.compile_threads, 1),
            cancel,
        );
        compiler.build(&harness_source(), cancel)?;
        let mut workloads: BTreeMap<&str, Generated> = BTreeMap::new();
        let (mut digest, mut shapes, mut variants) =
            (Sha256::new(), HashSet::new(), HashSet::new());
        while let Some(Built { workload, episode, build, .. }) = feed.next()? {
            let generated = workloads
                .entry(workload)
                .or_insert_with(|| Generated { workload, ..Generated::default() });
            for case in &episode.cases {
                let recipe = recipe_for(case, device)?;
                let problem = recipe.problem()?;
                generated.shapes += usize::from(shapes.insert((
                    workload,
                    problem.m,
                    problem.n,
                    problem.k,
                    problem.batch,
                )));
                generated.cases += 1;
                digest.update(serde_json::to_vec(case)?);
            }
            if let Some(case) = episode.cases.first().filter(|_| generated.example.is_empty()) {
                generated.example = format!(
                    "{}; {}; {} stalls",
                    case.params,
                    case.conditions,
                    case.plan.stalls.len()
                );
            }
            if let Some(build) = build.filter(|build| variants.insert(build.cubin.clone())) {
                generated.variants += 1;
                generated.sites += build.stall_sites().count();
                generated.fuses += build
                    .sites
                    .iter()
                    .filter(|site| matches!(site.fuse, Some(Fuse::Forces | Fuse::RecordsOnly)))
                    .count();
                generated.notes.extend(build.note.clone());
            }
        }
        if cancel.is_due() {
            bail!(Cancelled);
        }
        let digest = hex::encode(&digest.finalize()[..8]);
        Ok(DryRun {
            arch: device.arch(),
            workloads: workloads.into_values().collect(),
            skipped_workloads,
            digest,
        })
    }
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Generated and compiled for {} (digest {}):", self.arch, self.digest)?;
        for Generated { workload, cases, shapes, variants, sites, fuses, notes, example } in
            &self.workloads
        {
            writeln!(
                f,
                "  {workload}: {cases} cases, {shapes} shapes, {variants} variants with {sites} sites and {fuses} fuses"
            )?;
            writeln!(f, "    such as {example}")?;
            notes.iter().try_for_each(|note| writeln!(f, "    in one variant {note}"))?;
        }
        self.skipped_workloads.iter().try_for_each(|SkippedWorkload { workload, reason }| {
            writeln!(f, "  {workload} was left out: {reason}")
        })
    }
}
