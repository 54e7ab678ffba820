//! Reads output as lines of fields. A line's *pattern* is its text without its fields, and times are
//! in neither: stalls lengthen them, also those that two controls printed alike.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

const TIME_UNITS: &str = "ns us µs μs ms msec s sec secs second seconds mins minute minutes \
                          it fps hz flops gflops tflops";
const TIME_LABELS: &str = "time runtime took elapsed eta latency duration throughput speed bandwidth \
                           ns us ms sec secs second seconds fps tps mfu gflops tflops";

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let clock = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}T?|[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?|[0-9]{2}:[0-9]{2}\b";
    let number = r"[-+]?(?:[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?|[0-9]+(?:[eE][-+][0-9]+)?)";
    Regex::new(&format!(r"({clock})|({number})|(\w+)|\S")).expect("the pattern is valid")
});

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Clock,
    Number,
    Word,
    Symbol,
}

/// A number, or a word with a digit in it.
#[derive(Clone)]
pub struct Field {
    pub text: String,
    /// The word before it, by which the user knows it.
    pub label: String,
}

#[derive(Clone)]
pub struct OutputLine {
    pub number: usize,
    pub text: String,
    pub fields: Vec<Field>,
}

/// By their pattern, which has a space after each of its tokens and a `0` for each field.
pub type OutputLines = BTreeMap<String, Vec<OutputLine>>;

pub fn lines(text: &str) -> OutputLines {
    let mut all = OutputLines::new();
    for (number, line) in (1..).zip(text.lines()) {
        // A progress bar is drawn more often in a slower run, and only its last frame stays.
        if let Some(text) = line.split('\r').rfind(|text| !text.trim().is_empty()) {
            let (pattern, fields) = Tokens::of(text).split();
            all.entry(pattern).or_default().push(OutputLine { number, text: text.into(), fields });
        }
    }
    all
}

fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed.eq_ignore_ascii_case(word))
}

/// ASCII's marks, and Unicode's lines and blocks.
fn can_draw(symbol: &str) -> bool {
    symbol.chars().all(|mark| mark.is_ascii() || ('\u{2500}'..='\u{259f}').contains(&mark))
}

struct Tokens<'a>(Vec<(Kind, &'a str)>);

impl<'a> Tokens<'a> {
    fn of(line: &'a str) -> Tokens<'a> {
        let kinds = [Kind::Clock, Kind::Number, Kind::Word];
        let each = TOKEN.captures_iter(line).map(|found| {
            let kind = (1..).zip(kinds).find(|(group, _)| found.get(*group).is_some());
            (kind.map_or(Kind::Symbol, |(_, kind)| kind), found.get_match().as_str())
        });
        Tokens(each.collect())
    }

    fn text(&self, at: usize) -> &str {
        self.0.get(at).map_or("", |(_, text)| text)
    }

    fn is_number(&self, at: usize) -> bool {
        self.0.get(at).is_some_and(|(kind, _)| *kind == Kind::Number)
    }

    /// Such as `tokens/s`.
    fn starts_a_rate(&self, at: usize) -> bool {
        self.text(at + 1) == "/" && is_among(TIME_UNITS, self.text(at + 2))
    }

    /// If a rate starts here and is the name of a number, as in `tokens/s: 9000`, where that stands.
    fn named_by_rate(&self, at: usize) -> Option<usize> {
        let value = at + 3 + usize::from(matches!(self.text(at + 3), ":" | "="));
        (self.starts_a_rate(at) && self.is_number(value)).then_some(value)
    }

    fn has_a_unit_of_time(&self, at: usize) -> bool {
        is_among(TIME_UNITS, self.text(at + 1))
            || self.starts_a_rate(at + 1) && self.named_by_rate(at + 1).is_none()
    }

    fn has_a_label_of_time(&self, at: usize) -> bool {
        let is_its_name = |label: usize| {
            let text = self.text(label);
            let is_a_unit = label > 0 && self.is_number(label - 1) && is_among(TIME_UNITS, text);
            !is_a_unit && text.split('_').any(|part| is_among(TIME_LABELS, part))
        };
        self.0[..at].iter().rposition(|(kind, _)| *kind != Kind::Symbol).is_some_and(is_its_name)
            || (at.saturating_sub(4)..at).any(|start| self.named_by_rate(start) == Some(at))
    }

    fn is_time(&self, at: usize) -> bool {
        self.0[at].0 == Kind::Clock
            || self.is_number(at) && (self.has_a_unit_of_time(at) || self.has_a_label_of_time(at))
    }

    fn split(&self) -> (String, Vec<Field>) {
        let has_a_time = (0..self.0.len()).any(|at| self.is_time(at));
        let (mut pattern, mut fields, mut label) = (String::new(), Vec::new(), "");
        for (at, &(kind, text)) in self.0.iter().enumerate() {
            // A time's unit, and the rule or bar that is drawn around it, change with its size.
            let goes_with_it = kind == Kind::Symbol && can_draw(text) || is_among(TIME_UNITS, text);
            if self.is_time(at) || has_a_time && goes_with_it {
                continue;
            }
            if text.contains(|c: char| c.is_ascii_digit()) {
                fields.push(Field { text: text.into(), label: label.into() });
                pattern += "0 ";
            } else {
                pattern.extend([text, " "]);
                label = if kind == Kind::Word { text } else { label };
            }
        }
        (pattern, fields)
    }
}
