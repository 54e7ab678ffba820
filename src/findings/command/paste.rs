//! Looks for a line that brings a failure on when the user pastes it into their own file. Each one is
//! built into its module, with no sites and no fuses, and counts only if the command then fails with it.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::abi::wire::HEARTBEAT;
use crate::case::{Build, Frame, ProgramKernel, Stall};
use crate::finding::PastedLine;
use crate::report::{line_to_paste, slowed_by_line};
use crate::rewrite::preprocessed::Statements;
use crate::search::program::RunPlan;
use crate::sync::lock;
use crate::target::command::controls::Setup;
use crate::target::command::run::Run;
use crate::target::command::runner::{ReplacedModule, Runner};
use crate::target::{Prober, Target};
use crate::toolkit::nvcc::{ModuleSource, Rebuild};
use crate::toolkit::user_source;
use crate::verdict::{Failure, Rate};

/// The lines of the stall's inline chain that are tried, the innermost first.
const FRAMES: usize = 2;
/// All of them must fail, since the user will run it once.
const RUNS: u32 = 3;
/// No line is tried whose hang would have to stand for longer to be told from slow work.
const LONGEST_HANG: Duration = Duration::from_secs(10);

/// `failed` is the first hit, and `stall` the only one of its minimal case.
pub fn find_line(
    prober: &mut Prober<Runner>,
    failed: &Run,
    stall: &Stall,
    kernel: &ProgramKernel,
) -> Result<Option<PastedLine>> {
    let Some((key, rebuild)) = module_of(prober.target, failed, kernel) else { return Ok(None) };
    let Some(slowed_wait) = wait_to_outlast(prober, stall) else { return Ok(None) };
    prober.target.announce("building the kernel with a line to paste");
    let code = line_to_paste(stall, kernel);
    let (source, folder) = (&rebuild.translation.preprocessed, &rebuild.translation.folder);
    for frame in stall.site.frames.iter().filter(|frame| !frame.library).take(FRAMES) {
        let Ok(file) = folder.join(&frame.file).canonicalize() else { continue };
        let statements = Statements::of(source, |path| {
            folder.join(path).canonicalize().is_ok_and(|it| it == file)
        });
        let mut lines = [statements.at_or_above(frame.line), statements.below(frame.line)];
        lines.rotate_left(kernel.stalls_inside_a_line.into());
        for above in lines.into_iter().flatten().filter_map(|line| line_of(&file, frame, line)) {
            let (scratch, pasted) = (tempfile::tempdir()?, statements.with(&code, above.line));
            let is_over = || !prober.can_go_on();
            match rebuild.run(&pasted, scratch.path(), &is_over) {
                Err(error) => tracing::debug!("a line above {above} does not compile: {error:#}"),
                Ok(fatbin) => {
                    let module = ReplacedModule { key: key.clone(), fatbin, slowed_wait };
                    if let Some(rate) = always_fails(prober, module) {
                        return Ok(Some(PastedLine { code, above, rate }));
                    }
                }
            }
        }
    }
    Ok(None)
}

/// With its key. `None` where a run with a line in it would show nothing, or could hang for ever.
fn module_of(runner: &Runner, failed: &Run, kernel: &ProgramKernel) -> Option<(String, Rebuild)> {
    let untouched = |setup| [Setup::With(Build::Untouched), Setup::Bare].contains(&setup);
    // No module has fuses in such a run, and another kernel may wait for this one's wrong result.
    let can_wait = (lock(&runner.kernels).all.iter())
        .any(|known| known.functions.iter().flatten().any(|site| site.fuse.is_some()));
    let is_a_hang = matches!(failed.failure(), Some(Failure::Hang(_)));
    if runner.controls.rate(failed, untouched).hits > 0
        || runner.program.force_waits && (can_wait || is_a_hang)
    {
        return None;
    }
    let capability = runner.gpu(&failed.gpu).device.capability;
    let own = runner.modules.iter().filter(|module| module.kernels.contains(&kernel.symbol));
    own.filter(|module| module.builds.contains(&Build::Untouched))
        .find_map(|module| Some((module.key.clone(), ModuleSource::of(&module.key, capability)?)))
}

/// `None` if the file has changed since it was built, as far as the stall's own line shows.
fn line_of(file: &Path, stalled: &Frame, line: u32) -> Option<Frame> {
    let source = user_source(Path::new(""), file.to_str()?);
    let text = |line: u32| Some(source.text.as_ref()?.lines().nth(line as usize - 1)?.trim());
    let is_the_same = stalled.is_asm() || text(stalled.line)? == stalled.text;
    let (text, file) = (text(line)?.into(), source.name.clone());
    is_the_same.then_some(Frame { file, line, text, nth: 0, library: false })
}

/// How long a hang with the line must stand, since the line slows healthy work too.
fn wait_to_outlast(prober: &Prober<Runner>, stall: &Stall) -> Option<Duration> {
    if !matches!(prober.sought.failure, Failure::Hang(_)) {
        return Some(Duration::ZERO);
    }
    // Waits are counted in whole heartbeats, so a short one reads as none.
    let slowed = slowed_by_line(prober.target.baseline?.longest_wait + HEARTBEAT, stall);
    let timeout = prober.target.program.timeout.unwrap_or(LONGEST_HANG);
    (slowed <= LONGEST_HANG.min(timeout)).then_some(slowed)
}

fn always_fails(prober: &mut Prober<Runner>, module: ReplacedModule) -> Option<Rate> {
    let slowed_wait = module.slowed_wait;
    // With an exception it is no control, and what it does is not held against the program.
    let mut plan = RunPlan::control(Build::Untouched);
    plan.builds.exceptions.insert(module.key.clone(), Build::Untouched);
    prober.target.replaced_module = Some(module);
    let mut rate = Rate::default();
    while let Some(run) = prober.repeat(&plan) {
        let both_hang = [run.failure(), Some(&prober.sought.failure)];
        // With no fuse, a hang does not say at which wait it stands.
        let both_hang = both_hang.iter().all(|failure| matches!(failure, Some(Failure::Hang(_))));
        let is_stuck = run.as_control.longest_wait >= slowed_wait;
        rate.record(if both_hang { is_stuck } else { prober.is_hit(&run) });
        if rate.hits < rate.trials
            || rate.trials == RUNS
            || run.failure().is_some_and(Failure::is_costly)
        {
            break;
        }
    }
    prober.target.replaced_module = None;
    let is_enough = rate.trials == RUNS || !matches!(prober.sought.failure, Failure::Command(_));
    (rate.hits > 0 && rate.hits == rate.trials && is_enough).then_some(rate)
}
