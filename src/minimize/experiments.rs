//! What a minimal case's failure depends on: the tables of a report.

use std::sync::Arc;

use super::candidates::{
    FEW_STALLS, edited, fitted, with_burst, with_param, with_stall, with_stalls,
};
use super::series::Series;
use super::statistics::trials_to_see;
use super::trials::Trials;
use super::{Effort, Oracle};
use crate::case::{Case, CoRunner, Conditions, Need, Site, Stall, Value};
use crate::finding::{SweepCell, Variation};
use crate::verdict::Rate;
use crate::workload::{Domain, Knob};

/// Hits enough to state a rate, and the fewest trials of an experiment that does not fail.
const ENOUGH: u32 = 40;
const MAX_TRIALS: u32 = 2000;

const SWEEP_SITES: usize = 16;
const SWEEP_NS: [u32; 6] = [100, 400, 1600, 6400, 25_000, 100_000];

/// When an experiment runs. Those that likely pass come first: they spend no hits, and say most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Control,
    Simpler,
    /// It restarts the worker.
    Unclaimed,
    Richer,
    /// It costs a compile.
    OtherVariant,
    IfTimeRemains,
}

type Change = (Turn, String, Case);

/// Changes one thing at a time. What a budget left unmeasured is there with no trials.
pub fn what_matters(
    minimal: &Case,
    rate: Rate,
    knobs: &[Knob],
    effort: Effort,
    oracle: &mut dyn Oracle,
) -> Vec<Variation> {
    let mut changes: Vec<Change> = Vec::new();
    for (turn, change, case) in
        [stall_changes(minimal), condition_changes(minimal), knob_changes(minimal, knobs)].concat()
    {
        let Some(case) = fitted(case, oracle) else { continue };
        let variants = changes.iter().filter(|(turn, ..)| *turn == Turn::OtherVariant).count();
        let turn =
            if turn == Turn::OtherVariant && variants >= 2 { Turn::IfTimeRemains } else { turn };
        if !oracle.alike(&case, minimal) && changes.iter().all(|(_, _, other)| *other != case) {
            changes.push((turn, change, case));
        }
    }
    changes.sort_by_key(|&(turn, ..)| turn);

    let max_trials = trials_to_see(rate.interval().0, 0.01).clamp(ENOUGH, MAX_TRIALS);
    let max_hits = if effort.hits.is_some() { 1 } else { ENOUGH };
    let mut trials = Trials::new(oracle, effort);
    let run = |(_, change, case): Change| {
        let run = trials.run_at_most(&case, max_trials, max_hits);
        // With no such note, a change that brings on another bug would read as a cure.
        let change = match run.others {
            0 => change,
            others => format!("{change} ({others} of these trials failed in another way)"),
        };
        let is_control =
            run.others == 0 && case.plan.stalls.is_empty() && !minimal.plan.stalls.is_empty();
        (!run.invalid).then_some(Variation { change, rate: run.rate, is_control })
    };
    changes.into_iter().filter_map(run).collect()
}

fn stall_changes(case: &Case) -> Vec<Change> {
    let stalls = &case.plan.stalls;
    let mut changes = vec![(Turn::Control, "no stall".into(), with_stalls(case, Vec::new()))];
    let Some(Stall { ns, .. }) = stalls.first() else { return changes };
    if (2..=FEW_STALLS).contains(&stalls.len()) {
        changes.extend(stalls.iter().enumerate().map(|(index, stall)| {
            let rest = edited(case, |case| drop(case.plan.stalls.remove(index)));
            (Turn::Simpler, format!("no stall of {} before {}", stall.who(), stall.site), rest)
        }));
    }
    if stalls.len() == 1 {
        let together = with_stall(case, 0, |stall| stall.warps = u32::MAX);
        changes.push((Turn::Simpler, "all warps of the CTA stall together".into(), together));
        for (turn, new) in [(Turn::Simpler, ns / 16), (Turn::Richer, ns.saturating_mul(4))] {
            let case = with_stall(case, 0, |stall| stall.set_length(new));
            changes.push((
                turn,
                format!("a stall of {} ns, not {ns}", case.plan.stalls[0].ns),
                case,
            ));
        }
    }
    changes
}

fn condition_changes(case: &Case) -> Vec<Change> {
    let old = &case.conditions;
    let with = |conditions| Case { conditions, ..case.clone() };
    let set = |edit: fn(&mut Conditions)| edited(case, |case| edit(&mut case.conditions));
    let mut changes: Vec<Change> = Vec::new();
    if old.burst > 1 {
        // A graph can hold no sync.
        let change =
            format!("a sync after each launch{}", if old.graph { ", and no graph" } else { "" });
        changes.push((
            Turn::Control,
            change,
            set(|new| (new.sync_each, new.graph) = (true, false)),
        ));
        changes.push((
            Turn::Simpler,
            format!("one launch, not {}", old.burst),
            with_burst(case, 1),
        ));
    }
    changes.extend(old.in_force().into_iter().map(|need| {
        let turn = if need == Need::ClaimedSms { Turn::Unclaimed } else { Turn::Simpler };
        (turn, format!("without {need}"), with(old.clone().without(need)))
    }));
    let mut add = |applies: bool, turn, change: &str, edit| {
        changes.extend(applies.then(|| (turn, change.into(), set(edit))));
    };
    let burst = old.burst > 1;
    add(true, Turn::Simpler, "no gap between launches", |new| new.gap_us = 0);
    add(true, Turn::Simpler, "a zeroed workspace", |new| new.dirty_workspace = false);
    add(burst && old.gap_us == 0, Turn::Simpler, "100 µs between launches", |new| {
        new.gap_us = 100
    });
    add(burst && old.streams == 1, Turn::Richer, "on 2 streams", |new| new.streams = 2);
    add(true, Turn::Richer, "replayed as a graph", |new| new.graph = true);
    add(
        old.co_runner == CoRunner::None,
        Turn::Richer,
        "beside a kernel that takes bandwidth",
        |new| {
            new.co_runner = CoRunner::Bandwidth;
        },
    );
    let reseeded = edited(case, |case| case.data_seed = case.data_seed.wrapping_add(1));
    // A capture has only the data that it was made with.
    changes.extend(
        case.capture_id().is_none().then(|| (Turn::Richer, "other input data".into(), reseeded)),
    );
    changes
}

fn knob_changes(case: &Case, knobs: &[Knob]) -> Vec<Change> {
    let mut changes = Vec::new();
    for knob in knobs {
        let Some(old) = case.params.get(knob.name).cloned().or(knob.simplest()) else { continue };
        let values: Vec<(Turn, Value)> = match (knob.domain, &old) {
            (Domain::Size { min, max }, &Value::Int(size)) => {
                let smaller = [size - 1, size / 2].map(|size| (Turn::Simpler, size));
                let larger = [size + 1, size * 2].map(|size| (Turn::Richer, size));
                let sizes = smaller.into_iter().chain(larger);
                let sizes = sizes.filter(|(_, size)| (min..=max).contains(size));
                sizes.map(|(turn, size)| (turn, size.into())).collect()
            }
            _ => {
                let choices = knob.choices();
                let Some(at) = choices.iter().position(|choice| *choice == old) else { continue };
                let neighbour = match at.checked_sub(1) {
                    Some(below) => Some((Turn::Simpler, choices[below].clone())),
                    None => choices.get(1).map(|above| (Turn::OtherVariant, above.clone())),
                };
                neighbour.into_iter().collect()
            }
        };
        changes.extend(values.into_iter().map(|(turn, new)| {
            (turn, format!("{}={new}, not {old}", knob.name), with_param(case, knob.name, new))
        }));
    }
    changes
}

/// Moves the first stall over its own site and the nearest others of `sites`, at several lengths.
/// Cells that could not run, or that a stop did not reach, are left out.
pub fn sweep_stall(minimal: &Case, sites: &[Site], oracle: &mut dyn Oracle) -> Vec<SweepCell> {
    let Some(Stall { site: own, .. }) = minimal.plan.stalls.first() else { return Vec::new() };
    let own_place = own.find_in(sites.iter());
    let mut others: Vec<usize> = (0..sites.len()).filter(|&at| Some(at) != own_place).collect();
    others.sort_by_key(|at| at.abs_diff(own_place.unwrap_or(0)));
    others.truncate(SWEEP_SITES - 1);
    others.sort_unstable();

    // Each launch of a burst takes the stall, so a long burst makes slow trials.
    let max_trials = if minimal.conditions.burst <= 16 { 8 } else { 3 };
    let shortest_ns = oracle.shortest_stall_ns();
    let mut trials = Trials::new(oracle, Effort { hits: None });
    let mut cells = Vec::new();
    for site in [own.as_ref()].into_iter().chain(others.into_iter().map(|at| &sites[at])) {
        for ns in SWEEP_NS.into_iter().filter(|&ns| ns >= shortest_ns) {
            let case = with_stall(minimal, 0, |stall| {
                stall.site = Arc::new(site.clone());
                stall.set_length(ns);
            });
            // Another signature may cost a fault each time, so one is enough.
            let done = |run: &Series| run.rate.trials >= max_trials || run.others > 0;
            let rate = trials.run_until(&case, done).rate;
            cells.extend((rate.trials > 0).then(|| SweepCell { site: site.clone(), ns, rate }));
        }
    }
    cells
}
