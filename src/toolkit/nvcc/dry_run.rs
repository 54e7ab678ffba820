//! Reads the variables and the steps of a build from nvcc's dry run.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// nvcc adds their words to its command line.
pub const FLAG_VARIABLES: [&str; 2] = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"];

/// What `nvcc --dryrun` printed.
pub struct NvccDryRun {
    pub variables: BTreeMap<OsString, OsString>,
    pub steps: Vec<String>,
}

impl NvccDryRun {
    pub fn parse(printed: &[u8]) -> NvccDryRun {
        let mut dry_run = NvccDryRun { variables: BTreeMap::new(), steps: Vec::new() };
        let lines = printed.split(|&byte| byte == b'\n');
        for line in lines.filter_map(|line| line.strip_prefix(b"#$ ")) {
            let in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
            match line.split_at(line.iter().take_while(in_name).count()) {
                (name, [b'=', value @ ..]) => {
                    let [name, value] = [name, value].map(|text| OsStr::from_bytes(text).into());
                    dry_run.variables.insert(name, value);
                }
                _ => dry_run.steps.push(String::from_utf8_lossy(line).into()),
            }
        }
        // These are the user's, which the build inherits, and are printed in quotes.
        dry_run.variables.retain(|name, _| FLAG_VARIABLES.iter().all(|flags| name != flags));
        dry_run
    }

    pub fn steps_of(&self, tool: &str) -> impl Iterator<Item = &String> {
        self.steps.iter().filter(move |step| {
            let program = step.split(' ').next().unwrap_or_default().trim_matches('"');
            program.rsplit('/').next() == Some(tool)
        })
    }

    pub fn runs(&self, tool: &str) -> bool {
        self.steps_of(tool).next().is_some()
    }

    pub fn passes(&self, option: &str) -> bool {
        self.steps.iter().any(|step| step.split(' ').any(|word| word == option))
    }

    pub fn folders(&self, variable: &str) -> Vec<PathBuf> {
        let set = self.variables.get(OsStr::new(variable)).cloned();
        set.or_else(|| env::var_os(variable)).iter().flat_map(env::split_paths).collect()
    }
}
