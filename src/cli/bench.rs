//! `stressd bench`.

use anyhow::Result;
use clap::ValueEnum;

use super::App;
use super::selftest::SelftestArgs;
use crate::bench::{self, Group};
use crate::error::Exit;

#[derive(clap::Args)]
pub struct BenchArgs {
    /// Only these measurements [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',', ignore_case = true)]
    only: Vec<Group>,
    #[command(flatten)]
    pub selftest: SelftestArgs,
}

pub fn measure(app: &App, options: &BenchArgs) -> Result<Exit> {
    let groups = if options.only.is_empty() { Group::value_variants() } else { &options.only };
    let measured = app.on_one_gpu(&options.selftest.hardware.gpu, |executor, session| {
        Ok(bench::measure(session, executor, &options.selftest.asked_for(), groups))
    })?;
    app.terminal.print(&measured, &measured)?;
    Ok(measured.exit)
}
