//! Settings: `config/stressd.toml`, which is compiled in, with a user's file laid over it.

use core::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::{Error as _, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use toml::de::{DeTable, DeValue};

use crate::workload;

const DEFAULTS: &str = include_str!("../config/stressd.toml");
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "known_version")]
    version: u32,
    #[serde(deserialize_with = "required_path")]
    pub corpus: PathBuf,
    pub run: RunConfig,
    pub gpu: GpuConfig,
    pub hang: HangConfig,
    pub minimize: MinimizeConfig,
    pub daemon: DaemonConfig,
    pub quota: QuotaConfig,
    pub tools: ToolsConfig,
    pub log: LogConfig,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunConfig {
    #[serde(rename = "minutes", deserialize_with = "in_minutes")]
    pub length: Duration,
    pub workloads: Vec<WorkloadName>,
    #[serde(deserialize_with = "optional_path")]
    pub captures: Option<PathBuf>,
    pub allow_known: bool,
    #[serde(deserialize_with = "between::<_, 0, 256>")]
    pub compile_threads: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuConfig {
    #[serde(deserialize_with = "between::<_, 1024, 1_048_576>")]
    pub memory_mib: u32,
    #[serde(deserialize_with = "required_path")]
    pub lock_folder: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HangConfig {
    #[serde(rename = "deadline_seconds", deserialize_with = "in_seconds")]
    pub deadline: Duration,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MinimizeConfig {
    #[serde(rename = "seconds", deserialize_with = "in_seconds")]
    pub time: Duration,
    #[serde(deserialize_with = "between::<_, 1, 100_000>")]
    pub max_faults: u32,
    #[serde(deserialize_with = "between::<_, 1, 100_000>")]
    pub max_unfused_hangs: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DaemonConfig {
    pub listen: SocketAddr,
    #[serde(deserialize_with = "required_path")]
    pub state: PathBuf,
    pub gpus: String,
    pub pause_for_others: bool,
    #[serde(rename = "idle_seconds", deserialize_with = "in_seconds")]
    pub idle: Duration,
    #[serde(deserialize_with = "between::<_, 40, 120>")]
    pub max_temperature: u32,
    pub on_finding: Vec<String>,
    pub stall_libraries_every: u32,
    #[serde(rename = "stall_seconds", deserialize_with = "in_seconds")]
    pub stall: Duration,
    #[serde(rename = "stuck_seconds", deserialize_with = "in_seconds")]
    pub stuck: Duration,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuotaConfig {
    pub corpus_mib: u32,
    pub cache_mib: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolsConfig {
    #[serde(deserialize_with = "optional_path")]
    pub cuda: Option<PathBuf>,
    #[serde(deserialize_with = "optional_path")]
    pub cublaslt: Option<PathBuf>,
    #[serde(deserialize_with = "optional_path")]
    pub kernels: Option<PathBuf>,
    pub worker: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogConfig {
    pub format: LogFormat,
    #[serde(deserialize_with = "level")]
    pub level: tracing::Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
    Journal,
}

/// The name of a workload that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkloadName(pub &'static str);

impl WorkloadName {
    pub fn parse(name: &str) -> Result<WorkloadName, crate::case::Invalid> {
        Ok(WorkloadName(workload::named(name)?.name()))
    }
}

impl<'de> Deserialize<'de> for WorkloadName {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<WorkloadName, D::Error> {
        WorkloadName::parse(&String::deserialize(from)?).map_err(D::Error::custom)
    }
}

impl Config {
    /// `text` may be empty. An error shows the line and column.
    pub fn parse(text: &str) -> Result<Config, toml::de::Error> {
        let mut table = DeTable::parse(text)?;
        fill_in(table.get_mut(), DeTable::parse(DEFAULTS)?.into_inner());
        Config::deserialize(table.into_deserializer()).map_err(|mut error| {
            error.set_input(Some(text));
            error
        })
    }
}

fn fill_in<'a>(table: &mut DeTable<'a>, defaults: DeTable<'a>) {
    for (key, default) in defaults {
        match table.get_mut(&key).map(|value| value.get_mut()) {
            None => drop(table.insert(key, default)),
            Some(DeValue::Table(section)) => {
                if let DeValue::Table(defaults) = default.into_inner() {
                    fill_in(section, defaults);
                }
            }
            Some(_) => {}
        }
    }
}

/// A run's length: above zero and at most a year.
pub fn minutes(minutes: f64) -> Result<Duration, &'static str> {
    let in_range = minutes > 0.0 && minutes <= 525_600.0;
    in_range
        .then(|| Duration::from_secs_f64(minutes * 60.0))
        .ok_or("expected minutes above 0 and up to 525600")
}

fn in_minutes<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    minutes(f64::deserialize(from)?).map_err(D::Error::custom)
}

fn in_seconds<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let seconds =
        Some(f64::deserialize(from)?).filter(|seconds| (0.5..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| D::Error::custom("expected seconds from 0.5 to 86400"))
}

fn between<'de, D: Deserializer<'de>, const MIN: u32, const MAX: u32>(
    from: D,
) -> Result<u32, D::Error> {
    let number = Some(u32::deserialize(from)?).filter(|number| (MIN..=MAX).contains(number));
    number.ok_or_else(|| D::Error::custom(format!("expected a number from {MIN} to {MAX}")))
}

fn known_version<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    let version = Some(u32::deserialize(from)?).filter(|&version| version == VERSION);
    version.ok_or_else(|| {
        D::Error::custom(format!("this stressd reads version {VERSION} of the config only"))
    })
}

fn optional_path<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    let path = PathBuf::deserialize(from)?;
    if path.starts_with("~") {
        return Err(D::Error::custom("only a shell expands `~`: write the whole path"));
    }
    Ok(Some(path).filter(|path| !path.as_os_str().is_empty()))
}

fn required_path<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    optional_path(from)?.ok_or_else(|| D::Error::custom("expected the path of a folder"))
}

fn level<'de, D: Deserializer<'de>>(from: D) -> Result<tracing::Level, D::Error> {
    String::deserialize(from)?.parse().map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_what_it_names() {
        let mut expected = Config::parse("").unwrap();
        assert_eq!(expected, Config::parse(DEFAULTS).unwrap());
        expected.run.length = Duration::from_secs(30);
        expected.run.workloads = vec![WorkloadName("gemm")];
        assert_eq!(
            Config::parse("\u{feff}[run]\r\n\r\nminutes = 0.5\r\nworkloads = [\"GEMM\"]\r\n")
                .unwrap(),
            expected
        );
    }

    #[test]
    fn a_bad_key_or_value_is_shown_at_its_line() {
        for (text, line, cause) in [
            ("[run]\nminuets = 3", 2, "unknown field `minuets`"),
            ("\n\n[run]\nminutes = -1", 4, "above 0"),
            ("[run]\nminutes = nan", 2, "above 0"),
            ("[run]\nworkloads = [\"gem\"]", 2, "no workload is called `gem`"),
            ("[gpu]\nmemory_mib = 1", 2, "from 1024"),
            ("[Log]\nlevel = \"info\"", 1, "unknown field `Log`"),
            ("version = 2", 1, "version 1"),
            ("corpus = \"~/findings\"", 1, "whole path"),
            ("hang = 3", 1, "invalid type"),
            ("[run\n", 1, "expected"),
        ] {
            let message = Config::parse(text).unwrap_err().to_string();
            assert!(
                message.contains(&format!("line {line},")) && message.contains(cause),
                "{message}"
            );
        }
    }
}
