//! How many planted bugs stressd finds beside other ways, and how soon it is back after a hang.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::sanitizer::{self, SanitizerTally, SanitizerTool};
use super::{Bench, require_pass};
use crate::case::{Case, Conditions, Params, Pick, Plan, Stall, Visits};
use crate::error::Exit;
use crate::protocol::Job;
use crate::selftest::{Pursuit, Row, Twin};
use crate::target::worker::Mode;
use crate::target::{Outcome, Target};
use crate::verdict::Failure;
use crate::workload;

/// Plain repetition gets this long, or as long as the search took.
const PLAIN_LIMIT: Duration = Duration::from_secs(1);

/// A sleep ends at the timer's next tick, so even the longest is often too short.
const RECOVERY_PASSES: u32 = 30;

impl Bench<'_> {
    pub(super) fn specimens(&mut self) -> Result<()> {
        let proof = self.selftest.run(self.session, self.executor)?;
        self.go_on()?;
        self.measured.exit = self.measured.exit.max(proof.summary.exit());
        let rows = &proof.specimens;
        let mut notes: Vec<String> = Vec::new();
        let mut plainly = 0;
        self.executor.announce("repeating the specimens with no stalls");
        for row in rows {
            let specimen = workload::named(row.name)?;
            let pursuit = Pursuit::new(self.session, self.executor, specimen, self.selftest.seed);
            let limit = PLAIN_LIMIT.max(Duration::from_secs_f64(row.seconds));
            let plain = pursuit.run(self.executor, limit, false)?;
            plainly += u32::from(plain.hit.is_some());
            let result = if plain.hit.is_some() { "fails within" } else { "passes" };
            let row = row.to_string();
            notes.push(format!("{}; plain: {result} {} launches", row.trim_end(), plain.launches));
        }
        self.executor.stop()?;
        let sanitized = SanitizerTool::BOTH.map(|check| (check, self.sanitize(check, rows)));
        self.go_on()?;

        let found = rows.iter().filter(|row| row.found).count();
        let figure = self.record(format!("found, of {}", rows.len()), found as f64, "specimens");
        figure.beside("plain repetition", plainly.into());
        for (check, tally) in sanitized {
            match tally {
                Ok(SanitizerTally { flagged, undecided }) => {
                    let (specimens, twins): (Vec<_>, Vec<_>) = flagged
                        .into_iter()
                        .partition(|name| rows.iter().any(|row| row.name == *name));
                    let judged = rows
                        .iter()
                        .filter(|row| row.case.is_some() && !undecided.contains_key(row.name))
                        .count();
                    if judged > 0 {
                        let name =
                            format!("compute-sanitizer {check}, of the {judged} that it judged");
                        figure.beside(name, specimens.len() as f64);
                    }
                    notes.push(format!(
                        "{check} flags {specimens:?}, and of their fixed versions {twins:?}"
                    ));
                    let note = |(name, why)| format!("{check} gave no verdict on {name}: {why}");
                    notes.extend(undecided.into_iter().map(note));
                }
                Err(error) => notes.push(format!("{check} was not run: {error:#}")),
            }
        }
        figure.notes = notes;
        let slowest = rows.iter().map(|row| row.seconds).fold(0.0, f64::max);
        self.record("longest search for a specimen", slowest, "s");
        let flagged = rows.iter().filter(|row| row.twin == Twin::Flagged).count();
        self.record("flagged", flagged as f64, "twins");
        Ok(())
    }

    /// Each specimen and its twin get one launch of the shape on which stressd found it, with no
    /// stalls.
    fn sanitize(&self, check: SanitizerTool, rows: &[Row]) -> Result<SanitizerTally> {
        let (machine, gpu, cancel) =
            (&self.session.machine, &self.executor.gpu, &self.session.cancel);
        let tool = machine.toolkit.compute_sanitizer()?;
        self.executor.announce(&format!("running the specimens under {check}"));
        let mut jobs = Vec::new();
        for (name, case) in rows.iter().filter_map(|row| Some((row.name, row.case.as_ref()?))) {
            let conditions =
                Conditions { claimed_sms: case.conditions.claimed_sms, ..Conditions::default() };
            let twin = workload::twin_of(workload::named(name)?)?.name();
            for name in [name, twin] {
                let (workload, conditions) = (name.into(), conditions.clone());
                let case = Case { workload, conditions, plan: Plan::default(), ..case.clone() };
                jobs.push((name, self.executor.job(&case, cancel)?));
            }
        }
        let flags =
            |job: &Job| sanitizer::flags(&tool, check, &machine.worker, &gpu.uuid, job, cancel);
        sanitizer::tally(&jobs, flags)
    }

    /// The specimen's guard warp ends the hang after 4 s if nothing else does.
    pub(super) fn recovery(&mut self) -> Result<()> {
        let params =
            Params::default().with("m", self.executor.gpu.device.sms).with("unfused", 1_u32);
        let plain = Case::plain("double-arrive", params.with("k_tiles", 8_u32));
        self.pass(&plain)?;
        // It is not the search that is measured, so each warp is simply late at each site.
        let (sites, (_, warps)) = (self.sites(&plain)?, self.executor.recipe(&plain)?.geometry());
        let pairs = sites.iter().flat_map(|site| (0..warps).map(move |warp| (site, warp)));
        for (site, warp) in (0..RECOVERY_PASSES).flat_map(|_| pairs.clone()) {
            let (launches, ctas, visits) = (Pick::ALL, Pick::ALL, Visits { skip: 0, count: 1 });
            let (site, warps, ns) = (site.clone(), 1 << warp, Stall::MAX_NS);
            let stalls = vec![Stall { site, launches, ctas, warps, visits, ns }];
            let case = Case { plan: Plan { stalls }, ..plain.clone() };
            // The only launch starts within a millisecond of this, and is the last progress.
            let started = Instant::now();
            let trial = self.executor.run(&case, Mode::InPlace, &self.session.cancel)?;
            self.go_on()?;
            if let Outcome::Failed(Failure::Hang(_)) = trial.outcome {
                let (ended, dumped) = (started.elapsed(), trial.remains.dump().is_some());
                self.pass(&plain)?;
                let deadline = self.session.config.hang.deadline;
                self.record("from a hang with no fuse to the next launch", started.elapsed().as_secs_f64(), "s")
                    .note(format!("dumped ({dumped}) and killed after {ended:.2?}, with a deadline of {deadline:?}"));
                self.measured.exit =
                    self.measured.exit.max(if dumped { Exit::Clean } else { Exit::Failed });
                return Ok(());
            }
            // Its bug can also give a wrong result. A fault or a refusal would only come again.
            if !matches!(trial.outcome, Outcome::Failed(Failure::WrongResult(_))) {
                require_pass(trial)?;
            }
        }
        bail!("no stall made the specimen hang")
    }
}
