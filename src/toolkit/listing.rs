//! What a module with sites says of itself to `shim/choice.h`: a line with a letter for each of
//! its builds, a line for each of its entries, and an empty line.

use std::collections::BTreeSet;
use std::fmt;

use crate::case::Build;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModuleListing {
    pub builds: BTreeSet<Build>,
    pub kernels: BTreeSet<String>,
}

pub fn letter(build: Build) -> char {
    match build {
        Build::AllSites => 'a',
        Build::SyncSites => 's',
        Build::Untouched => 'u',
    }
}

impl ModuleListing {
    /// `None` if it was cut short.
    pub fn parse(text: &str) -> Option<ModuleListing> {
        let mut lines = text.split_once("\n\n")?.0.lines();
        let letters = lines.next()?;
        let all = [Build::AllSites, Build::SyncSites, Build::Untouched];
        let builds = all.into_iter().filter(|&build| letters.contains(letter(build))).collect();
        Some(ModuleListing { builds, kernels: lines.map(Into::into).collect() })
    }
}

impl fmt::Display for ModuleListing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.builds.iter().copied().map(letter).collect::<String>())?;
        self.kernels.iter().try_for_each(|kernel| writeln!(f, "{kernel}"))?;
        writeln!(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_read_only_if_it_is_whole() {
        let builds = [Build::Untouched, Build::AllSites].into();
        let listing = ModuleListing { builds, kernels: ["k".into(), "_Z1fv".into()].into() };
        assert_eq!(listing.to_string(), "au\n_Z1fv\nk\n\n");
        assert_eq!(ModuleListing::parse("au\n_Z1fv\nk\n\nof a longer one\n\n"), Some(listing));
        assert_eq!(ModuleListing::parse("au\n_Z1fv\n"), None);
        assert!(ModuleListing::parse("a\n\n").unwrap().kernels.is_empty());
    }
}
