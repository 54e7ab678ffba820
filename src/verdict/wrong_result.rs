//! What the comparison on the GPU found, and the class of error that it points to.

use serde::{Deserialize, Serialize};

use crate::capture::WrongBuffer;
use crate::recipe::{Buffer, COLUMN_CLASSES, Inputs, Problem, ROW_CLASSES};

/// Counts and places are those of `launch`, the first launch of the burst that was wrong.
///
/// Against a control, an output is a 32-bit word, a batch is a snapshot, and each has one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WrongResult {
    pub class: ErrorClass,
    pub launch: u32,
    /// How many launches of the burst were wrong.
    pub wrong_launches: u32,
    pub outputs: u64,
    /// Outputs that differ from the reference, the unwritten ones among them.
    pub wrong: u64,
    /// Outputs that still hold what they held before the launch.
    pub unwritten: u64,
    /// Elements of padding, and words of guard zones, that were overwritten.
    pub out_of_bounds: u64,
    /// The first and last wrong row and column.
    pub rows: [u32; 2],
    pub columns: [u32; 2],
    /// Some wrong outputs, in order of place.
    pub elements: Vec<WrongElement>,
    /// A 32 x 32 picture of D with batches overlaid: bit `32 * column / n` of word `32 * row / m`
    /// is set where an output is wrong.
    pub map: Vec<u32>,
    /// With [`ErrorClass::MissingTail`]: how many terms at the end of K were left out.
    pub missing_tail: Option<u32>,
    /// Of a capture, whose regions are its batches and rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub buffer: Option<Box<WrongBuffer>>,
    /// The output of a problem that all this is about, if that has no exact reference and was
    /// compared with a control.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub controlled_output: Option<Buffer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WrongElement {
    pub batch: u32,
    pub row: u32,
    pub column: u32,
    pub expected: i64,
    /// In a [`WrongResult::controlled_output`]: what `expected` was rounded from, if that is finite.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control: Option<f64>,
    /// `None` for a NaN or an infinity.
    pub got: Option<f64>,
    pub unwritten: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorClass {
    OutOfBounds,
    Unwritten,
    /// The outputs are the exact sums over all but the end of K.
    MissingTail,
    WrongValues,
}

impl ErrorClass {
    pub fn symptom(self) -> &'static str {
        match self {
            ErrorClass::OutOfBounds => "writes outside its buffers",
            ErrorClass::Unwritten => "outputs never written",
            ErrorClass::MissingTail => "the tail of K is left out",
            ErrorClass::WrongValues => "wrong values",
        }
    }
}

/// A longer missing part is a lost split, and a random error could match one of so many sums.
const LONGEST_TAIL: u32 = 1024;

impl WrongResult {
    /// Sets `class` and `missing_tail` from the counts and the sampled elements.
    pub fn classify(&mut self, exact: Option<(&Problem, Inputs)>) {
        self.missing_tail = None;
        self.class = if self.unwritten > 0 {
            ErrorClass::Unwritten
        } else if self.out_of_bounds > 0 {
            ErrorClass::OutOfBounds
        } else {
            self.missing_tail =
                exact.and_then(|(problem, inputs)| self.explaining_tail(problem, &inputs));
            self.missing_tail.map_or(ErrorClass::WrongValues, |_| ErrorClass::MissingTail)
        };
    }

    /// The shortest tail whose loss gives every sampled element, and no more wrong outputs than
    /// were counted. The count keeps one flipped bit from passing for a library's bug.
    fn explaining_tail(&self, problem: &Problem, inputs: &Inputs) -> Option<u32> {
        let k = problem.k;
        let slack = f64::from(problem.slack()?);
        let mut linear = problem.clone();
        (linear.relu, linear.extras.activation) = (false, None);
        // A deep sum takes milliseconds here, and the expected output gives it away unless it was clamped.
        let dot = |&WrongElement { batch, row, column, expected, .. }: &WrongElement| {
            let [zero, one] = [0, 1].map(|dot| inputs.output(&linear, [batch, row, column], dot));
            let undone = (expected - zero).checked_div(one - zero);
            undone
                .filter(|_| !problem.is_clamped() || expected > 0)
                .unwrap_or_else(|| inputs.dot(row, column, 0..k))
        };
        let mut dots: Vec<i64> = self.elements.iter().map(dot).collect();
        (1..k.min(LONGEST_TAIL + 1)).find(|&tail| {
            let mut all_match = !dots.is_empty();
            for (element, dot) in self.elements.iter().zip(&mut dots) {
                let WrongElement { batch, row, column, got, .. } = *element;
                *dot -= inputs.dot(row, column, k - tail..k - tail + 1);
                let without = inputs.output(problem, [batch, row, column], *dot) as f64;
                all_match &= got.is_some_and(|got| (got - without).abs() <= slack);
            }
            all_match && self.wrong >= fewest_wrong_without_tail(problem, inputs, tail)
        })
    }
}

/// A lower bound on the outputs that change when the last `tail` terms are lost.
fn fewest_wrong_without_tail(problem: &Problem, inputs: &Inputs, tail: u32) -> u64 {
    let copies = |size: u32, class: u32, classes: u32| u64::from((size - class).div_ceil(classes));
    let mut changed = 0;
    for row in 0..problem.m.min(ROW_CLASSES) {
        for column in 0..problem.n.min(COLUMN_CLASSES) {
            if inputs.dot(row, column, problem.k - tail..problem.k) != 0 {
                changed +=
                    copies(problem.m, row, ROW_CLASSES) * copies(problem.n, column, COLUMN_CLASSES);
            }
        }
    }
    // A ReLU hides about half of the changes.
    changed * u64::from(problem.batch) / if problem.is_clamped() { 4 } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::{Activation, Dtype, Layout, MatmulExtras, Order};

    /// Classifies the result of a kernel that turns each exact output into `got(place, without_tail)`.
    fn classify(
        output: Dtype,
        extras: MatmulExtras,
        got: impl Fn([u32; 3], i64, i64) -> f64,
    ) -> WrongResult {
        let layout = |dtype, ld| Layout::new(dtype, Order::RowMajor, ld);
        let problem = Problem::product(
            [24, 40, 1040],
            layout(Dtype::F16, 1040),
            layout(Dtype::F16, 40),
            layout(output, 40),
        );
        let problem = Problem { extras, ..problem };
        let inputs = Inputs::for_launch(&problem, 3, 0);
        let elements: Vec<WrongElement> = (0..24 * 40)
            .filter_map(|index| {
                let place @ [batch, row, column] = [0, index / 40, index % 40];
                let over = |ks| inputs.output(&problem, place, inputs.dot(row, column, ks));
                let (expected, got) = (over(0..1040), got(place, over(0..1040), over(0..1024)));
                let element = WrongElement {
                    batch,
                    row,
                    column,
                    expected,
                    control: None,
                    got: Some(got),
                    unwritten: false,
                };
                (got.round() as i64 != expected).then_some(element)
            })
            .collect();
        let mut result = WrongResult {
            class: ErrorClass::OutOfBounds,
            launch: 0,
            wrong_launches: 1,
            outputs: problem.outputs(),
            wrong: elements.len() as u64,
            unwritten: 0,
            out_of_bounds: 0,
            rows: [0, 23],
            columns: [0, 39],
            elements: elements.into_iter().take(32).collect(),
            map: vec![],
            missing_tail: None,
            buffer: None,
            controlled_output: None,
        };
        result.classify(Some((&problem, inputs)));
        result
    }

    #[test]
    fn a_dropped_tail_is_named_with_its_length() {
        for output in [Dtype::F32, Dtype::Bf16] {
            let result =
                classify(output, MatmulExtras::default(), |_, _, without_tail| without_tail as f64);
            assert_eq!((result.class, result.missing_tail), (ErrorClass::MissingTail, Some(16)));
        }
    }

    #[test]
    fn a_dropped_tail_is_named_through_gelu_and_row_scales() {
        let scales = Some([crate::recipe::Scaling::Row; 2]);
        let extras =
            MatmulExtras { activation: Some(Activation::Gelu), scales, ..MatmulExtras::default() };
        let result = classify(Dtype::F16, extras, |_, _, without_tail| without_tail as f64 - 0.16);
        assert_eq!((result.class, result.missing_tail), (ErrorClass::MissingTail, Some(16)));
    }

    #[test]
    fn one_corrupt_element_is_not_a_dropped_tail() {
        let result = classify(Dtype::F32, MatmulExtras::default(), |place, exact, _| {
            (exact + i64::from(place == [0, 3, 5]) * 4) as f64
        });
        assert_eq!((result.class, result.wrong), (ErrorClass::WrongValues, 1));
    }
}
