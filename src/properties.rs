//! Runs a property test from a fixed seed, so that a failure comes again on any machine.

use std::cell::RefCell;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

/// `holds` panics where the property does not, and the smallest such value is then reported.
#[track_caller]
pub fn for_all<S: Strategy>(cases: u32, values: S, holds: impl FnMut(S::Value)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let (rng, holds) = (TestRng::deterministic_rng(RngAlgorithm::ChaCha), RefCell::new(holds));
    let ran = TestRunner::new_with_rng(config, rng).run(&values, |value| {
        holds.borrow_mut()(value);
        Ok(())
    });
    if let Err(failure) = ran {
        panic!("{failure}");
    }
}
