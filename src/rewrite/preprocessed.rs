//! Puts a statement into preprocessed CUDA, where pasting it into the original file would put it.
//! The preprocessor has removed comments and expanded macros, and its markers say whence each line came.

/// How far from a line a statement may begin and still count as next to it.
const REACH: u32 = 12;

/// The lines of one original file at which a statement begins.
pub struct Statements<'a> {
    text: &'a str,
    /// Each one's line in that file, and its offset in the text.
    starts: Vec<(u32, usize)>,
}

impl<'a> Statements<'a> {
    /// `is_the_file` is given each path as the preprocessor wrote it.
    pub fn of(text: &'a str, is_the_file: impl Fn(&str) -> bool) -> Statements<'a> {
        let (mut starts, mut offset) = (Vec::new(), 0);
        let (mut file, mut is_inside, mut number) = ("", false, 0);
        let (mut is_between_statements, mut last_with_code) = (false, ("", 0));
        for line in text.split_inclusive('\n') {
            let (start, code) = (offset, line.trim());
            offset += line.len();
            if let Some((next, path)) = marker(code) {
                is_inside = if path == file { is_inside } else { is_the_file(path) };
                (file, number) = (path, next);
                continue;
            }
            if !code.is_empty() {
                // A macro of a system header splits its line, and the later parts are no lines of their own.
                let is_a_start = last_with_code != (file, number) && !code.starts_with("else");
                if is_inside && is_between_statements && is_a_start {
                    starts.push((number, start));
                }
                // A pragma belongs to the statement after it.
                is_between_statements = code.ends_with([';', '{', '}']) && !code.starts_with('#');
                last_with_code = (file, number);
            }
            number += 1;
        }
        Statements { text, starts }
    }

    /// The line that begins the statement which this line is in.
    pub fn at_or_above(&self, line: u32) -> Option<u32> {
        self.lines().filter(|&start| start <= line && line - start <= REACH).max()
    }

    pub fn below(&self, line: u32) -> Option<u32> {
        self.lines().filter(|&start| start > line && start - line <= REACH).min()
    }

    fn lines(&self) -> impl Iterator<Item = u32> {
        self.starts.iter().map(|&(line, _)| line)
    }

    /// With the statement before that line, as often as the file was included.
    pub fn with(&self, statement: &str, line: u32) -> String {
        let mut text = self.text.to_string();
        for &(_, offset) in self.starts.iter().rev().filter(|start| start.0 == line) {
            text.insert_str(offset, statement);
        }
        text
    }
}

/// Of a line such as `# 55 "kernel.cu" 2`.
fn marker(line: &str) -> Option<(u32, &str)> {
    let (number, rest) = line.strip_prefix("# ")?.split_once(" \"")?;
    Some((number.parse().ok()?, rest.rsplit_once('"')?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"# 1 "k.cu"
void kernel() {
  if (threadIdx.x == 0)
    store(1);
  else {
    asm volatile("ld %0;"
                 : "=r"(x));
  }
#pragma unroll
  for (;;) {
    check(); {
# 10 "k.cu" 3 4
      expanded();
# 10 "k.cu"
    }
# 1 "other.h" 1
  first();
  second();
# 12 "k.cu" 2
  }
}
"#;

    fn statements() -> Statements<'static> {
        Statements::of(TEXT, |path| path == "k.cu")
    }

    #[test]
    fn a_line_never_goes_into_a_statement_or_between_a_pragma_and_its_loop() {
        assert_eq!(Vec::from_iter(statements().lines()), [2, 5, 7, 8, 10, 12, 13]);
        let around = |line| (statements().at_or_above(line), statements().below(line));
        assert_eq!(around(3), (Some(2), Some(5)));
        assert_eq!(around(6), (Some(5), Some(7)));
        assert_eq!(around(9), (Some(8), Some(10)));
        assert_eq!(around(40), (None, None));
    }

    #[test]
    fn it_goes_into_that_file_alone_and_moves_no_line() {
        let text = statements().with("sleep();", 2);
        assert_eq!(text, TEXT.replace("  if (", "sleep();  if ("));
    }
}
