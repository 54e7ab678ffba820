//! What the minimiser of cases asks of a worker.

use super::Executor;
use crate::case::Case;
use crate::minimize::{Oracle, Probe};
use crate::target::Prober;

impl Oracle for Prober<'_, Executor> {
    fn trial(&mut self, case: &Case) -> Probe {
        let Some(trial) = self.repeat(case) else { return Probe::Stop };
        // A graph, or a change that makes the library choose another kernel, would seem to be a cure.
        let missed_its_kernel = case.plan.closed_kernel().is_some() && trial.fired.is_empty();
        match self.judge(&trial) {
            Probe::Miss if missed_its_kernel => Probe::Invalid,
            judged => judged,
        }
    }

    fn alike(&self, one: &Case, other: &Case) -> bool {
        Case { params: other.params.clone(), ..one.clone() } == *other
            && self.target.recipe(one) == self.target.recipe(other)
    }

    fn shortest_stall_ns(&self) -> u32 {
        self.target.gpu.device.timing().shortest_stall_ns
    }

    fn geometry(&self, case: &Case) -> Option<(u32, u32)> {
        let recipe = self.target.recipe(case).ok()?;
        let of_library = self.target.closed_geometry_of(case).filter(|_| recipe.calls_a_library());
        Some(of_library.unwrap_or(recipe.geometry()))
    }
}
