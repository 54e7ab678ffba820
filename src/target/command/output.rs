//! What a command prints: enough to compare it and to quote it, however much there is.

use std::io::{self, Read, Write};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use regex::Regex;
use sha2::{Digest, Sha256};

use crate::verdict::{NonFinite, excerpt};

const HEAD_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 2000;
/// A longer line is read in pieces.
const LINE_BYTES: usize = 1 << 16;
/// A process that is none of the command's may have been handed a pipe.
const DRAIN_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
struct Stream {
    hash: Sha256,
    head: Vec<u8>,
    tail: Vec<u8>,
    unfinished_line: Vec<u8>,
    fail_on: Option<Regex>,
    first_match: Option<String>,
    non_finite: NonFinite,
}

impl Stream {
    fn end_line(&mut self) {
        let bytes = std::mem::take(&mut self.unfinished_line);
        let line = String::from_utf8_lossy(&bytes);
        // A colour's code ends in a letter, which would join the word after it.
        let line = COLOUR.replace_all(&line, "");
        self.non_finite.read(&line);
        let is_match =
            !line.is_empty() && self.fail_on.as_ref().is_some_and(|it| it.is_match(&line));
        if is_match {
            self.first_match.get_or_insert_with(|| excerpt(&line));
        }
    }
}

static COLOUR: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[[0-9;]*[A-Za-z]").expect("the pattern is valid"));

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hash.update(bytes);
        self.head.extend(bytes.iter().take(HEAD_BYTES - self.head.len()));
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        // A progress bar ends its lines with a carriage return alone.
        for (at, piece) in bytes.split(|byte| b"\r\n".contains(byte)).enumerate() {
            if at > 0 || self.unfinished_line.len() > LINE_BYTES {
                self.end_line();
            }
            self.unfinished_line.extend(piece);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Output([mpsc::Receiver<Stream>; 2]);

#[derive(Clone)]
pub struct Printed {
    stdout: Stream,
    stderr: Stream,
}

impl Output {
    pub fn follow(
        stdout: impl Read + Send + 'static,
        stderr: impl Read + Send + 'static,
        fail_on: Option<&Regex>,
    ) -> Output {
        let follow = |mut pipe: Box<dyn Read + Send>| {
            let (done, result) = mpsc::channel();
            let mut stream = Stream { fail_on: fail_on.cloned(), ..Stream::default() };
            thread::spawn(move || {
                let _ = io::copy(&mut pipe, &mut stream);
                stream.end_line();
                done.send(stream).ok()
            });
            result
        };
        Output([follow(Box::new(stdout)), follow(Box::new(stderr))])
    }

    pub fn finish(self) -> Printed {
        let [stdout, stderr] =
            self.0.map(|stream| stream.recv_timeout(DRAIN_DEADLINE).unwrap_or_default());
        Printed { stdout, stderr }
    }
}

impl Printed {
    pub fn last_words(&self) -> String {
        let tails =
            [&self.stdout, &self.stderr].map(|stream| String::from_utf8_lossy(&stream.tail));
        tails.each_ref().map(|tail| tail.trim_end()).join("\n").trim().into()
    }

    /// The first line in which `--fail-on` has a match.
    pub fn first_match(&self) -> Option<&str> {
        self.stdout.first_match.as_deref().or(self.stderr.first_match.as_deref())
    }

    pub fn non_finite(&self) -> NonFinite {
        let mut both = self.stderr.non_finite.clone();
        both.add(&self.stdout.non_finite);
        both
    }

    /// The whole lines of the first MiB of its stdout, without their colours.
    pub fn stdout(&self) -> String {
        let head = &self.stdout.head;
        let last_end =
            head.iter().rposition(|&byte| byte == b'\n').filter(|_| head.len() == HEAD_BYTES);
        let text = String::from_utf8_lossy(&head[..last_end.unwrap_or(head.len())]);
        COLOUR.replace_all(&text, "").into()
    }

    /// Whether [`Printed::stdout`] leaves nothing out.
    pub fn is_short_text(&self) -> bool {
        self.stdout.head.len() < HEAD_BYTES && str::from_utf8(&self.stdout.head).is_ok()
    }

    pub fn has_the_stdout_of(&self, other: &Printed) -> bool {
        self.stdout.hash.clone().finalize() == other.stdout.hash.clone().finalize()
    }

    #[cfg(test)]
    pub fn example(stdout: impl Into<Vec<u8>>, fail_on: Option<&Regex>) -> Printed {
        Output::follow(io::Cursor::new(stdout.into()), b"warning\n".as_slice(), fail_on).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_is_read_however_it_ends_and_however_late_it_comes() {
        let pattern = Regex::new("^BAD [0-9]$").unwrap();
        let early = "fine\n".repeat(300_000);
        for end in ["BAD 1", "BAD 1\r\nBAD 2\n", "10%\rBAD 1\r", "\x1b[31mBAD 1\x1b[0m\n"] {
            let printed = Printed::example(early.clone() + end, Some(&pattern));
            assert_eq!(printed.first_match(), Some("BAD 1"), "{end:?}");
        }
        let printed = Printed::example("loss \x1b[1mnan\n", Some(&pattern));
        assert_eq!(printed.non_finite().beyond(&NonFinite::default()), [("a NaN", "loss nan")]);
        assert_eq!(printed.first_match(), None);
        assert_eq!(Printed::example("a\nsum 7\n", None).last_words(), "a\nsum 7\nwarning");
    }
}
