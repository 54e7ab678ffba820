//! The steps that shrink parameters and conditions.

use super::candidates::{edited, fitted, ladder, lengthened, with_param, with_stalls};
use super::search::{CaseShrinker, LONGEST_RUN};
use super::series::Halt;
use super::statistics::trials_to_see;
use crate::case::{Case, Conditions, Need, Value};
use crate::workload::{Domain, Knob};

/// Past this many trials for each rejection, only the likeliest candidates are worth their time.
const AFFORDABLE_TRIES: u32 = 24;

impl CaseShrinker<'_> {
    pub fn simplify_everything(&mut self) -> Result<(), Halt> {
        let bare = with_stalls(&plain(&self.best.case), Vec::new());
        self.take_first([simplest(&bare, self.knobs), bare]).map(drop)
    }

    pub fn simplify_conditions(&mut self) -> Result<(), Halt> {
        let case = self.case();
        let needs = [Need::CoRunner, Need::Graph, Need::Streams];
        let all_but_one = needs.map(|kept| {
            edited(&plain(&case), |plain| match kept {
                Need::CoRunner => plain.conditions.co_runner = case.conditions.co_runner,
                Need::Graph => plain.conditions.graph = case.conditions.graph,
                _ => plain.conditions.streams = case.conditions.streams.min(2),
            })
        });
        if plain(&case) == case {
            return Ok(());
        }
        self.stage(|search| {
            search.take_first([plain(&case)].into_iter().chain(all_but_one.clone())).map(drop)
        })?;
        needs.into_iter().try_for_each(|need| self.drop_condition(need))?;
        self.stage(|search| {
            let edits: [fn(&mut Case); 4] = [
                |case| case.conditions.sync_each = false,
                |case| case.conditions.dirty_workspace = false,
                |case| case.conditions.streams = case.conditions.streams.min(2),
                |case| case.data_seed = 1,
            ];
            for edit in edits {
                search.take(edited(&search.best.case, edit))?;
            }
            let gap = search.best.case.conditions.gap_us;
            search.descend(0, gap.into(), |case, gap| {
                edited(case, |case| case.conditions.gap_us = gap as u32)
            })
        })
    }

    /// Drops a condition, or else finds out whether the failure is ever seen without it.
    pub fn drop_condition(&mut self, need: Need) -> Result<(), Halt> {
        let without =
            edited(&self.best.case, |case| case.conditions = case.conditions.clone().without(need));
        if without == self.best.case || self.take(without.clone())? {
            return Ok(());
        }
        if self.may_need(need)
            && !self.proven.contains(&need)
            && let Some(without) = fitted(without, self.trials.oracle)
        {
            // Enough to see it even at a quarter of its rate.
            let enough = trials_to_see(self.modest_rate() / 4.0, 0.01).clamp(30, 2 * LONGEST_RUN);
            let run = self.trials.run_at_most(&without, enough, 1).unless_halted()?;
            if run.is_sound() && run.rate.hits == 0 {
                self.proven.insert(need);
            }
        }
        Ok(())
    }

    /// Each new combination may cost a compile, so values other than the simplest get one round.
    pub fn simplify_lists(&mut self, first_round: bool) -> Result<(), Halt> {
        let lists: Vec<Knob> =
            self.knobs.iter().copied().filter(|knob| !knob.choices().is_empty()).collect();
        self.simplify_together(&lists)?;
        for knob in lists {
            let case = self.case();
            let Some(value) = case.params.get(knob.name) else { continue };
            let simpler = knob.choices().into_iter().take_while(|choice| choice != value);
            let cases = simpler.map(|choice| with_param(&case, knob.name, choice));
            let valid = cases.filter_map(|case| fitted(case, self.trials.oracle));
            self.take_first(valid.take(if first_round { 3 } else { 1 }).collect::<Vec<Case>>())?;
        }
        Ok(())
    }

    pub fn shrink_sizes(&mut self) -> Result<(), Halt> {
        let sizes: Vec<Knob> = self.sizes().map(|(knob, _)| knob).collect();
        self.stage(|search| search.simplify_together(&sizes))?;
        for (Knob { name, .. }, min) in self.sizes().collect::<Vec<_>>() {
            let Some(&Value::Int(size)) = self.best.case.params.get(name) else { continue };
            if self.fading.contains(name) {
                continue;
            }
            let (weakening, burst) = (self.weakening_stages, self.best.case.conditions.burst);
            self.stage(|search| {
                search.descend(min, size, |case, size| with_param(case, name, size))
            })?;
            if self.weakening_stages > weakening && self.is_reliable() {
                self.fading.insert(name);
                // The case now stands at the edge of its rate, where every test is a slow toss of a coin.
                let longer = lengthened(&self.best.case, 2, self.trials.oracle);
                let is_lengthened = self.best.case.conditions.burst > burst;
                let larger = grown(&self.best.case, name, 0, size).filter(|_| !is_lengthened);
                self.take_first(longer.or(larger))?;
            }
        }
        Ok(())
    }

    /// The last few percent of each size, which are worth costly hits only if some are left over.
    pub fn refine_sizes(&mut self) -> Result<(), Halt> {
        for (Knob { name, .. }, min) in self.sizes().collect::<Vec<_>>() {
            if let Some(&Value::Int(size)) = self.best.case.params.get(name) {
                self.subtract(min, size, |case, size| with_param(case, name, size))?;
            }
        }
        Ok(())
    }

    /// The best case with one of the sizes that have shrunk larger again, by a little and a lot.
    pub fn regrown(&self) -> Vec<Case> {
        let regrow = |name, fineness| {
            let old = self.checkpoints.first()?.params.int(name).ok()?;
            grown(&self.best.case, name, fineness, old)
        };
        let steps = [2, 0]
            .into_iter()
            .flat_map(|fineness| self.sizes().map(move |(knob, _)| (knob.name, fineness)));
        steps.filter_map(|(name, fineness)| regrow(name, fineness)).collect()
    }

    /// Lowers a number. Going up a ladder spends only misses until the one hit that ends it.
    pub fn descend(
        &mut self,
        min: i64,
        value: i64,
        with: impl Fn(&Case, i64) -> Case,
    ) -> Result<(), Halt> {
        if value <= min {
            return Ok(());
        }
        let rungs = match (self.tries() <= AFFORDABLE_TRIES, self.hits_are_costly()) {
            (true, true) => ladder(min, value, 8),
            (true, false) => ladder(min, value, 2),
            (false, true) => ladder(min, value, 1),
            (false, false) => vec![min],
        };
        let (mut value, mut floor) = (value, min);
        for rung in rungs {
            let others = self.trials.others;
            if rung >= floor && self.take(with(&self.best.case, rung))? {
                value = rung;
                break;
            }
            if self.hits_are_costly() && self.trials.others > others {
                // Another bug lives here and costs as much as a hit, so leap clear of it.
                floor = rung.max(1).saturating_mul(value).isqrt();
            }
        }
        if self.hits_are_costly() { Ok(()) } else { self.subtract(min, value, with) }
    }

    /// A bisection that keeps the low bits for as long as it can. Steps of three times a power of
    /// two keep the residues of tiles such as 48 and 192.
    fn subtract(
        &mut self,
        min: i64,
        mut value: i64,
        with: impl Fn(&Case, i64) -> Case,
    ) -> Result<(), Halt> {
        let factors: &[i64] = if self.tries() <= AFFORDABLE_TRIES { &[3, 2] } else { &[2] };
        let steps = (0..40).rev().flat_map(|bit| factors.iter().map(move |factor| factor << bit));
        // Strict tests are long, and follow a rough pass that found no sharp edge to look for.
        let finest = if self.is_tentative() || self.hits_are_costly() { 1 } else { value / 8 };
        for step in steps.chain([1]).filter(|&step| step >= finest) {
            if value.saturating_sub(min) >= step
                && self.take(with(&self.best.case, value - step))?
            {
                value -= step;
            }
        }
        Ok(())
    }

    /// All at once. When hits are costly, then all but one: misses find the one that must stay.
    fn simplify_together(&mut self, knobs: &[Knob]) -> Result<(), Halt> {
        let case = self.case();
        let open = |knob: &Knob| simplest(&case, &[*knob]) != case;
        let knobs: Vec<Knob> = knobs.iter().copied().filter(open).collect();
        let kept = if self.hits_are_costly() && knobs.len() > 2 { knobs.len() } else { 0 };
        let all_but = |kept: usize| simplest(&case, &[&knobs[..kept], &knobs[kept + 1..]].concat());
        let others = self.trials.others;
        for case in [simplest(&case, &knobs)].into_iter().chain((0..kept).map(all_but)) {
            if self.take(case)? || self.trials.others > others {
                break;
            }
        }
        Ok(())
    }

    fn sizes(&self) -> impl Iterator<Item = (Knob, i64)> {
        self.knobs.iter().filter_map(|&knob| match knob.domain {
            Domain::Size { min, .. } => Some((knob, min)),
            _ => None,
        })
    }
}

/// The burst buys the rate and a claimed SM count takes a restart, so both stay.
fn plain(case: &Case) -> Case {
    let Conditions { burst, claimed_sms, .. } = case.conditions;
    let conditions = Conditions { burst, claimed_sms, ..Conditions::default() };
    Case { conditions, data_seed: 1, ..case.clone() }
}

fn simplest(case: &Case, knobs: &[Knob]) -> Case {
    // A knob that the case lacks has its simplest value already.
    let present = knobs.iter().filter(|knob| case.params.get(knob.name).is_some());
    let values = present.filter_map(|knob| Some((knob.name, knob.simplest()?)));
    values.fold(case.clone(), |case, (name, value)| with_param(&case, name, value))
}

/// Adds the size's top bit, or the one `fineness` places below it, which keeps its residues.
fn grown(case: &Case, name: &str, fineness: u32, limit: i64) -> Option<Case> {
    let size: i64 = case.params.int(name).ok()?;
    let step = 1 << size.checked_ilog2()?.saturating_sub(fineness);
    Some(with_param(case, name, size.saturating_add(step).min(limit)))
}
