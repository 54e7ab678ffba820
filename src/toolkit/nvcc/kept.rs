//! Where one step of a build leaves a module's builds for the next: a folder with `LETTER.ptx` and
//! `LETTER.cubin` for each, and its listing. That of a module which is left as it is has no listing.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::case::Build;
use crate::toolkit::listing::{ModuleListing, letter};
use crate::toolkit::ptxas::InstrumentedModule;

const LISTING: &str = "listing";

pub struct KeptBuilds(PathBuf);

impl KeptBuilds {
    pub fn of_ptx(folder: &Path, original: &str, target: &str) -> KeptBuilds {
        let key = Sha256::new().chain_update(original).chain_update(target).finalize();
        KeptBuilds(folder.join(hex::encode(&key[..16])))
    }

    /// By the cubin with all sites, which is the one that nvcc has.
    pub fn of_cubin(folder: &Path, cubin: &[u8]) -> KeptBuilds {
        KeptBuilds(folder.join(hex::encode(&Sha256::digest(cubin)[..16])))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Under `--threads`, another step may be reading it, or putting the same.
    pub fn put(&self, folder: &Path, module: Option<&InstrumentedModule>) -> Result<()> {
        let draft = KeptBuilds(tempfile::tempdir_in(folder)?.keep());
        let mut names = vec![self.0.clone()];
        if let Some(module) = module {
            for (build, assembled) in module.builds() {
                fs::copy(&assembled.ptx, draft.file(build, "ptx"))?;
                fs::copy(&assembled.cubin, draft.file(build, "cubin"))?;
            }
            fs::write(draft.0.join(LISTING), module.listing().to_string())?;
            names.push(KeptBuilds::of_cubin(folder, &fs::read(&module.all_sites.cubin)?).0);
        }
        for name in names {
            symlink(&draft.0, &name).or_else(|error| name.exists().then_some(()).ok_or(error))?;
        }
        Ok(())
    }

    pub fn listing(&self) -> Option<ModuleListing> {
        ModuleListing::parse(&fs::read_to_string(self.0.join(LISTING)).ok()?)
    }

    pub fn file(&self, build: Build, extension: &str) -> PathBuf {
        self.0.join(format!("{}.{extension}", letter(build)))
    }
}
