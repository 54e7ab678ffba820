//! A kernel's text as one file: its `#if`s resolved, and only those parts of its headers that it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::Context;
use regex::Regex;

use crate::workload::Sources;

/// A line of a source file, and its number there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeLine {
    pub number: u32,
    pub text: String,
}

/// A top-level declaration of a header, with the comment above it.
#[derive(Default)]
pub struct Item {
    comment: String,
    text: String,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// The text with its comments and literals taken out.
pub fn code_of(text: &str) -> String {
    static SKIPPED: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"//.*|(?s:/\*.*?\*/)|"(\\.|[^"\\\n])*"|'(\\.|[^'\\])'"#));
    SKIPPED.replace_all(text, "").trim().to_owned()
}

/// The names that the code mentions.
pub fn names(text: &str) -> BTreeSet<String> {
    let code = code_of(text);
    code.split(|c: char| !c.is_alphanumeric() && c != '_').map(String::from).collect()
}

/// How many more braces the line opens than it closes.
pub fn opened(text: &str) -> isize {
    let code = code_of(text);
    code.matches('{').count().cast_signed() - code.matches('}').count().cast_signed()
}

/// The lines that remain once each `#if NAME` of a define has been decided.
fn resolved(text: &str, defines: &BTreeMap<String, i64>) -> Vec<CodeLine> {
    // For each open `#if`: whether its present branch is taken, or none if it stays in the text.
    let mut open: Vec<Option<bool>> = Vec::new();
    let mut lines = Vec::new();
    // An `#elif` would need expressions evaluated, so such a file is left to the compiler.
    let decidable = !text.contains("#elif");
    for (number, text) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let code = code_of(text);
        let decided = match code.split_whitespace().collect::<Vec<_>>()[..] {
            ["#if", name] if decidable && defines.contains_key(name) => {
                open.push(Some(defines[name] != 0));
                true
            }
            ["#if" | "#ifdef" | "#ifndef", ..] => {
                open.push(None);
                false
            }
            ["#else"] => {
                open.last_mut().and_then(Option::as_mut).map(|taken| *taken ^= true).is_some()
            }
            ["#endif"] => open.pop().flatten().is_some(),
            _ => false,
        };
        if !decided && !open.contains(&Some(false)) {
            lines.push(CodeLine { number, text: text.into() });
        }
    }
    lines
}

/// A file's own lines, and the items of the headers that it includes, each after those it needs.
pub fn read(
    sources: &Sources,
    file: &str,
    defines: &BTreeMap<String, i64>,
) -> anyhow::Result<(Vec<CodeLine>, Vec<Item>)> {
    let mut reader = Reader { sources, defines, seen: BTreeSet::new(), items: Vec::new() };
    Ok((reader.own_lines(file)?, reader.items))
}

struct Reader<'a> {
    sources: &'a Sources,
    defines: &'a BTreeMap<String, i64>,
    seen: BTreeSet<&'static str>,
    items: Vec<Item>,
}

impl Reader<'_> {
    fn own_lines(&mut self, file: &str) -> anyhow::Result<Vec<CodeLine>> {
        let text =
            self.sources.get(file).with_context(|| format!("no kernel is called {file:?}"))?;
        let mut lines = Vec::new();
        for line in resolved(text, self.defines) {
            let included =
                line.text.trim().strip_prefix("#include").and_then(|rest| rest.split('"').nth(1));
            let header = (self.sources.headers().map(|(path, _)| path))
                .find(|path| path.rsplit('/').next() == included);
            match header {
                Some(path) if self.seen.insert(path) => {
                    let lines = self.own_lines(path)?;
                    self.items.extend(items(&lines));
                }
                None if code_of(&line.text) != "#pragma once" => lines.push(line),
                _ => {}
            }
        }
        Ok(lines)
    }
}

pub fn items(lines: &[CodeLine]) -> Vec<Item> {
    let (mut items, mut item, mut depth) = (Vec::new(), Item::default(), 0);
    for CodeLine { text, .. } in lines {
        let code = code_of(text);
        if item.text.is_empty() && code.is_empty() && !text.contains("/*") {
            item.comment =
                if text.trim().is_empty() { String::new() } else { item.comment + text + "\n" };
            continue;
        }
        item.text += &format!("{text}\n");
        depth += opened(text);
        let is_directive = item.text.starts_with('#');
        if depth <= 0 && !code.ends_with('\\') && (is_directive || code.ends_with([';', '}'])) {
            items.push(std::mem::take(&mut item));
        }
    }
    items
}

impl Item {
    /// The names that it declares: those outside all brackets that a value, a body or parameters follow.
    pub fn declares(&self) -> Vec<String> {
        static TOKEN: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"template\s*<[^>]*>|(\w+)\s*([({=\[])|[(){}]"));
        let code = code_of(&self.text);
        if code.starts_with('#') {
            let name = code.strip_prefix("#define ").and_then(|rest| rest.split(['(', ' ']).next());
            return name.into_iter().map(String::from).collect();
        }
        let (mut depth, mut declared) = (0, Vec::new());
        for token in TOKEN.captures_iter(&code) {
            let name = token.get(1).map(|name| name.as_str());
            declared.extend(
                name.filter(|name| depth == 0 && !name.starts_with("__")).map(String::from),
            );
            depth += i32::from(token[0].ends_with(['(', '{']))
                - i32::from(token[0].ends_with([')', '}']));
        }
        declared
    }
}

/// The text of the items that `wanted` names, with all that those use.
pub fn used(items: &[Item], mut wanted: BTreeSet<String>) -> String {
    let mut kept = Vec::new();
    // A declaration comes before its uses, so one pass from the end finds them all.
    for item in items.iter().rev() {
        let declared = item.declares();
        if declared.is_empty() || declared.iter().any(|name| wanted.contains(name)) {
            wanted.extend(names(&item.text));
            // A wrapper of one instruction or intrinsic is explained by what it wraps.
            let wraps = item.text.contains("asm volatile") || item.text.contains("(__cvta");
            let comment = if wraps { "" } else { &item.comment };
            kept.push(format!("{comment}{}", item.text));
        }
    }
    kept.into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(lines: &[CodeLine]) -> Vec<&str> {
        lines.iter().map(|line| line.text.as_str()).collect()
    }

    #[test]
    fn only_ifs_of_defines_are_resolved() {
        let text = "\u{feff}#if FIXED\r\na\r\n#if X\nb\n#endif\n#else  // no\nc\n#ifdef Y\nd\n#else\ne\n#endif\n#endif\nf";
        let lines = resolved(text, &[("FIXED".into(), 0)].into());
        assert_eq!(texts(&lines), ["c", "#ifdef Y", "d", "#else", "e", "#endif", "f"]);
        assert_eq!(lines[0].number, 7);
    }

    #[test]
    fn a_header_gives_only_what_is_used() {
        let header = "// About the file.\n\nconstexpr int A = 1, B = 2;\nenum E { X };\n\n\
                      // Not unused().\ntemplate <int N = 1>\nint f() {\n  puts(\"}unused\");\n\n  return B;\n}\n\n\
                      int unused() { return f(); }\n\n#define G(x) \\\n  f()\n\nstruct __align__(8) S { int s; };";
        let items = items(&resolved(header, &[].into()));
        assert_eq!(
            used(&items, names("G(1); S s;  // unused")),
            "constexpr int A = 1, B = 2;\n// Not unused().\ntemplate <int N = 1>\nint f() {\n  puts(\"}unused\");\n\n  \
             return B;\n}\n#define G(x) \\\n  f()\nstruct __align__(8) S { int s; };\n"
        );
    }
}
