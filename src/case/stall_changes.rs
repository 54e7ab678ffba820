//! The ways in which a stall is made stronger or simpler. Each keeps a warp's sleep within
//! [`Stall::MAX_TOTAL_NS`].

use super::{Pick, Stall, Visits};

impl<S> Stall<S> {
    /// Stalls for `ns`, on fewer visits if they would add up to too much.
    pub fn set_length(&mut self, ns: u32) {
        self.ns = ns.clamp(Stall::MIN_NS, Stall::MAX_NS);
        self.visits.count = self.visits.count.min(visits_that_fit(self.ns));
    }

    /// Stalls on the same visits, for as much of `ns` as fits into them.
    pub fn set_length_on_same_visits(&mut self, ns: u32) {
        self.ns = ns.min(Stall::MAX_TOTAL_NS as u32 / u32::from(self.visits.count.max(1)));
    }

    /// Stalls on the first `count` visits, shortened if they would add up to too much.
    pub fn cover_visits(&mut self, count: u16) {
        self.visits = Visits { skip: 0, count: count.clamp(1, visits_that_fit(Stall::MIN_NS)) };
        self.set_length_on_same_visits(self.ns);
    }

    /// Stalls for `ns` from the first visit on, and on as many as fit.
    pub fn on_every_visit(&mut self, ns: u32) {
        (self.ns, self.visits) = (ns, Visits { skip: 0, count: visits_that_fit(ns) });
    }

    /// Its warps in aligned groups, the smallest first: each alone, then pairs, warpgroups and so on.
    /// `warps` is how many a CTA has.
    pub fn fewer_warps(&self, warps: u32) -> impl Iterator<Item = u32> + use<S> {
        let stalled = self.warps & Stall::first_warps(warps);
        let groups = [1, 2, 4, 8, 16].into_iter().flat_map(move |size: u32| {
            let lows = (0..32).step_by(size as usize);
            lows.map(move |low| stalled & (Stall::first_warps(size) << low))
        });
        groups.filter(move |&group| group != 0 && group != stalled)
    }

    /// With every CTA stalled, only the jitter of their sleeps brings on a race between them. Stalls in
    /// one of these halves do not depend on it. There are none unless all of `stalls` are in every CTA.
    pub fn halves_of_the_grid(stalls: &[Stall<S>]) -> impl Iterator<Item = Pick> + use<S> {
        let is_in_all = stalls.iter().all(|stall| stall.ctas == Pick::ALL);
        [Pick::ODD, Pick::EVEN].into_iter().filter(move |_| is_in_all)
    }
}

impl Stall {
    /// The bits of a CTA of so many warps.
    pub fn first_warps(warps: u32) -> u32 {
        1_u32.checked_shl(warps).map_or(u32::MAX, |bit| bit - 1)
    }
}

fn visits_that_fit(ns: u32) -> u16 {
    (Stall::MAX_TOTAL_NS / u64::from(ns.max(Stall::MIN_NS))) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(change: impl Fn(&mut Stall<()>)) -> (u32, u16, u16) {
        let mut stall = on_warps(1);
        change(&mut stall);
        (stall.ns, stall.visits.skip, stall.visits.count)
    }

    fn on_warps(warps: u32) -> Stall<()> {
        let visits = Visits { skip: 3, count: 10 };
        Stall { site: (), launches: Pick::ALL, ctas: Pick::ALL, warps, visits, ns: 2000 }
    }

    #[test]
    fn a_stall_that_would_be_too_long_gives_up_what_was_not_asked_for() {
        assert_eq!(changed(|stall| stall.set_length(50_000)), (50_000, 3, 4));
        assert_eq!(changed(|stall| stall.set_length_on_same_visits(50_000)), (20_000, 3, 10));
        assert_eq!(changed(|stall| stall.cover_visits(400)), (500, 0, 400));
        assert_eq!(changed(|stall| stall.cover_visits(u16::MAX)), (100, 0, 2000));
        assert_eq!(changed(|stall| stall.on_every_visit(16_000)), (16_000, 0, 12));
    }

    #[test]
    fn single_warps_come_before_groups_and_none_is_beyond_the_cta() {
        let fewer = |stalled, warps| Vec::from_iter(on_warps(stalled).fewer_warps(warps));
        assert_eq!(fewer(u32::MAX, 4), [0b1, 0b10, 0b100, 0b1000, 0b11, 0b1100]);
        assert_eq!(fewer(0b100, 32), [0; 0]);
    }
}
