//! What a command prints: enough to compare it and to quote it, however much there is.

use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sha2::{Digest, Sha256};

const HEAD_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 1000;
const QUOTED_CHARS: usize = 200;
/// A process that is none of the command's may have been handed a pipe.
const DRAIN_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
struct Stream {
    hash: Sha256,
    head: Vec<u8>,
    tail: Vec<u8>,
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hash.update(bytes);
        self.head.extend(bytes.iter().take(HEAD_BYTES - self.head.len()));
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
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
    ) -> Output {
        let follow = |mut pipe: Box<dyn Read + Send>| {
            let (done, result) = mpsc::channel();
            thread::spawn(move || {
                let mut stream = Stream::default();
                let _ = io::copy(&mut pipe, &mut stream);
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

    /// Where its stdout first differs from that of `control`, if it does.
    pub fn difference(&self, control: &Printed) -> Option<String> {
        if self.stdout.hash.clone().finalize() == control.stdout.hash.clone().finalize() {
            return None;
        }
        let [got, expected] =
            [self, control].map(|printed| String::from_utf8_lossy(&printed.stdout.head));
        let (mut got, mut expected) = (got.split_inclusive('\n'), expected.split_inclusive('\n'));
        let mut pairs = (1..).map(|number| (number, got.next(), expected.next()));
        let quoted = |line: Option<&str>| -> String {
            line.map_or("(nothing)", str::trim_end).chars().take(QUOTED_CHARS).collect()
        };
        Some(match pairs.find(|(_, got, expected)| got != expected || got.is_none()) {
            Some((number, got, expected)) if got != expected => {
                format!("line {number} was:  {}\nthe control's: {}", quoted(got), quoted(expected))
            }
            _ => "it differs after its first MiB, or in bytes that are no text".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(stdout: String) -> Printed {
        Output::follow(io::Cursor::new(stdout), b"warning\n".as_slice()).finish()
    }

    #[test]
    fn a_difference_is_seen_anywhere_and_quoted_where_it_can_be() {
        let control = printed("a\nsum 7\n".into());
        assert_eq!(printed("a\nsum 7\n".into()).difference(&control), None);
        let cut = printed("a\n".into()).difference(&control).unwrap();
        assert_eq!(cut, "line 2 was:  (nothing)\nthe control's: sum 7");
        let long = |end: &str| printed("line\n".repeat(300_000) + end);
        assert!(long("1").difference(&long("2")).unwrap().contains("first MiB"));
        assert_eq!(control.last_words(), "a\nsum 7\nwarning");
    }
}
