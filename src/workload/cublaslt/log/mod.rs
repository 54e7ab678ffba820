//! Reads the matmuls of a `CUBLASLT_LOG_LEVEL` log. It searches the stream for calls and does not
//! go by lines, so that no prefix, wrapping or other output matters, however long.

mod enumerations;
mod trace;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, Read};

use anyhow::Context;
use regex::bytes::Regex;

use crate::case::{Invalid, Params};
use crate::error::BadInput;
use trace::TraceLine;

const CHUNK_BYTES: usize = 1 << 20;
/// Several times the longest line that the library writes for a call.
const CALL_BYTES: usize = 8 << 10;
const MAX_CASES: usize = 5000;
const MAX_REASONS: usize = 50;
const MAX_REASON_CHARS: usize = 120;
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Log {
    /// The matmuls read, repeats and skipped ones included.
    pub calls: u64,
    /// How many cannot be replayed, by reason.
    pub skipped: BTreeMap<String, u64>,
    /// The distinct calls that can, in the order of their first appearance.
    pub cases: Vec<Params>,
}

#[derive(Default)]
struct Tally {
    log: Log,
    known: HashSet<Params>,
    /// What became of recent traces, by their hash: nearly every line of a long log is a repeat.
    remembered: HashMap<u64, Result<(), Invalid>>,
    hasher: RandomState,
}

impl Tally {
    fn count(&mut self, line: &[u8]) {
        self.log.calls += 1;
        let line = String::from_utf8_lossy(line);
        if let Err(Invalid(reason)) = TraceLine::parse(&line).and_then(|trace| self.fold(&trace)) {
            let printable = reason.chars().filter(|c| !c.is_control());
            let mut reason: String = printable.take(MAX_REASON_CHARS).collect();
            if self.log.skipped.len() >= MAX_REASONS && !self.log.skipped.contains_key(&reason) {
                reason = "other reasons".into();
            }
            *self.log.skipped.entry(reason).or_default() += 1;
        }
    }

    fn fold(&mut self, trace: &TraceLine) -> Result<(), Invalid> {
        let hash = self.hasher.hash_one(trace);
        if let Some(outcome) = self.remembered.get(&hash) {
            return outcome.clone();
        }
        if self.remembered.len() == MAX_REMEMBERED {
            self.remembered.clear();
        }
        let outcome = trace.params().and_then(|params| self.keep(params));
        self.remembered.insert(hash, outcome.clone());
        outcome
    }

    fn keep(&mut self, params: Params) -> Result<(), Invalid> {
        if !self.known.contains(&params) {
            if self.known.len() == MAX_CASES {
                return Err(Invalid(format!("only the first {MAX_CASES} distinct calls are kept")));
            }
            self.known.insert(params.clone());
            self.log.cases.push(params);
        }
        Ok(())
    }
}

pub fn read_log(mut reader: impl BufRead) -> anyhow::Result<Log> {
    // cuBLAS enters through functions named for their types, such as `cublasLtSSSMatmul`.
    let marker = Regex::new(r"\[Trace\]\[cublasLt[A-Za-z0-9]{0,16}Matmul\]")?;
    let mut tally = Tally::default();
    let mut window = Vec::new();
    loop {
        let read = reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut window);
        let ended = read.with_context(|| BadInput("cannot read the log".into()))? < CHUNK_BYTES;
        // A call that starts later may end in the next chunk, and waits for it.
        let settled = if ended { window.len() } else { window.len() - CALL_BYTES };
        for found in marker.find_iter(&window).take_while(|found| found.start() < settled) {
            let text = &window[found.end()..window.len().min(found.start() + CALL_BYTES)];
            tally.count(text.split(|&byte| byte == b'\n').next().unwrap_or(text));
        }
        if ended {
            break;
        }
        window.drain(..settled);
    }
    if tally.log.cases.is_empty() {
        return Err(unusable(&tally.log).into());
    }
    Ok(tally.log)
}

fn unusable(log: &Log) -> BadInput {
    let reasons: Vec<String> =
        log.skipped.iter().map(|(reason, count)| format!("{reason} ({count})")).collect();
    let found = match log.calls {
        0 => "the log has no `[Trace]` line of a matmul, or is not plain UTF-8 text".into(),
        calls => {
            format!("none of the log's {calls} matmuls can be replayed: {}", reasons.join("; "))
        }
    };
    BadInput(format!(
        "{found}. To log matmuls, run the program with CUBLASLT_LOG_LEVEL=5 (2 at least) and \
         CUBLASLT_LOG_FILE=FILE"
    ))
}

#[cfg(test)]
mod tests;
