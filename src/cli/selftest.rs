//! `stressd selftest`.

use anyhow::Result;

use super::App;
use super::flags::Hardware;
use crate::error::Exit;
use crate::hunt::fresh_seed;
use crate::{selftest, workload};

#[derive(clap::Args)]
pub struct SelftestArgs {
    /// Also run the specimens (kernels with a planted bug) that raise a device exception; each logs an
    /// Xid
    #[arg(long)]
    faults: bool,
    /// Only these specimens [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = specimen)]
    specimen: Vec<&'static str>,
    /// The same seed gives the same cases [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    pub hardware: Hardware,
}

fn specimen(name: &str) -> Result<&'static str, String> {
    let planted = || workload::all().iter().filter(|it| it.planted_failure().is_some());
    let names = || planted().map(|specimen| specimen.name());
    names()
        .find(|known| known.eq_ignore_ascii_case(name.trim()))
        .ok_or_else(|| format!("expected one of {}", names().collect::<Vec<_>>().join(", ")))
}

impl SelftestArgs {
    pub fn asked_for(&self) -> selftest::Selftest {
        let seed = self.seed.unwrap_or_else(fresh_seed);
        selftest::Selftest { seed, faults: self.faults, patches: true, only: self.specimen.clone() }
    }
}

pub fn prove(app: &App, options: &SelftestArgs) -> Result<Exit> {
    let proof = app.on_one_gpu(&options.hardware.gpu, |executor, session| {
        options.asked_for().run(session, executor)
    })?;
    app.terminal.print(&proof, &proof)?;
    Ok(proof.summary.exit())
}
