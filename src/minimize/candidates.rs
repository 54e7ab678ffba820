//! Cases near a case. Nothing here runs a trial.

use std::collections::BTreeSet;

use super::Oracle;
use crate::case::{Case, Conditions, Pick, Plan, Stall, Value};
use crate::verdict::Failure;

/// Long enough to leave room for a lower rate, and short enough to make a trial cheap.
pub const SHORT_BURST: u32 = 16;

pub fn edited(case: &Case, edit: impl FnOnce(&mut Case)) -> Case {
    let mut case = case.clone();
    edit(&mut case);
    case
}

pub fn with_burst(case: &Case, burst: u32) -> Case {
    edited(case, |case| case.conditions.burst = burst)
}

pub fn with_param(case: &Case, name: &str, value: impl Into<Value>) -> Case {
    edited(case, |case| case.params = case.params.clone().with(name, value))
}

pub fn with_stalls(case: &Case, stalls: Vec<Stall>) -> Case {
    let Case { version, data_seed, .. } = *case;
    let (workload, params) = (case.workload.clone(), case.params.clone());
    let conditions = case.conditions.clone();
    Case { version, workload, params, data_seed, conditions, plan: Plan { stalls } }
}

pub fn with_stall(case: &Case, index: usize, edit: impl FnOnce(&mut Stall)) -> Case {
    edited(case, |case| edit(&mut case.plan.stalls[index]))
}

/// The case if it is valid. A few stalls that a smaller burst or grid would leave idle move into
/// it; many are left alone, since they would crowd each other out of their rows.
pub fn fitted(mut case: Case, oracle: &dyn Oracle) -> Option<Case> {
    case.conditions.validate().and(case.plan.validate()).ok()?;
    let (ctas, warps) = oracle.geometry(&case)?;
    if case.plan.stalls.len() <= FEW_STALLS {
        for stall in &mut case.plan.stalls {
            stall.launches = within(stall.launches, case.conditions.burst);
            stall.ctas = within(stall.ctas, ctas);
            if stall.ns < oracle.shortest_stall_ns() {
                stall.set_length(oracle.shortest_stall_ns());
            }
            if stall.warps & Stall::first_warps(warps) == 0 {
                stall.warps = 1 << (warps.clamp(1, 32) - 1);
            }
        }
    }
    Some(case)
}

/// A plan of at most this many stalls is worked on one stall at a time.
pub const FEW_STALLS: usize = 4;

fn within(pick: Pick, count: u32) -> Pick {
    match count {
        0 | 1 => Pick::ALL,
        _ if pick.first < count => pick,
        _ => Pick {
            first: pick.first.checked_rem(pick.every).unwrap_or(count).min(count - 1),
            ..pick
        },
    }
}

/// With the longest burst up to `factor` times its own that is valid: memory may not allow all.
pub fn lengthened(case: &Case, factor: u32, oracle: &dyn Oracle) -> Option<Case> {
    let burst = case.conditions.burst;
    let longest = burst.saturating_mul(factor).min(Conditions::MAX_BURST);
    std::iter::successors(Some(longest), |longer| Some(longer / 2))
        .take_while(|&longer| longer > burst)
        .find_map(|longer| fitted(with_burst(case, longer), oracle))
}

/// The stalls that a CTA really took in a launch, by the row rule of [`Plan`].
fn row(plan: &Plan, launch: u32, cta: u32) -> impl Iterator<Item = usize> {
    let picks = move |stall: &Stall| stall.launches.contains(launch) && stall.ctas.contains(cta);
    (0..plan.stalls.len()).filter(move |&at| picks(&plan.stalls[at])).take(Plan::STALLS_PER_CTA)
}

/// The stalls that the stuck CTAs took, the one that most of them share first.
pub fn suspects(plan: &Plan, failure: &Failure) -> Vec<usize> {
    let Failure::Hang(hang) = failure else { return Vec::new() };
    let stuck: BTreeSet<(u32, u32)> =
        hang.waits.iter().map(|wait| (wait.launch, wait.cta)).collect();
    let taken: Vec<usize> =
        stuck.iter().flat_map(|&(launch, cta)| row(plan, launch, cta)).collect();
    let mut suspects: Vec<usize> = BTreeSet::from_iter(taken.iter().copied()).into_iter().collect();
    suspects
        .sort_by_key(|&at| std::cmp::Reverse(taken.iter().filter(|&&other| other == at).count()));
    suspects
}

/// Every launch gets the rows of the one that failed.
pub fn focused(case: &Case, failure: &Failure) -> Option<Case> {
    let launch = failure.launch()?;
    let stalls = case.plan.stalls.iter().filter(|stall| stall.launches.contains(launch));
    Some(with_stalls(
        case,
        stalls.map(|stall| Stall { launches: Pick::ALL, ..stall.clone() }).collect(),
    ))
}

/// One stall alone in every launch: in every CTA of a short burst; in its own CTAs, since a race
/// between CTAs needs some that run free; and in every CTA of the whole burst.
pub fn alone(case: &Case, index: usize) -> [Case; 3] {
    let stall = Stall { launches: Pick::ALL, ..case.plan.stalls[index].clone() };
    let everywhere = with_stalls(case, vec![Stall { ctas: Pick::ALL, ..stall.clone() }]);
    let short = with_burst(&everywhere, case.conditions.burst.min(SHORT_BURST));
    [short, with_stalls(case, vec![stall]), everywhere]
}

/// Cases that may fail more often, those that keep a trial short first.
pub fn stronger(case: &Case, failure: &Failure, oracle: &dyn Oracle) -> Vec<Case> {
    let plan = &case.plan;
    let suspects = suspects(plan, failure).into_iter().take(FEW_STALLS);
    let mut cases: Vec<Case> = suspects.flat_map(|index| alone(case, index)).collect();
    cases.extend(focused(case, failure));
    let edits: [fn(&mut Stall); 5] = [
        |stall| stall.launches = Pick::ALL,
        |stall| stall.ctas = Pick::ALL,
        |stall| {
            if stall.ctas != Pick::ALL {
                stall.ctas = Pick { first: stall.ctas.first % 2, every: 2 };
            }
        },
        |stall| stall.set_length(stall.ns.saturating_mul(4)),
        |stall| {
            stall.cover_visits(
                stall.visits.skip.saturating_add(stall.visits.count).saturating_mul(4),
            )
        },
    ];
    if plan.stalls.len() <= FEW_STALLS {
        cases.extend(
            edits.map(|edit| edited(case, |case| case.plan.stalls.iter_mut().for_each(edit))),
        );
    }
    cases.extend(lengthened(case, 4, oracle));
    cases
}

/// Values from `min` up to `value`, in rising order, `per_octave` or so in each doubling. Each has
/// all but the top bits of `value`, or is round, so a failure that depends on a residue is kept.
pub fn ladder(min: i64, value: i64, per_octave: i64) -> Vec<i64> {
    let strides = (0..40).map(|bit| 1_i64 << bit).take_while(|&stride| stride < value);
    let rungs = strides.flat_map(|stride| {
        let same_residue = (0..2 * per_octave).map(move |times| value % stride + times * stride);
        same_residue.chain([stride, stride + 1])
    });
    let rungs: BTreeSet<i64> = rungs.chain([min, value / 2, value / 3]).collect();
    rungs.into_iter().filter(|rung| (min..value).contains(rung)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ladder_keeps_every_residue_close_above_any_threshold() {
        let rungs = ladder(1, 50_704, 8);
        assert!(rungs.len() < 160 && rungs[0] == 1, "{rungs:?}");
        for (threshold, modulus) in [(20_000, 64), (100, 8), (3000, 256)] {
            let kept = |rung: &&i64| **rung > threshold && *rung % modulus == 50_704 % modulus;
            assert!(*rungs.iter().find(kept).unwrap() <= threshold + threshold / 8);
        }
    }
}
