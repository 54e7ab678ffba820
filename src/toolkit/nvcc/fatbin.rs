//! Makes a fat binary of each build, and puts them all into the host object.
//!
//! The one with all sites is where nvcc has its own, for the CUDA runtime, the linkers and cuobjdump.
//! The others lie in a section of their own. As the program starts, code that follows them in the
//! generated source hands the runtime the one that the run wants, so the driver takes no part.

use std::ffi::OsString;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::kept::KeptBuilds;
use crate::case::Build;
use crate::toolkit::listing::{ModuleListing, letter};

const CHOICE: &str = include_str!("../../../shim/choice.h");
const REGISTER: &str = include_str!("register.h");
const EMBEDDED: &str = "--embedded-fatbin=";

/// One of fatbinary's.
pub enum Argument<'a> {
    Plain(&'a OsString),
    /// An image that came to the build with its sites, and so has no other builds.
    Rewritten(&'a OsString),
    Image {
        kind: &'a str,
        extension: &'static str,
        kept: KeptBuilds,
        listing: ModuleListing,
    },
}

impl Argument<'_> {
    fn starts_with(&self, option: &str) -> bool {
        matches!(self, Argument::Plain(word) if word.as_encoded_bytes().starts_with(option.as_bytes()))
    }

    fn in_build(&self, build: Build) -> OsString {
        match self {
            Argument::Plain(word) | Argument::Rewritten(word) => (*word).clone(),
            Argument::Image { kind, extension, kept, listing } => {
                let build = if listing.builds.contains(&build) { build } else { Build::AllSites };
                let mut image = OsString::from(format!("{kind},file="));
                image.push(kept.file(build, extension));
                image
            }
        }
    }
}

/// Does as `fatbinary` would. `folder` is for scratch files.
pub fn make(fatbinary: &Path, arguments: &[Argument], folder: &Path) -> Result<ExitStatus> {
    let mut command = Command::new(fatbinary);
    command.args(arguments.iter().map(|argument| argument.in_build(Build::AllSites)));
    let status = command.status().context("cannot start fatbinary")?;
    let source = arguments.iter().find_map(|argument| match argument {
        Argument::Plain(word) => word.to_str()?.strip_prefix(EMBEDDED),
        _ => None,
    });
    let (true, Some(source), Some((key, listing))) = (status.success(), source, listed(arguments)?)
    else {
        return Ok(status);
    };
    let mut others = Vec::new();
    for &build in listing.builds.iter().filter(|&&build| build != Build::AllSites) {
        let fatbin = tempfile::NamedTempFile::new_in(folder)?;
        let mut create = OsString::from("--create=");
        create.push(fatbin.path());
        let inputs =
            arguments.iter().filter(|it| !it.starts_with(EMBEDDED) && !it.starts_with("--create="));
        let mut command = Command::new(fatbinary);
        let status = command.arg(create).args(inputs.map(|it| it.in_build(build))).status()?;
        if !status.success() {
            return Ok(status);
        }
        others.push((build, fs::read(fatbin.path())?));
    }
    let text = host_code(&key, &listing, &others, is_linked_later(arguments))?;
    let appended = File::options().append(true).open(source);
    appended
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {source}"))?;
    Ok(status)
}

fn is_linked_later(arguments: &[Argument]) -> bool {
    arguments.iter().any(|argument| argument.starts_with("--device-c"))
}

/// The module's key and its listing, if this build gave it sites.
pub fn listed(arguments: &[Argument]) -> Result<Option<(String, ModuleListing)>> {
    let (mut key, mut all) = (Sha256::new(), ModuleListing::default());
    for argument in arguments {
        if let Argument::Image { extension, kept, listing, .. } = argument {
            key.update(fs::read(kept.file(Build::Untouched, extension))?);
            all.builds.extend(&listing.builds);
            all.kernels.extend(listing.kernels.iter().cloned());
        }
    }
    // nvlink takes relocatable code from nvcc's own section, and what runs is its result.
    if is_linked_later(arguments) || arguments.iter().any(|it| matches!(it, Argument::Rewritten(_)))
    {
        all.builds.retain(|&build| build == Build::AllSites);
    }
    let key = hex::encode(&key.chain_update(all.to_string()).finalize()[..8]);
    Ok((!all.builds.is_empty()).then_some((key, all)))
}

/// `register.h` says what it needs.
fn host_code(
    key: &str,
    listing: &ModuleListing,
    others: &[(Build, Vec<u8>)],
    is_linked_later: bool,
) -> Result<String> {
    // The user's warnings, and -Werror, are not for this code.
    let mut text = String::from("\n#pragma GCC system_header\n");
    let listing = listing.to_string();
    writeln!(text, "#define __STRESSD_KEY \"{key}\"")?;
    writeln!(text, "#define __STRESSD_LISTING_SIZE {}", listing.len())?;
    writeln!(text, "#define __STRESSD_IS_LINKED_LATER {}", u8::from(is_linked_later))?;
    define(&mut text, "__stressd_listing", listing.as_bytes())?;
    let mut cases = String::new();
    for (build, fatbin) in others {
        let letter = letter(*build);
        define(&mut text, &format!("__stressd_fatbin_{letter}"), fatbin)?;
        write!(cases, "__build == '{letter}' ? __stressd_fatbin_{letter} : ")?;
    }
    writeln!(text, "#define __STRESSD_FATBIN(__build) ({cases}0)")?;
    Ok(text + CHOICE + REGISTER)
}

/// As assembly, like fatbinary's own: a host compiler is slow on an array of megabytes.
fn define(text: &mut String, name: &str, bytes: &[u8]) -> std::fmt::Result {
    writeln!(text, r#"__asm__(".pushsection .stressd_builds, \"a\"\n.balign 8\n{name}:\n""#)?;
    for line in bytes.chunks(256) {
        let mut before = "\".quad ";
        for word in line.chunks(8) {
            let word = word.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
            write!(text, "{before}{word:#x}")?;
            before = ",";
        }
        text.push_str("\\n\"\n");
    }
    writeln!(text, r#"".popsection\n");"#)?;
    writeln!(text, r#"extern const unsigned long long {name}[] __asm__("{name}");"#)
}
