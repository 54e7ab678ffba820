//! Which build of its kernels a user's command runs. Sites change a kernel's timing, and so hide
//! races as well as expose them; stressd therefore keeps each module in three builds.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// One build of a module, the densest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Build {
    /// Sites before synchronisation, and before loads and stores.
    #[default]
    AllSites,
    /// Sites before synchronisation only.
    SyncSites,
    /// As the compiler made it, with no sites and no fuses.
    Untouched,
}

/// The build of every module in one run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Builds {
    pub usual: Build,
    /// By the module's key, which is sixteen hex digits and changes when the module does.
    pub exceptions: BTreeMap<String, Build>,
}

impl Builds {
    pub fn all(usual: Build) -> Builds {
        Builds { usual, exceptions: BTreeMap::new() }
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Build::AllSites => "kernels with all their sites",
            Build::SyncSites => "kernels with sites at synchronisation only",
            Build::Untouched => "untouched kernels",
        })
    }
}
