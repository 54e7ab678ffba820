//! Whether a command printed what its controls did. Real programs print times, addresses and sums
//! that round differently each time, so the controls show which fields can be compared, and how closely.
//!
//! Lines are matched by their *pattern*, which is their text without its fields, and in order within
//! one pattern. So two threads that each print their own kind of line may interleave in any way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

/// The share by which a decimal may differ, unless the user or the controls ask for more.
pub const TOLERANCE: f64 = 1e-3;
/// Two or three controls show only a part of the spread that float atomics have.
const SPREAD_MARGIN: f64 = 10.0;
/// A field that differs by more than this share between controls is no result that can be compared.
const WIDEST_SPREAD: f64 = 0.01;
/// Errors that are printed as `3e-7` vary by their own size.
const NEGLIGIBLE: f64 = 1e-5;
const QUOTED_CHARS: usize = 200;

/// Stalls lengthen times, also those that two controls printed alike.
const TIME_UNITS: &str = "ns us µs μs ms msec s sec secs second seconds mins minute minutes \
                          it fps hz flops gflops tflops";
const TIME_LABELS: &str = "time took elapsed eta latency duration throughput speed bandwidth \
                           ns us ms sec secs seconds fps tps mfu gflops tflops";

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let clock = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}T?|[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?|[0-9]{2}:[0-9]{2}\b";
    let number = r"[-+]?(?:[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?|[0-9]+(?:[eE][-+][0-9]+)?)";
    Regex::new(&format!(r"({clock})|({number})|(\w+)|\S")).expect("the pattern is valid")
});

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Clock,
    Number,
    Word,
    Symbol,
}

/// A number, or a word with a digit in it.
#[derive(Clone)]
struct Field {
    text: String,
    /// The word before it, by which the user knows it.
    label: String,
}

#[derive(Clone)]
struct Line {
    number: usize,
    text: String,
    fields: Vec<Field>,
}

type Lines = BTreeMap<String, Vec<Line>>;

/// What the controls printed alike.
pub struct SameOutput {
    /// For each pattern that all have equally often: one control's lines, and each field's tolerance
    /// unless it varies.
    steady: BTreeMap<String, (Vec<Line>, Vec<Option<f64>>)>,
    /// The other patterns that any has.
    unsteady: BTreeSet<String>,
    /// Each has at least so many lines of a pattern that no other has, such as a temporary file's name.
    unique_lines: usize,
}

impl SameOutput {
    pub fn learn(controls: &[&str], tolerance: f64) -> SameOutput {
        let all: Vec<Lines> = controls.iter().map(|text| lines(text)).collect();
        let (mut steady, mut unsteady) = (BTreeMap::new(), BTreeSet::new());
        for pattern in all.iter().flat_map(Lines::keys).collect::<BTreeSet<_>>() {
            let each: Vec<&[Line]> =
                all.iter().map(|lines| lines.get(pattern).map_or(&[][..], Vec::as_slice)).collect();
            if each.iter().any(|lines| lines.len() != each[0].len()) {
                unsteady.insert(pattern.clone());
                continue;
            }
            let columns = (0..each[0][0].fields.len()).map(|at| column(&each, at, tolerance));
            steady.insert(pattern.clone(), (each[0].to_vec(), columns.collect()));
        }
        let is_unique =
            |pattern| all.iter().filter(|lines| lines.contains_key(pattern)).count() == 1;
        let unique = all.iter().map(|lines| {
            let own = lines.iter().filter(|(pattern, _)| all.len() > 1 && is_unique(*pattern));
            own.map(|(_, lines)| lines.len()).sum()
        });
        SameOutput { steady, unsteady, unique_lines: unique.min().unwrap_or(0) }
    }

    /// The first line that differs, beside the controls'.
    pub fn difference(&self, text: &str) -> Option<String> {
        let got = lines(text);
        let is_known =
            |pattern| self.steady.contains_key(pattern) || self.unsteady.contains(pattern);
        let unknown = got.iter().filter(|(pattern, _)| !is_known(*pattern));
        let mut extra: Vec<&Line> = unknown.flat_map(|(_, lines)| lines).collect();
        let (is_suspect, mut missing, mut pairs) =
            (extra.len() > 2 * self.unique_lines, Vec::new(), Vec::new());
        if !is_suspect {
            extra.clear();
        }
        for (pattern, (expected, tolerances)) in &self.steady {
            let got = got.get(pattern).map_or(&[][..], Vec::as_slice);
            extra.extend(got.get(expected.len()));
            missing.extend(expected.get(got.len()));
            let differs = |(got, expected): &(&Line, &Line)| {
                let mut fields = got.fields.iter().zip(&expected.fields).zip(tolerances);
                fields.any(|((a, b), within)| within.is_some_and(|it| !agree(&a.text, &b.text, it)))
            };
            pairs.extend(got.iter().zip(expected).find(differs).map(|(a, b)| (Some(a), Some(b))));
        }
        let [extra, missing] =
            [extra, missing].map(|lines| lines.into_iter().min_by_key(|line| line.number));
        pairs.push((extra, missing));
        let numbered = pairs.into_iter().filter_map(|(a, b)| Some((a.or(b)?.number, a, b)));
        let (number, got, expected) = numbered.min_by_key(|(number, ..)| *number)?;
        Some(format!("line {number} was:  {}\nthe control's: {}", quoted(got), quoted(expected)))
    }

    pub fn compared_lines(&self) -> usize {
        self.steady.values().map(|(lines, _)| lines.len()).sum()
    }

    pub fn compared_fields(&self) -> usize {
        let each = self.steady.values();
        each.map(|(lines, columns)| lines.len() * columns.iter().flatten().count()).sum()
    }

    /// The labels of the fields that vary. Times are not among them.
    pub fn varying_fields(&self) -> BTreeSet<&str> {
        let columns = self.steady.values().flat_map(|(lines, it)| lines[0].fields.iter().zip(it));
        let varying = columns.filter(|(_, tolerance)| tolerance.is_none());
        varying.map(|(field, _)| field.label.as_str()).collect()
    }

    pub fn has_varying_lines(&self) -> bool {
        !self.unsteady.is_empty()
    }
}

fn quoted(line: Option<&Line>) -> String {
    line.map_or("(nothing)", |line| line.text.trim_end()).chars().take(QUOTED_CHARS).collect()
}

/// The tolerance of one field of a pattern, unless it varies.
fn column(controls: &[&[Line]], at: usize, tolerance: f64) -> Option<f64> {
    let mut spread: f64 = 0.0;
    for (a, b) in controls[1..].iter().flat_map(|lines| lines.iter().zip(controls[0])) {
        let (a, b) = (&a.fields[at].text, &b.fields[at].text);
        if !agree(a, b, tolerance.min(f64::MIN_POSITIVE)) {
            let (a, b) = decimals(a, b)?;
            spread = spread.max((a - b).abs() / a.abs().max(b.abs()));
        }
    }
    (spread <= WIDEST_SPREAD.max(tolerance)).then_some(tolerance.max(SPREAD_MARGIN * spread))
}

/// Two whole numbers are counts or checksums, and have no tolerance.
fn decimals(a: &str, b: &str) -> Option<(f64, f64)> {
    let is_decimal = |text: &str| text.contains('.') || text.rfind(['-', '+']) > Some(0);
    (is_decimal(a) || is_decimal(b)).then(|| a.parse().ok().zip(b.parse().ok())).flatten()
}

fn agree(a: &str, b: &str, tolerance: f64) -> bool {
    // A value near the middle between two printed ones may round to either.
    let rounding = 1.001 * last_digit(a).min(last_digit(b));
    a == b
        || tolerance > 0.0
            && decimals(a, b).is_some_and(|(a, b)| {
                (a - b).abs() <= (tolerance * a.abs().max(b.abs())).max(rounding).max(NEGLIGIBLE)
            })
}

/// The worth of a number's last digit. One that shows no fraction, as `3.0`, may be a count.
fn last_digit(number: &str) -> f64 {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    if places < 2 { 0.0 } else { 10_f64.powf(exponent.parse().unwrap_or(0.0) - places as f64) }
}

fn lines(text: &str) -> Lines {
    let mut all = Lines::new();
    for (number, line) in (1..).zip(text.lines()) {
        for text in line.split('\r').filter(|text| !text.trim().is_empty()) {
            let (pattern, fields) = split(text);
            all.entry(pattern).or_default().push(Line { number, text: text.into(), fields });
        }
    }
    all
}

fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed.eq_ignore_ascii_case(word))
}

/// A line's pattern and fields. Times are in neither.
fn split(line: &str) -> (String, Vec<Field>) {
    let kinds = [Token::Clock, Token::Number, Token::Word];
    let tokens: Vec<(Token, &str)> = (TOKEN.captures_iter(line))
        .map(|found| {
            let kind = (1..).zip(kinds).find(|(group, _)| found.get(*group).is_some());
            (kind.map_or(Token::Symbol, |(_, kind)| kind), found.get_match().as_str())
        })
        .collect();
    let is_time = |at: usize| {
        let before = tokens[..at].iter().rfind(|(kind, _)| *kind != Token::Symbol);
        let after = |step: usize| tokens.get(at + step).map_or("", |(_, text)| text);
        match tokens[at].0 {
            Token::Clock => true,
            Token::Number => {
                is_among(TIME_UNITS, after(1))
                    || after(2) == "/" && is_among(TIME_UNITS, after(3))
                    || before.is_some_and(|(_, label)| {
                        label.split('_').any(|part| is_among(TIME_LABELS, part))
                    })
            }
            Token::Word | Token::Symbol => false,
        }
    };
    // A time's unit, and the rule or bar that is drawn around it, change with its size.
    let has_a_time = (0..tokens.len()).any(is_time);
    let (mut pattern, mut fields, mut label) = (String::new(), Vec::new(), "");
    for (at, &(kind, text)) in tokens.iter().enumerate() {
        if is_time(at) || has_a_time && (kind == Token::Symbol || is_among(TIME_UNITS, text)) {
            continue;
        }
        if text.contains(|c: char| c.is_ascii_digit()) {
            fields.push(Field { text: text.into(), label: label.into() });
            pattern += "0 ";
        } else {
            pattern.extend([text, " "]);
            label = if kind == Token::Word { text } else { label };
        }
    }
    (pattern, fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differs(controls: &[&str], got: &str) -> bool {
        SameOutput::learn(controls, TOLERANCE).difference(got).is_some()
    }

    #[test]
    fn times_are_never_compared_though_the_controls_agree_on_them() {
        for (control, slower) in [
            ("step 1 loss 7.1300 (5.4 ms)", "step 1 loss 7.1300 (1.2 s)"),
            ("loss=2.5 step_time=0.1", "loss=2.5 step_time=0.9"),
            ("2026-12-26 23:59:58,120 loss 2.5", "2026-12-27 00:00:03,007 loss 2.5"),
            ("loss 2.5, 9000 tokens/s", "loss 2.5, 1200 tokens/s"),
            ("loss 2.5 [00:01<00:00, 3.1it/s]", "loss 2.5 [00:09<00:00, 1.2s/it]"),
            ("===== 2 passed in 9.10s =====", "=== 2 passed in 65.20s (0:01:05) ==="),
        ] {
            assert!(!differs(&[control, control], slower), "{slower}");
            let wrong = slower.replace("2.5", "2.6").replace("7.1", "7.2").replace("2 p", "1 p");
            assert!(differs(&[control, control], &wrong), "{wrong}");
        }
    }

    #[test]
    fn decimals_have_a_tolerance_and_counts_and_checksums_none() {
        for (control, got, expected) in [
            ("loss 7.1301", "loss 7.1300", false),
            ("loss 7.1301", "loss 7.1500", true),
            ("loss 0.03", "loss 0.04", false),
            ("loss 0.03", "loss 0.05", true),
            ("wrong 0.0", "wrong 0.1", true),
            ("error 1e-07", "error 3e-07", false),
            ("error 1e-07", "error 0.5", true),
            ("x -0.0000", "x 0.0000", false),
            ("sum 1", "sum 0.99999", false),
            ("sum 123456789", "sum 123456788", true),
            ("checksum 12e45678", "checksum 12e45679", true),
            ("checksum 00ab34", "checksum f0ab34", true),
            ("loss 7.1301", "loss nan", true),
            ("result ✓", "result ✗", true),
            ("sum  7\r\n\r\n", "sum 7\n", false),
        ] {
            assert_eq!(differs(&[control, control], got), expected, "{control} and {got}");
        }
        let exact = SameOutput::learn(&["loss 7.1301"; 2], 0.0);
        assert!(exact.difference("loss 7.1300").is_some());
        assert!(SameOutput::learn(&["loss 7.1"; 2], 0.05).difference("loss 7.3").is_none());
    }

    #[test]
    fn the_controls_show_what_varies_and_by_how_much() {
        let controls = [
            "pid 41 at 0x7f10 loss 2.0000\nin /tmp/tmpabc\nPASS",
            "compiling\npid 97 at 0x7f88 loss 2.0040\nin /tmp/tmpxyz\nPASS",
        ];
        let learnt = SameOutput::learn(&controls, TOLERANCE);
        assert_eq!(learnt.varying_fields(), ["at", "pid"].into());
        assert!(learnt.has_varying_lines());
        assert!(!differs(&controls, "PASS\npid 5 at 0x7fff loss 2.0300\nin /tmp/tmpqrs"));
        assert!(differs(&controls, "pid 5 at 0x7fff loss 2.1000\nin /tmp/tmpqrs\nPASS"));
        assert!(differs(&controls, "pid 5 at 0x7fff loss 2.0000\nin /tmp/tmpqrs\nFAIL"));
    }

    #[test]
    fn the_first_line_that_differs_is_quoted() {
        let learnt = SameOutput::learn(&["a\nsum 7\nsum 8\n"; 2], TOLERANCE);
        for (got, number, was, control) in [
            ("a\nsum 7\nsum 9\n", 3, "sum 9", "sum 8"),
            ("a\n", 2, "(nothing)", "sum 7"),
            ("a\nsum 7\nsum 8\nsum 8", 4, "sum 8", "(nothing)"),
            ("b\nsum 6\nsum 8", 1, "b", "a"),
        ] {
            let expected = format!("line {number} was:  {was}\nthe control's: {control}");
            assert_eq!(learnt.difference(got), Some(expected));
        }
        assert_eq!((learnt.compared_lines(), learnt.compared_fields()), (3, 2));
    }
}
