//! The NaNs and infinities in what a command prints.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::{QUOTED_CHARS, excerpt};

/// Output that is all NaNs under ever new labels must not fill the memory.
const MAX_LABELS: usize = 1000;

/// A word, with what joins it to a path or an option's name.
static WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[/\\]?\w+(?:[-./\\]\p{L}\w*)*").expect("the pattern is valid"));
static ANY: LazyLock<Regex> = LazyLock::new(|| Regex::new("(?i)nan|inf").expect("it is valid"));

/// By the word before it and its kind, the first line that has each. A script that starts from
/// `best_loss inf` in every run can so still be caught printing `loss inf`.
#[derive(Clone, Debug, Default)]
pub struct NonFinite(BTreeMap<(String, &'static str), String>);

impl NonFinite {
    const NAN: &str = "a NaN";

    pub fn in_text(text: &str) -> NonFinite {
        let mut found = NonFinite::default();
        text.lines().for_each(|line| found.read(line));
        found
    }

    pub fn read(&mut self, line: &str) {
        if !ANY.is_match(line) {
            return;
        }
        let mut label = "";
        for word in WORD.find_iter(line) {
            let kind = match word.as_str() {
                "nan" | "NaN" | "NAN" | "Nan" => NonFinite::NAN,
                // `INF` is how many logs write their level.
                "inf" | "Inf" | "infinity" | "Infinity" => "an infinity",
                other => {
                    label = if other.starts_with(char::is_alphabetic) { other } else { label };
                    continue;
                }
            };
            if self.0.len() < MAX_LABELS {
                let before = line[..word.start()].char_indices().nth_back(QUOTED_CHARS / 2);
                let from = before.map_or(0, |(at, _)| at);
                let quoted = || excerpt(line[from..].trim());
                let label = label.replace(|c: char| c.is_ascii_digit(), "");
                self.0.entry((label, kind)).or_insert_with(quoted);
            }
        }
    }

    pub fn has_a_nan(&self) -> bool {
        self.0.keys().any(|(_, kind)| *kind == NonFinite::NAN)
    }

    pub fn add(&mut self, other: &NonFinite) {
        self.0.extend(other.0.clone());
    }

    pub fn in_both(mut self, other: &NonFinite) -> NonFinite {
        self.0.retain(|key, _| other.0.contains_key(key));
        self
    }

    /// The kind and the line of each that `usual` lacks, NaNs first.
    pub fn beyond(&self, usual: &NonFinite) -> Vec<(&'static str, &str)> {
        let unusual = self.0.iter().filter(|(key, _)| !usual.0.contains_key(key));
        let mut found: Vec<_> = unusual.map(|((_, kind), line)| (*kind, line.as_str())).collect();
        found.sort_by_key(|(kind, _)| *kind);
        found.dedup_by_key(|(_, line)| *line);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_count_and_words_that_hold_their_letters_do_not() {
        let kinds =
            |line| NonFinite::in_text(line).beyond(&NonFinite::default()).first().map(|it| it.0);
        for line in ["loss nan", "loss=-nan,", "tensor([1.0, nan])", "{\"x\": NaN}", "it is nan."] {
            assert_eq!(kinds(line), Some("a NaN"), "{line}");
        }
        for line in ["norm: inf", "x=-Infinity", "[+Inf]"] {
            assert_eq!(kinds(line), Some("an infinity"), "{line}");
        }
        for line in
            ["INFO inference", "INF up", "nanoGPT nan_count=0", "/tmp/nan", "inf.py", "is-nan"]
        {
            assert_eq!(kinds(line), None, "{line}");
        }
    }

    #[test]
    fn one_that_the_controls_print_hides_none_under_another_label() {
        let usual = NonFinite::in_text("step 0 best inf\nnorm nan")
            .in_both(&NonFinite::in_text("step 3 best inf"));
        assert_eq!(NonFinite::in_text("step 9 best inf").beyond(&usual), []);
        let got = NonFinite::in_text("best inf\nloss inf\nnorm nan");
        assert_eq!(got.beyond(&usual), [("a NaN", "norm nan"), ("an infinity", "loss inf")]);
    }
}
