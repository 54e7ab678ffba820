//! Whether a run that neither hung nor faulted went wrong, by its exit status and its output.

use regex::Regex;

use super::keeper::CommandStatus;
use super::output::Printed;
use crate::case::{Build, Program};
use crate::error::BadInput;
use crate::verdict::{CommandCheck, CommandFailure, NonFinite, SameOutput};

/// More controls than these teach nothing new of what varies.
const MAX_OUTPUTS: usize = 32;

pub struct Judge {
    pub fail_on: Option<Regex>,
    /// With `--same-output`.
    tolerance: Option<f64>,
    /// Those that every control printed. `None` until the controls have run.
    pub usual_non_finite: Option<NonFinite>,
    pub expected: Option<Expected>,
}

/// The output of the controls of one build, which all other runs are held to.
pub struct Expected {
    build: Build,
    outputs: Vec<Printed>,
    pub fields: SameOutput,
    /// The first difference of a later control, from which on that was no longer compared.
    pub given_up: Option<String>,
}

impl Expected {
    fn of(build: Build, outputs: Vec<Printed>, tolerance: f64) -> Expected {
        let texts: Vec<_> = outputs.iter().map(Printed::stdout).collect();
        let fields = SameOutput::learn(&Vec::from_iter(texts.iter().map(|it| &**it)), tolerance);
        Expected { build, outputs, fields, given_up: None }
    }

    pub fn is_short_text(&self) -> bool {
        self.outputs[0].is_short_text()
    }

    /// What cannot be read as fields is compared byte for byte, if the controls agree on all of it.
    pub fn is_exact(&self) -> bool {
        let is_same = |other: &Printed| other.has_the_stdout_of(&self.outputs[0]);
        !self.is_short_text() && self.outputs.iter().all(is_same)
    }

    fn difference(&self, printed: &Printed) -> Option<String> {
        if printed.has_the_stdout_of(&self.outputs[0]) {
            return None;
        }
        let unseen = "it differs after its first MiB, or in bytes that are no text";
        self.fields.difference(&printed.stdout()).or(self.is_exact().then(|| unseen.into()))
    }
}

impl Judge {
    pub fn new(program: &Program) -> Result<Judge, BadInput> {
        let pattern = program.fail_on.as_deref().map(Regex::new).transpose();
        Ok(Judge {
            fail_on: pattern.map_err(|error| BadInput(format!("--fail-on: {error}")))?,
            tolerance: program.same_output.then(|| program.tolerance.unwrap_or(0.0)),
            usual_non_finite: None,
            expected: None,
        })
    }

    pub fn forget(&mut self) {
        (self.usual_non_finite, self.expected) = (None, None);
    }

    /// A race that needs no stall makes the output of one build vary. So the steadiest build sets
    /// what is expected, and of equals the one that stressd has changed least.
    pub fn learn(&mut self, controls: &[(Build, &Printed)]) {
        let each = controls.iter().map(|(_, printed)| printed.non_finite());
        self.usual_non_finite = each.reduce(|all, next| all.in_both(&next));
        let Some(tolerance) = self.tolerance else { return };
        let of_build = |&(build, _): &(Build, _)| {
            let own = controls.iter().filter(|(other, _)| *other == build);
            Expected::of(build, own.map(|(_, printed)| (*printed).clone()).collect(), tolerance)
        };
        let steadiness = |it: &Expected| {
            (it.fields.compared_lines() + it.fields.compared_fields(), it.is_exact(), it.build)
        };
        self.expected = controls.iter().map(of_build).max_by_key(steadiness);
    }

    /// A later control of the expected build shows more of what varies. Says whether it did.
    pub fn learn_more(&mut self, build: Build, printed: &Printed) -> bool {
        let (Some(expected), Some(tolerance)) = (&mut self.expected, self.tolerance) else {
            return false;
        };
        let is_of_use = expected.build == build && expected.outputs.len() < MAX_OUTPUTS;
        let Some(difference) = expected.difference(printed).filter(|_| is_of_use) else {
            return false;
        };
        let outputs = [&expected.outputs[..], std::slice::from_ref(printed)].concat();
        let given_up = expected.given_up.take().or(Some(difference));
        *expected = Expected { given_up, ..Expected::of(build, outputs, tolerance) };
        true
    }

    /// Whether this is a NaN or an infinity that every control now prints, and so no run can fail by.
    pub fn takes_for_usual(&self, failure: &CommandFailure) -> bool {
        let printed = NonFinite::in_text(&failure.output);
        let is_usual = |usual| printed.beyond(usual).is_empty();
        failure.check == CommandCheck::NonFinite
            && self.usual_non_finite.as_ref().is_some_and(is_usual)
    }

    /// Whether a first run may have printed it while it compiled. An autotuner times a kernel that
    /// does not fit as `inf`.
    pub fn may_be_of_a_cold_start(failure: &CommandFailure) -> bool {
        let printed = NonFinite::in_text(&failure.output);
        failure.check == CommandCheck::Output
            || failure.check == CommandCheck::NonFinite && !printed.has_a_nan()
    }

    /// A run that was stopped has no status, and only a part of its output.
    pub fn failure(
        &self,
        status: Option<&CommandStatus>,
        printed: &Printed,
    ) -> Option<CommandFailure> {
        let failure = |check, symptom: &str, output| {
            Some(CommandFailure { check, symptom: symptom.into(), output })
        };
        if let Some(status) = status.filter(|status| **status != CommandStatus::Code(0)) {
            return failure(CommandCheck::ExitStatus, &status.to_string(), printed.last_words());
        }
        if let Some(line) = printed.first_match() {
            return failure(CommandCheck::FailOn, "it printed a match for --fail-on", line.into());
        }
        if let Some(difference) =
            status.and(self.expected.as_ref()).and_then(|it| it.difference(printed))
        {
            return failure(CommandCheck::Output, "its output differs", difference);
        }
        let all = printed.non_finite();
        let (_, line) = *all.beyond(self.usual_non_finite.as_ref()?).first()?;
        failure(CommandCheck::NonFinite, "it printed a NaN or an infinity", line.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(same_output: bool, controls: &[(Build, &[u8])]) -> Judge {
        let mut judge = Judge::new(&Program { same_output, ..Program::default() }).unwrap();
        let printed: Vec<_> = controls.iter().map(|it| Printed::example(it.1, None)).collect();
        judge.learn(&Vec::from_iter(controls.iter().map(|it| it.0).zip(&printed)));
        judge
    }

    fn failed_check(judge: &Judge, stdout: &[u8]) -> Option<CommandCheck> {
        let failure = judge.failure(Some(&CommandStatus::Code(0)), &Printed::example(stdout, None));
        failure.map(|failure| failure.check)
    }

    #[test]
    fn a_build_whose_output_varies_is_held_to_one_whose_output_does_not() {
        use Build::{AllSites, Untouched};
        for (racy, steady) in [(Untouched, AllSites), (AllSites, Untouched)] {
            let controls: [(_, &[u8]); 4] =
                [(racy, b"sum 5"), (steady, b"sum 7"), (racy, b"sum 6"), (steady, b"sum 7")];
            let mut judge = judge(true, &controls);
            assert!(!judge.learn_more(racy, &Printed::example("sum 5", None)));
            assert_eq!(failed_check(&judge, b"sum 5"), Some(CommandCheck::Output));
            assert!(judge.learn_more(steady, &Printed::example("sum 8", None)));
            assert_eq!(failed_check(&judge, b"sum 5"), None);
        }
    }

    #[test]
    fn colours_are_no_part_of_the_output() {
        let judge = judge(true, &[(Build::AllSites, b"\x1b[1m0s\x1b[0m - loss: 2")]);
        assert_eq!(failed_check(&judge, b"\x1b[1m1s\x1b[0m - loss: 2"), None);
    }

    #[test]
    fn a_finding_with_no_tolerance_was_made_with_none() {
        let judge = judge(true, &[(Build::AllSites, b"sum 1000.25")]);
        assert_eq!(failed_check(&judge, b"sum 1000.75"), Some(CommandCheck::Output));
    }

    #[test]
    fn long_and_binary_output_is_compared_to_its_last_byte() {
        let long = |end: &str| ("line\n".repeat(220_000) + end).into_bytes();
        for (control, other) in [(long("1"), long("2")), (vec![0xff, 0x80], vec![0xff, 0x81])] {
            let judge = judge(true, &[(Build::AllSites, &control)]);
            assert_eq!(failed_check(&judge, &control), None);
            assert_eq!(failed_check(&judge, &other), Some(CommandCheck::Output));
        }
    }

    #[test]
    fn a_nan_is_a_failure_unless_every_control_prints_it_also_in_a_run_that_was_stopped() {
        let of = |second: &[u8]| {
            judge(false, &[(Build::AllSites, b"loss nan"), (Build::Untouched, second)])
        };
        assert_eq!(failed_check(&of(b"loss nan"), b"loss nan"), None);
        assert!(of(b"loss 2.0").failure(None, &Printed::example("loss nan", None)).is_some());
    }
}
