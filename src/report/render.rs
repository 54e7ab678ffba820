//! Fills a template, and escapes each value for the template's language.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior};
use serde::Serialize;

macro_rules! templates {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("templates/", $name, ".j2")))),*] };
}

pub const TEMPLATES: &[(&str, &str)] = templates!(
    "report.md",
    "report.html",
    "figures.html",
    "figures.css",
    "page.css",
    "pressure.html",
    "timeline.html",
    "timeline.svg",
    "junit.xml",
    "repro/main.cu",
    "repro/kernel.cu",
    "repro/data.cu",
    "repro/launch.cu",
    "repro/cublaslt.cu",
    "repro/control.cu",
    "repro/captured.cu",
    "repro/claim.cu",
    "repro/closed.cu",
    "repro/trials.cu"
);

pub fn render(name: &str, values: impl Serialize) -> anyhow::Result<String> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .keep_trailing_newline(true)
            .build()?,
    );
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    // The formatter below does the escaping; this only makes macros keep track of what is escaped.
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    let language = name.rsplit('.').next().unwrap_or_default().to_owned();
    environment.set_formatter(move |out, _, value| {
        let escaped = match value.as_str().filter(|_| !value.is_safe()) {
            None => value.to_string(),
            Some(text) if language == "md" => markdown(text),
            Some(text) if language == "cu" => identifier(text)?.to_owned(),
            Some(text) => markup(text),
        };
        Ok(out.write_str(&escaped)?)
    });
    let filters: [(&str, Escape); 4] =
        [("prose", prose), ("fenced", fenced), ("comment", comment), ("literal", literal)];
    for (name, escape) in filters {
        environment.add_filter(name, move |text: &str| Value::from_safe_string(escape(text)));
    }
    for (name, source) in TEMPLATES {
        environment.add_template(name, source)?;
    }
    Ok(environment.get_template(name)?.render(Value::from(Serde(values)))?)
}

type Escape = fn(&str) -> String;

/// Control characters would end a line, drive a terminal or make XML invalid, and the marks of
/// text direction would show code in another order than a compiler reads it.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

pub fn one_line(text: &str) -> String {
    text.replace(is_unprintable, " ")
}

pub fn shortened(text: &str, length: usize) -> String {
    match text.char_indices().nth(length) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

pub fn printable_lines(text: &str) -> String {
    text.replace(|c| is_unprintable(c) && !matches!(c, '\n' | '\t'), "")
}

/// Marks code within a sentence. The reports set it as code, and a terminal shows the backticks.
pub fn code(text: impl ToString) -> String {
    format!("`{}`", text.to_string().replace('`', "'"))
}

/// The pieces of a sentence, and whether each is [`code`].
fn spans(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let last = text.matches('`').count();
    let pieces = text.split('`').enumerate().filter(|(_, piece)| !piece.is_empty());
    pieces.map(move |(index, piece)| (piece, index % 2 == 1 && index < last))
}

/// For HTML and XML. Slashes stay as they are, so that a bundle still finds the paths to scrub.
fn markup(text: &str) -> String {
    let text = printable_lines(text).replace('&', "&amp;");
    text.replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A sentence as HTML.
fn prose(text: &str) -> String {
    spans(text)
        .map(|(piece, is_code)| match is_code {
            true => format!("<code>{}</code>", markup(piece)),
            false => markup(piece),
        })
        .collect()
}

/// A sentence as one line of Markdown that is fit for a heading, a list or a table.
fn markdown(text: &str) -> String {
    let mut out = String::new();
    for (piece, is_code) in spans(one_line(text).trim()) {
        // Renderers disagree on how a table's `|` is escaped within code.
        if is_code && !piece.contains('|') {
            out += &code(piece);
            continue;
        }
        let mut chars = piece.chars().peekable();
        while let Some(c) = chars.next() {
            let next = chars.peek().copied().unwrap_or(' ');
            let special = match c {
                '_' => !(out.ends_with(char::is_alphanumeric) && next.is_alphanumeric()),
                '-' | '+' | '=' => out.trim().is_empty() && !next.is_ascii_digit(),
                '.' | ')' => next == ' ' && out.trim().bytes().all(|byte| byte.is_ascii_digit()),
                _ => r"\*[]<>|&~#$".contains(c),
            };
            out.extend(special.then_some('\\').into_iter().chain([c]));
        }
    }
    out
}

/// A Markdown code block whose fence is longer than any run of backticks within it.
fn fenced(text: &str) -> String {
    let text = printable_lines(text);
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end())
}

/// The rest of a C++ `//` comment. A backslash at its end, or the trigraph for one, would make
/// the next line part of it.
pub fn comment(text: &str) -> String {
    let text = one_line(text).replace("?/", "? /");
    text.trim_end_matches(|c: char| c == '\\' || c.is_whitespace()).to_owned()
}

/// A C++ string literal. Octal escapes, unlike hexadecimal ones, end after three digits.
fn literal(text: &str) -> String {
    let mut out = String::from('"');
    for byte in text.bytes() {
        match byte {
            b' '..=b'~' if !br#""\?"#.contains(&byte) => out.push(byte.into()),
            _ => _ = write!(out, "\\{byte:03o}"),
        }
    }
    out + "\""
}

/// Text goes into C++ unescaped only if it is a single name.
pub fn identifier(text: &str) -> Result<&str, Error> {
    match text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        true => Ok(text),
        false => Err(Error::new(ErrorKind::InvalidOperation, format!("{text:?} is no C++ name"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markdown_keeps_text_as_text_and_names_readable() {
        for (text, expected) in [
            ("CUDA_ERROR_X at `a[i] * b`", "CUDA_ERROR_X at `a[i] * b`"),
            ("__syncthreads();", r"\_\_syncthreads();"),
            ("![x](y) <b>\n# z", r"!\[x\](y) \<b\> \# z"),
            ("`a | <b>`", r"a \| \<b\>"),
            ("open ` <b>", r"open  \<b\>"),
            ("- item", r"\- item"),
            ("12. item", r"12\. item"),
            ("-1.5", "-1.5"),
        ] {
            assert_eq!(markdown(text), expected);
        }
    }

    #[test]
    fn a_code_block_cannot_be_closed_from_within() {
        assert_eq!(fenced("a\n````\nb\n"), "`````\na\n````\nb\n`````");
    }

    #[test]
    fn cpp_comments_literals_and_names_hold_no_code() {
        assert_eq!(comment("a\nint b; \\ \\\r"), "a int b;");
        assert_eq!(comment("a ???/"), "a ??? /");
        assert_eq!(literal("a\"\\\n1"), r#""a\042\134\0121""#);
        assert!(identifier("a(); b").is_err());
    }
}
