//! Draws plans. Launches and CTAs are dealt into classes, and each pair of classes gets stalls of
//! its own, so that one burst is hundreds of experiments.

use std::sync::Arc;

use fastrand::Rng;

use crate::case::{Pick, Plan, Site, Stall, Visits};
use crate::workload::log_uniform;

const EXPERIMENTS: u32 = 192;
const MAX_CTA_CLASSES: u32 = 24;
/// The sweep's stalls are long enough to outlast most of what a peer could be doing.
const SWEEP_NS: (u32, u32) = (1_000, 20_000);

/// The classes of launches, and those of CTAs.
pub fn deal(launches: u32, ctas: u32) -> (Vec<Pick>, Vec<Pick>) {
    let classes = |every| (0..every).map(|first| Pick { first, every }).collect();
    let cta_classes = ctas.clamp(1, MAX_CTA_CLASSES);
    (classes(launches.min(EXPERIMENTS / cta_classes)), classes(cta_classes))
}

pub fn visits_of(ns: u32, rng: &mut Rng) -> Visits {
    let skip = if rng.u32(..3) == 0 { log_uniform(rng, 1, 32) } else { 0 };
    let most = (Stall::MAX_TOTAL_NS / 4 / u64::from(ns)).clamp(1, 64) as u32;
    Visits { skip: skip as u16, count: log_uniform(rng, 1, most) as u16 }
}

/// Skew finds races and a uniform delay hides them, so most stalls take one warp.
pub fn random_warps(rng: &mut Rng, warps: u32) -> u32 {
    let warp = rng.u32(..warps);
    match rng.u32(..8) {
        0 => u32::MAX,
        1 => 0xf << (warp / 4 * 4),
        2 if warps > 1 => !(1 << warp),
        _ => 1 << warp,
    }
}

pub struct Planner<'a> {
    sites: &'a [Arc<Site>],
    shortest_ns: u32,
    rng: &'a mut Rng,
    plans: u32,
    /// How many (site, warp) pairs have been swept, counting repeats.
    swept: usize,
}

impl<'a> Planner<'a> {
    pub fn new(sites: &'a [Arc<Site>], shortest_ns: u32, rng: &'a mut Rng) -> Planner<'a> {
        Planner { sites, shortest_ns, rng, plans: 0, swept: 0 }
    }

    /// Every (site, warp) pair comes once before any random plan. After that one plan in eight
    /// sweeps on, since other shapes reach other sites, and one in eight is empty.
    pub fn next(&mut self, launches: u32, ctas: u32, warps: u32) -> Plan {
        self.plans += 1;
        let first_sweep = self.swept < self.sites.len() * warps as usize;
        if self.sites.is_empty() || ctas == 0 || (!first_sweep && self.plans.is_multiple_of(8)) {
            return Plan::default();
        }
        let sweeping = first_sweep || self.plans % 8 == 4;
        let (launch_classes, cta_classes) = deal(launches, ctas);
        let mut stalls = Vec::new();
        for launches in launch_classes {
            // A launch lasts as long as its longest stall, so its stalls are of one scale.
            let (low, high) =
                if sweeping { SWEEP_NS } else { (2 * self.shortest_ns, Stall::MAX_NS) };
            let scale = log_uniform(self.rng, low, high);
            // Races between CTAs need some that run ahead freely.
            let half_free = !sweeping && cta_classes.len() > 1 && self.rng.bool();
            for &ctas in &cta_classes {
                if sweeping {
                    stalls.push(self.swept_stall(launches, ctas, warps, scale));
                } else if !half_free || self.rng.bool() {
                    let pair = self.rng.u32(..4) == 0;
                    stalls.extend(
                        (0..1 + u32::from(pair))
                            .map(|_| self.random_stall(launches, ctas, warps, scale)),
                    );
                }
            }
        }
        Plan { stalls }
    }

    fn swept_stall(&mut self, launches: Pick, ctas: Pick, warps: u32, ns: u32) -> Stall {
        let (site, warp) =
            (self.swept % self.sites.len(), self.swept / self.sites.len() % warps as usize);
        self.swept += 1;
        let visits = Visits { skip: 0, count: 4 };
        Stall { site: self.sites[site].clone(), launches, ctas, warps: 1 << warp, visits, ns }
    }

    fn random_stall(&mut self, launches: Pick, ctas: Pick, warps: u32, scale: u32) -> Stall {
        let rng = &mut *self.rng;
        let ns = rng.u32(scale / 2..=scale);
        let warps = random_warps(rng, warps);
        let visits = visits_of(ns, rng);
        Stall {
            site: self.sites[rng.usize(..self.sites.len())].clone(),
            launches,
            ctas,
            warps,
            visits,
            ns,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn plans(count: usize, launches: u32, ctas: u32) -> Vec<Plan> {
        let sites: Vec<Arc<Site>> =
            (1..=30).map(|line| Site::example("bar.sync", line, "sync();").into()).collect();
        let mut rng = Rng::with_seed(2);
        let mut planner = Planner::new(&sites, Stall::MIN_NS, &mut rng);
        (0..count).map(|_| planner.next(launches, ctas, 12)).collect()
    }

    #[test]
    fn every_site_and_warp_is_swept_before_anything_random() {
        for (launches, ctas) in [(16, 500), (8, 1), (1, 3)] {
            let stalls =
                plans(130, launches, ctas).into_iter().flat_map(|plan| plan.stalls).take(30 * 12);
            let cells: HashSet<_> = stalls.map(|stall| (stall.site, stall.warps)).collect();
            assert_eq!(cells.len(), 30 * 12);
            assert!(cells.iter().all(|(_, warps)| warps.count_ones() == 1));
        }
    }

    #[test]
    fn random_plans_mix_warps_warpgroups_and_ctas_over_all_lengths() {
        let plans = plans(200, 16, 500);
        assert!(plans.iter().all(|plan| plan.validate().is_ok()));
        assert!(plans.iter().any(|plan| plan.stalls.is_empty()));
        let stalls = || plans.iter().flat_map(|plan| &plan.stalls);
        assert_eq!(
            stalls().map(|stall| stall.warps.count_ones()).collect::<HashSet<_>>(),
            [1, 4, 31, 32].into()
        );
        assert!(stalls().any(|stall| stall.ns < 120) && stalls().any(|stall| stall.ns > 90_000));
        assert!(stalls().any(|stall| stall.visits.skip > 8));
    }
}
