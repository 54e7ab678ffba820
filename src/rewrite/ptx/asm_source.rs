//! Finds an `asm` statement of several lines in C++ source. nvcc places its instructions on the line
//! of its last operand, where nobody would look for them and no stall could be pasted.

use std::sync::LazyLock;

use regex::Regex;

/// A wgmma lists its accumulators over some tens of lines.
const MAX_LINES: usize = 200;
const MAX_TEMPLATE_CHARS: usize = 60;
const MAX_OPERAND_CHARS: usize = 100;

static KEYWORD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(__asm__|__asm|asm)\b(\s*(__)?volatile(__)?)?\s*(\(|$)").unwrap()
});
/// A literal, a comment, a line for the preprocessor, or else one character.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?sm)"(\\.|[^"\\])*"|'(\\.|[^'\\])'|//[^\n]*|/\*.*?\*/|^#[^\n]*|."#).unwrap()
});

pub struct Asm {
    /// The index of its first line.
    pub start: usize,
    /// The statement on one line.
    pub text: String,
}

/// The statement that holds line `at`, if it has more lines than that. A long template is shown as
/// `opcode`, the one of its instructions that is asked about.
pub fn around(lines: &[String], at: usize, opcode: &str) -> Option<Asm> {
    let keyword = |index: usize| KEYWORD.find(lines.get(index)?.split("//").next()?);
    let mut candidates = (at.saturating_sub(MAX_LINES)..=at).rev();
    let (start, keyword) = candidates.find_map(|index| Some((index, keyword(index)?)))?;
    let source = lines[start..lines.len().min(start + MAX_LINES)].join("\n");
    let open = keyword.start() + source[keyword.start()..].find('(')?;
    let (mut template, mut operands, mut depth) = (String::new(), String::new(), 1);
    let close = TOKEN.find_iter(&source[open + 1..]).find(|token| {
        let text = token.as_str();
        depth += i32::from(text == "(") - i32::from(text == ")");
        let is_code = !["//", "/*", "#"].iter().any(|mark| text.starts_with(mark));
        let part = if text == ":" || !operands.is_empty() { &mut operands } else { &mut template };
        if is_code && depth > 0 {
            *part += text;
        }
        depth == 0
    })?;
    let end = start + source[..open + close.end()].matches('\n').count();
    if end == start || end < at {
        return None;
    }
    let one_line = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let template = match one_line(&template) {
        short if short.len() <= MAX_TEMPLATE_CHARS => short,
        _ => format!("\"{opcode} …\""),
    };
    let mut arguments = one_line(&operands);
    if let Some((cut, _)) = arguments.char_indices().nth(MAX_OPERAND_CHARS) {
        arguments.replace_range(cut.., "…");
    }
    let arguments = format!("{template} {arguments}");
    Some(Asm { start, text: format!("{}({});", one_line(&source[..open]), arguments.trim_end()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = r#"asm("fence.sc.gpu;");
        WAIT(full); // asm(
        if (lane == 0) __asm__ __volatile__ (
            "{ .reg .pred p; \"(\n" // a comment: (
        #if NEW
            "W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W; }"
        #endif
            :: "r"(ns::address(full)), /* ) */
               "r"(phase));
        sync();
        asm volatile
          ("bar.sync %0;"
           : : "n"(1));"#;

    #[test]
    fn only_the_lines_of_a_longer_statement_are_moved_to_its_start() {
        let lines: Vec<String> = SOURCE.lines().map(|line| line.trim().into()).collect();
        let found = |at| around(&lines, at, "mbarrier.try_wait").map(|asm| (asm.start, asm.text));
        let wait = r#"if (lane == 0) __asm__ __volatile__("mbarrier.try_wait …" :: "r"(ns::address(full)), "r"(phase));"#;
        assert_eq!([found(2), found(8)], [Some((2, wait.into())), Some((2, wait.into()))]);
        assert_eq!(found(12), Some((10, r#"asm volatile("bar.sync %0;" : : "n"(1));"#.into())));
        assert_eq!([0, 1, 9, 13, 999].map(found), [const { None }; 5]);
    }
}
