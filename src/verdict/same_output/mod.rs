//! Whether a command printed what its controls did. Real programs print times, addresses and sums
//! that round differently each time, so the controls show which fields can be compared, and how closely.
//!
//! Lines are matched by their pattern, so threads, ranks and CTAs that each print a line may do so in
//! any order. Only rows of bare numbers must keep theirs.

mod column;
mod lines;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use column::Column;
use lines::{OutputLine, OutputLines, lines};

/// The share by which a decimal may differ, unless the user or the controls ask for more.
pub const TOLERANCE: f64 = 1e-3;
/// How far a line is looked for among those that are still to come.
const FURTHEST_MOVE: usize = 1024;

/// What the controls printed alike.
pub struct SameOutput {
    /// By the patterns that all have equally often.
    steady: BTreeMap<String, Steady>,
    /// The other patterns that any has.
    unsteady: BTreeSet<String>,
    /// Each has at least so many lines of a pattern that no other has, such as a temporary file's name:
    /// by their first word where all have one that starts so, and else under an empty one.
    unique_lines: BTreeMap<String, usize>,
}

/// One control's lines of a pattern.
struct Steady {
    lines: Vec<OutputLine>,
    columns: Vec<Column>,
    has_words: bool,
}

impl Steady {
    fn learn(pattern: &str, controls: &[&[OutputLine]], tolerance: f64) -> Steady {
        let (lines, has_words) = (controls[0].to_vec(), pattern.contains(char::is_alphabetic));
        let fields = lines[0].fields.len();
        let columns = vec![Column { tolerance, lines: lines.len() }; fields];
        let first = Steady { lines, columns, has_words };
        let in_order = |own| first.in_its_order(own).unwrap_or_else(|_| Vec::from_iter(own));
        let controls: Vec<Vec<&OutputLine>> = controls.iter().copied().map(in_order).collect();
        let column = |field: usize| {
            let row = |at: usize| controls.iter().map(|it| &*it[at].fields[field].text).collect();
            Column::learn(&Vec::from_iter((0..first.lines.len()).map(row)), tolerance)
        };
        Steady { columns: (0..fields).map(column).collect(), ..first }
    }

    /// Or else the first line that has no match, with the one that was due in its place.
    fn in_its_order<'a>(
        &self,
        got: &'a [OutputLine],
    ) -> Result<Vec<&'a OutputLine>, (&'a OutputLine, &OutputLine)> {
        let (mut due, mut matched) = (VecDeque::from_iter(0..self.lines.len()), BTreeMap::new());
        for line in got.iter().take(self.lines.len()) {
            let agrees = |&at: &usize| {
                let mut fields = line.fields.iter().zip(&self.lines[at].fields).zip(&self.columns);
                fields
                    .all(|((got, expected), column)| column.accepts(at, &got.text, &expected.text))
            };
            // A line whose fields are not all compared could stand in for any other.
            let is_whole =
                |&&at: &&usize| self.columns.iter().all(|it| it.lines == 0 || at < it.lines);
            let later = due.iter().skip(1).take(FURTHEST_MOVE).take_while(is_whole);
            let mut candidates = due.front().into_iter().chain(later.filter(|_| self.has_words));
            let place = candidates.position(agrees).ok_or((line, &self.lines[due[0]]))?;
            matched.extend(due.remove(place).map(|at| (at, line)));
        }
        Ok(matched.into_values().collect())
    }
}

fn first_word(pattern: &str) -> &str {
    pattern.split(' ').find(|token| token.contains(char::is_alphabetic)).unwrap_or_default()
}

fn unique_lines(all: &[OutputLines]) -> BTreeMap<String, usize> {
    let is_unique = |pattern| all.iter().filter(|lines| lines.contains_key(pattern)).count() == 1;
    let each: Vec<Vec<&str>> = (all.iter().filter(|_| all.len() > 1))
        .map(|lines| {
            let own = lines.iter().filter(|(pattern, _)| is_unique(*pattern));
            own.flat_map(|(pattern, lines)| vec![first_word(pattern); lines.len()]).collect()
        })
        .collect();
    let counts: Vec<BTreeMap<&str, usize>> = {
        let sets: Vec<BTreeSet<&str>> =
            each.iter().map(|it| it.iter().copied().collect()).collect();
        let count = |words: &Vec<_>| {
            let mut counts = BTreeMap::new();
            for &word in words {
                let in_all = sets.iter().all(|set| set.contains(word));
                *counts.entry(if in_all { word } else { "" }).or_default() += 1;
            }
            counts
        };
        each.iter().map(count).collect()
    };
    let least =
        |word| counts.iter().map(|it| it.get(word).copied().unwrap_or(0)).min().unwrap_or(0);
    counts.iter().flat_map(BTreeMap::keys).map(|&word| (word.into(), least(word))).collect()
}

impl SameOutput {
    pub fn learn(controls: &[&str], tolerance: f64) -> SameOutput {
        let all: Vec<OutputLines> = controls.iter().map(|text| lines(text)).collect();
        let (mut steady, mut unsteady) = (BTreeMap::new(), BTreeSet::new());
        for pattern in all.iter().flat_map(OutputLines::keys).collect::<BTreeSet<_>>() {
            let each: Vec<&[OutputLine]> =
                all.iter().map(|lines| lines.get(pattern).map_or(&[][..], Vec::as_slice)).collect();
            if each.iter().all(|lines| lines.len() == each[0].len()) {
                steady.insert(pattern.clone(), Steady::learn(pattern, &each, tolerance));
            } else {
                unsteady.insert(pattern.clone());
            }
        }
        SameOutput { steady, unsteady, unique_lines: unique_lines(&all) }
    }

    /// Those of a pattern that no control has, beyond as many as the controls have of their own.
    fn new_lines<'a>(&self, got: &'a OutputLines) -> Vec<&'a OutputLine> {
        let is_known =
            |pattern| self.steady.contains_key(pattern) || self.unsteady.contains(pattern);
        let mut by_start: BTreeMap<&str, Vec<&OutputLine>> = BTreeMap::new();
        for (pattern, lines) in got.iter().filter(|(pattern, _)| !is_known(*pattern)) {
            let word = Some(first_word(pattern)).filter(|it| self.unique_lines.contains_key(*it));
            by_start.entry(word.unwrap_or_default()).or_default().extend(lines);
        }
        by_start.retain(|word, lines| lines.len() > self.unique_lines.get(*word).map_or(0, |n| *n));
        by_start.into_values().flatten().collect()
    }

    /// The first line that differs, beside the controls'.
    pub fn difference(&self, text: &str) -> Option<String> {
        let got = lines(text);
        let (mut extra, mut missing, mut pairs) = (self.new_lines(&got), Vec::new(), Vec::new());
        for (pattern, steady) in &self.steady {
            let got = got.get(pattern).map_or(&[][..], Vec::as_slice);
            extra.extend(got.get(steady.lines.len()));
            missing.extend(steady.lines.get(got.len()));
            pairs.extend(steady.in_its_order(got).err().map(|(a, b)| (Some(a), Some(b))));
        }
        let [extra, missing] =
            [extra, missing].map(|lines| lines.into_iter().min_by_key(|line| line.number));
        pairs.push((extra, missing));
        let numbered = pairs.into_iter().filter_map(|(a, b)| Some((a.or(b)?.number, a, b)));
        let (number, got, expected) = numbered.min_by_key(|(number, ..)| *number)?;
        Some(format!("line {number} was:  {}\nthe control's: {}", quoted(got), quoted(expected)))
    }

    pub fn compared_lines(&self) -> usize {
        self.steady.values().map(|steady| steady.lines.len()).sum()
    }

    pub fn compared_fields(&self) -> usize {
        self.steady.values().flat_map(|steady| &steady.columns).map(|column| column.lines).sum()
    }

    /// The labels of the fields that vary in some line. Times are not among them.
    pub fn varying_fields(&self) -> BTreeSet<&str> {
        let each = self.steady.values().flat_map(|Steady { lines, columns, .. }| {
            lines[0].fields.iter().zip(columns).filter(|(_, column)| column.lines < lines.len())
        });
        each.map(|(field, _)| field.label.as_str()).collect()
    }

    pub fn has_varying_lines(&self) -> bool {
        !self.unsteady.is_empty()
    }
}

fn quoted(line: Option<&OutputLine>) -> String {
    super::excerpt(line.map_or("(nothing)", |line| line.text.trim_end()))
}

#[cfg(test)]
mod tests;
