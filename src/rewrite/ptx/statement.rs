//! Splits PTX into statements. It knows only enough to find their bounds: the rewriter copies the
//! text and inserts between statements, so what is not understood passes through unchanged.

use std::ops::Range;

use super::PtxError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatementKind {
    Open,
    Close,
    /// The text is the name, without its colon.
    Label,
    /// The head of an `.entry` or `.func` with a body, up to its opening brace.
    Header,
    Directive,
    Instruction,
}

#[derive(Clone, Debug)]
pub struct Statement<'a> {
    pub kind: StatementKind,
    /// Without the closing semicolon; comments inside it are still there.
    pub text: &'a str,
    pub span: Range<usize>,
    /// It stands between the comments that a compiler puts round inline assembly.
    pub in_asm: bool,
}

/// Directives that end with their line and have no semicolon.
const LINE_DIRECTIVES: [&str; 5] = [".loc", ".file", ".version", ".target", ".address_size"];

pub fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

pub fn split(ptx: &str) -> Result<Vec<Statement<'_>>, PtxError> {
    let mut scanner = Scanner { ptx, at: 0 };
    let mut statements = Vec::new();
    let mut open_braces = Vec::new();
    let (mut in_asm, mut last_end) = (false, 0);
    while let Some(first) = scanner.next_significant()? {
        let start = scanner.at;
        if let Some((before, _)) = ptx[last_end..start].rsplit_once(" inline asm") {
            in_asm = before.ends_with("// begin");
        }
        let (kind, text_end) = scanner.statement(first)?;
        match kind {
            StatementKind::Open => open_braces.push(start),
            StatementKind::Close => {
                open_braces.pop().ok_or_else(|| PtxError::at(ptx, start, "`}` closes nothing"))?;
            }
            _ => {}
        }
        statements.push(Statement {
            kind,
            text: &ptx[start..text_end],
            span: start..scanner.at,
            in_asm,
        });
        last_end = scanner.at;
    }
    match open_braces.pop() {
        Some(brace) => Err(PtxError::at(ptx, brace, "`{` is never closed; is the file cut short?")),
        None => Ok(statements),
    }
}

/// The offsets and bytes of `text` that lie outside comments and strings.
pub fn significant(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut scanner = Scanner { ptx: text, at: 0 };
    std::iter::from_fn(move || {
        let byte = scanner.next_significant().ok()??;
        let offset = scanner.at;
        scanner.step(byte).ok()?;
        Some((offset, byte))
    })
}

struct Scanner<'a> {
    ptx: &'a str,
    at: usize,
}

impl Scanner<'_> {
    fn rest(&self) -> &[u8] {
        &self.ptx.as_bytes()[self.at..]
    }

    fn skip_while(&mut self, keep: impl Fn(u8) -> bool) {
        self.at += self.rest().iter().take_while(|&&byte| keep(byte)).count();
    }

    /// Moves past white space and comments, and returns the byte that it stops at.
    fn next_significant(&mut self) -> Result<Option<u8>, PtxError> {
        loop {
            self.skip_while(|byte| byte.is_ascii_whitespace());
            match self.rest() {
                [b'/', b'/', ..] => self.skip_while(|byte| byte != b'\n'),
                [b'/', b'*', comment @ ..] => {
                    let length = comment.windows(2).position(|pair| pair == b"*/");
                    self.at += 4 + length.ok_or_else(|| self.error("a comment is never closed"))?;
                }
                rest => return Ok(rest.first().copied()),
            }
        }
    }

    /// Moves past one byte, or past the whole string that it opens.
    fn step(&mut self, byte: u8) -> Result<(), PtxError> {
        if byte == b'"' {
            let length = self.rest()[1..].iter().position(|&byte| byte == b'"');
            self.at += 1 + length.ok_or_else(|| self.error("a string is never closed"))?;
        }
        self.at += 1;
        Ok(())
    }

    fn error(&self, problem: &str) -> PtxError {
        PtxError::at(self.ptx, self.at, problem)
    }

    /// Moves past one statement, and returns its kind and the end of its text.
    fn statement(&mut self, first: u8) -> Result<(StatementKind, usize), PtxError> {
        let start = self.at;
        if let b'{' | b'}' = first {
            self.at += 1;
            return Ok((
                if first == b'{' { StatementKind::Open } else { StatementKind::Close },
                self.at,
            ));
        }
        self.at += usize::from(first == b'.');
        self.skip_while(is_name_byte);
        let word = &self.ptx[start..self.at];
        if first == b'#' || LINE_DIRECTIVES.contains(&word) {
            self.skip_while(|byte| byte != b'\n');
            return Ok((StatementKind::Directive, self.at));
        }
        if first != b'.' && !word.is_empty() {
            let name_end = self.at;
            if self.next_significant()? == Some(b':') {
                self.at += 1;
                return Ok((StatementKind::Label, name_end));
            }
        }
        self.at = start;
        self.up_to_its_end(first == b'.', word == ".section")
    }

    /// A statement ends at a semicolon; a function's head at its body, and a section with its own.
    fn up_to_its_end(
        &mut self,
        directive: bool,
        section: bool,
    ) -> Result<(StatementKind, usize), PtxError> {
        let start = self.at;
        let mut function = false;
        while let Some(byte) = self.next_significant()? {
            let here = self.at;
            function |= directive
                && byte == b'.'
                && [".entry", ".func"].iter().any(|word| {
                    let after = self.rest().strip_prefix(word.as_bytes());
                    after.is_some_and(|after| !after.first().copied().is_some_and(is_name_byte))
                });
            if byte == b'{' && function && !section {
                return Ok((StatementKind::Header, here));
            }
            self.step(byte)?;
            if byte == if section { b'}' } else { b';' } {
                return Ok((
                    if directive { StatementKind::Directive } else { StatementKind::Instruction },
                    here,
                ));
            }
        }
        Err(PtxError::at(self.ptx, start, "a statement never ends; is the file cut short?"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(ptx: &str, expected: &[(StatementKind, &str)]) {
        let statements = split(ptx).unwrap();
        let found: Vec<_> =
            statements.iter().map(|found| (found.kind, found.text.trim())).collect();
        assert_eq!(found, expected);
    }

    #[test]
    fn statements_share_a_line_and_vectors_are_not_scopes() {
        check(
            "{ .reg .pred p; L: @!p bra L; ld.shared::cta.v2.u32 {a, b}, [c]; }",
            &[
                (StatementKind::Open, "{"),
                (StatementKind::Directive, ".reg .pred p"),
                (StatementKind::Label, "L"),
                (StatementKind::Instruction, "@!p bra L"),
                (StatementKind::Instruction, "ld.shared::cta.v2.u32 {a, b}, [c]"),
                (StatementKind::Close, "}"),
            ],
        );
    }

    #[test]
    fn comments_and_strings_hide_what_is_in_them() {
        check(
            ".file 1 \"a//b;{.cu\"\r\n/* ; } */ .pragma \"x;//\"; // ret;\nret;",
            &[
                (StatementKind::Directive, ".file 1 \"a//b;{.cu\""),
                (StatementKind::Directive, ".pragma \"x;//\""),
                (StatementKind::Instruction, "ret"),
            ],
        );
    }

    #[test]
    fn only_a_function_with_a_body_has_a_header() {
        check(
            ".extern .func f(.param .b32 a); .global .u8 t[2] = {1, 2}; .visible .entry k() {}\n\
             .section .debug_str { L: .b8 1 }",
            &[
                (StatementKind::Directive, ".extern .func f(.param .b32 a)"),
                (StatementKind::Directive, ".global .u8 t[2] = {1, 2}"),
                (StatementKind::Header, ".visible .entry k()"),
                (StatementKind::Open, "{"),
                (StatementKind::Close, "}"),
                (StatementKind::Directive, ".section .debug_str { L: .b8 1"),
            ],
        );
    }

    #[test]
    fn a_cut_file_is_refused_with_its_line() {
        let error = split(".entry k()\n{\nret;\n").unwrap_err();
        assert_eq!(error.to_string(), "line 2: `{` is never closed; is the file cut short?");
    }
}
