//! Spells out `-arch=native`. To find its query of the GPUs, nvcc puts its own folder first on
//! `PATH` even with no profile, and would then run the real ptxas.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::dry_run::{FLAG_VARIABLES, NvccDryRun};
use super::warn;
use crate::toolkit::run_bounded;

const QUERY_DEADLINE: Duration = Duration::from_secs(10);

/// The compute capabilities of this machine's GPUs, by the nvcc in the folder `bin`.
pub fn capabilities(bin: &Path) -> Vec<u32> {
    let query = Command::new(bin.join("__nvcc_device_query"));
    let answer = run_bounded(query, QUERY_DEADLINE, &|| false).map(|answer| answer.stdout);
    answer.unwrap_or_default().split(',').filter_map(|it| it.trim().parse().ok()).collect()
}

/// Gives `build` the arguments, and nvcc's variables of flags, with the GPUs' targets for `native`.
pub fn spell_out(build: &mut Command, arguments: &[OsString], dry_run: &NvccDryRun) {
    let targets = || {
        let is_built = |gpu: &u32| dry_run.steps.iter().any(|it| it.contains(&format!("_{gpu}")));
        let of_gpus = dry_run.folders("_HERE_").into_iter().flat_map(|bin| capabilities(&bin));
        let target = |gpu| format!("--generate-code=arch=compute_{gpu},code=sm_{gpu}").into();
        let targets: Vec<OsString> = of_gpus.filter(is_built).map(target).collect();
        if targets.is_empty() {
            warn("nvcc knows no GPU here for -arch=native, so its default target is used");
        }
        targets
    };
    for variable in FLAG_VARIABLES {
        let flags = env::var(variable).unwrap_or_default();
        let words: Vec<OsString> = flags.split_whitespace().map(Into::into).collect();
        let spelled = replaced(&words, &targets);
        if spelled != words {
            build.env(variable, spelled.join(OsStr::new(" ")));
        }
    }
    build.args(replaced(arguments, &targets));
}

fn replaced(mut words: &[OsString], targets: &dyn Fn() -> Vec<OsString>) -> Vec<OsString> {
    let mut spelled = Vec::new();
    while let [word, rest @ ..] = words {
        let next = rest.first().and_then(|next| next.to_str());
        let (put, taken) = match (word.to_str(), next) {
            (Some("-arch=native" | "--gpu-architecture=native"), _) => (targets(), 1),
            (Some("-arch" | "--gpu-architecture"), Some("native")) => (targets(), 2),
            _ => (vec![word.clone()], 1),
        };
        spelled.extend(put);
        words = &words[taken..];
    }
    spelled
}
