//! Adds both sides of its race to a wrong result of whole runs.

use anyhow::Result;

use crate::case::Stall;
use crate::corpus::{self, Stored};
use crate::finding::Sides;
use crate::findings::{Found, reports};
use crate::search::program::{RunPlan, Stalls};
use crate::target::Target;
use crate::target::command::runner::Runner;
use crate::verdict::Failure;

/// `in_a_capture` looks for them, given a kernel's symbol and the finding's one stall.
pub fn add_sides(
    runner: &mut Runner,
    found: &mut Found,
    in_a_capture: &mut dyn FnMut(&str, &Stall) -> Option<Sides>,
) -> Result<()> {
    let Some(Stored { finding, .. }) = corpus::holding(found.path.clone(), &found.id) else {
        return Ok(());
    };
    let (plan, cancel) = (finding.plan(), &runner.session.cancel);
    let (Stalls::Stored { symbol, stalls }, Some(minimal)) = (&plan.stalls, &finding.minimal)
    else {
        return Ok(());
    };
    let ([stall], Failure::Command(_), false) = (&**stalls, &minimal.failure, cancel.is_due())
    else {
        return Ok(());
    };
    runner.announce("looking for both sides of the race in a capture");
    let Some(mut sides) = in_a_capture(symbol, stall) else { return Ok(()) };
    // A capture also differs where only the order of atomics does, so the command has the last word.
    sides.late.launches = stall.launches;
    let stalls = Stalls::Stored { symbol: symbol.clone(), stalls: vec![sides.late.clone()] };
    let run = runner.trial(&RunPlan { stalls, ..plan }, Some(&minimal.failure), cancel)?;
    if run.failure().is_some_and(|failure| minimal.failure.is_like(failure)) {
        let stored = corpus::update(&found.path, |finding| finding.sides = Some(sides))?;
        reports::write(&stored)?;
        *found = Found { hits: found.hits, ..Found::of_first_hit(&stored, found.new) };
    }
    runner.keep_if_worse(run, &minimal.failure);
    Ok(())
}
