//! Keeps the preprocessed source of each module that `stressd nvcc` builds, so that a hunt can build
//! that module again with one more line and with nothing of stressd's.
//!
//! It lies in the cache of kernels, under the module's key: `KEY.images`, and a file for each of those.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::toolkit::cache::KERNELS;
use crate::toolkit::{cache_dir, run_bounded};

const VERSION: u32 = 1;
/// Options of cicc whose files are for the host compiler.
const OUTPUTS: [&str; 3] = ["--gen_c_file_name", "--stub_file_name", "--gen_device_file_name"];
/// Its file decides the symbols of static kernels.
const MODULE_ID: &str = "--module_id_file_name";
const VARIABLES: [&str; 2] = ["NVVMIR_LIBRARY_DIR", "LD_LIBRARY_PATH"];
const LONGEST_STEP: Duration = Duration::from_secs(600);

/// One run of cicc.
#[derive(Serialize, Deserialize)]
pub struct Translation {
    pub preprocessed: String,
    /// Where it ran, which is where the paths in `preprocessed` start.
    pub folder: PathBuf,
    cicc: PathBuf,
    /// All but those that name its files.
    options: Vec<String>,
    variables: Vec<(String, String)>,
    module_id: String,
}

/// One image of a module's fat binary.
#[derive(Serialize, Deserialize)]
pub struct Image {
    is_ptx: bool,
    /// Such as `90a`.
    sm: String,
    /// The name of its translation.
    source: String,
}

/// How a module's translations became its fat binary.
#[derive(Serialize, Deserialize)]
pub struct ModuleSource {
    version: u32,
    images: Vec<Image>,
    ptxas: PathBuf,
    ptxas_options: Vec<String>,
    fatbinary: PathBuf,
}

fn name_of(ptx: &str) -> String {
    format!("source-{}", hex::encode(&Sha256::digest(ptx)[..8]))
}

fn in_cache(key: &str, extension: &str) -> Result<PathBuf> {
    Ok(cache_dir()?.join(KERNELS).join(key).with_extension(extension))
}

/// Only its owner can read it, since it is their source.
fn put(path: &Path, content: &[u8]) -> Result<()> {
    let folder = path.parent().context("no folder")?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.persist(path)?;
    Ok(())
}

impl Translation {
    /// Leaves it in the build's `folder`, after cicc has made `ptx` with these arguments.
    pub fn keep(folder: &Path, cicc: PathBuf, arguments: &[OsString], ptx: &str) -> Result<()> {
        let text = |path: &str| fs::read(path).map(|it| String::from_utf8_lossy(&it).into_owned());
        let (mut options, mut preprocessed, mut module_id) = (Vec::new(), None, String::new());
        let mut words = arguments.iter().map(|word| word.to_string_lossy());
        while let Some(word) = words.next() {
            match &*word {
                MODULE_ID => module_id = text(&words.next().unwrap_or_default())?,
                _ if word == "-o" || OUTPUTS.contains(&&*word) => drop(words.next()),
                _ if word.ends_with(".cpp1.ii") => preprocessed = Some(text(&word)?),
                _ => options.push(word.into_owned()),
            }
        }
        let variable = |name: &str| Some((name.into(), env::var(name).ok()?));
        let translation = Translation {
            preprocessed: preprocessed.context("cicc has no input")?,
            folder: env::current_dir()?,
            cicc,
            options,
            variables: VARIABLES.into_iter().filter_map(variable).collect(),
            module_id,
        };
        let packed = zstd::encode_all(&*serde_json::to_vec(&translation)?, 1)?;
        put(&folder.join(name_of(ptx)), &packed)
    }
}

impl Image {
    /// `kind` is as in `--image3=kind=elf,sm=90a`, and `ptx` is what it was made from.
    pub fn new(kind: &str, ptx: &str) -> Option<Image> {
        let sm = kind.split_once(",sm=")?.1.into();
        Some(Image { is_ptx: kind.contains("kind=ptx"), sm, source: name_of(ptx) })
    }

    /// The driver takes the image with the highest. `None` if it cannot run on that GPU.
    fn rank_on(&self, capability: u32) -> Option<(bool, u32)> {
        let own: u32 = self.sm.trim_end_matches(['a', 'f']).parse().ok()?;
        let is_of_the_family = own / 10 == capability / 10;
        let runs = match self.sm.ends_with('a') {
            true => own == capability,
            false => own <= capability && (self.is_ptx || is_of_the_family),
        };
        runs.then_some((!self.is_ptx, own))
    }
}

impl ModuleSource {
    pub fn new(images: Vec<Image>, tools: [PathBuf; 2], ptxas_options: &[OsString]) -> Self {
        let [ptxas, fatbinary] = tools;
        let ptxas_options = ptxas_options.iter().map(|it| it.to_string_lossy().into()).collect();
        ModuleSource { version: VERSION, images, ptxas, ptxas_options, fatbinary }
    }

    /// Takes its translations from the build's `folder`.
    pub fn keep(&self, folder: &Path, key: &str) -> Result<()> {
        for Image { source, .. } in &self.images {
            put(&in_cache(key, source)?, &fs::read(folder.join(source))?)?;
        }
        put(&in_cache(key, "images")?, &serde_json::to_vec(self)?)
    }

    /// `None` unless this machine built the module, and the cache still has it.
    pub fn of(key: &str, capability: u32) -> Option<Rebuild> {
        let read = |extension| fs::read(in_cache(key, extension).ok()?).ok();
        let mut module: ModuleSource = serde_json::from_slice(&read("images")?).ok()?;
        let images = std::mem::take(&mut module.images).into_iter();
        let ranked = images.filter_map(|image| Some((image.rank_on(capability)?, image)));
        let (_, image) = ranked.max_by_key(|it| it.0).filter(|_| module.version == VERSION)?;
        let unpacked = zstd::decode_all(&*read(&image.source)?).ok()?;
        Some(Rebuild { translation: serde_json::from_slice(&unpacked).ok()?, image, module })
    }
}

/// What builds the image of a module that one GPU runs.
pub struct Rebuild {
    pub translation: Translation,
    image: Image,
    module: ModuleSource,
}

impl Rebuild {
    /// The fat binary, which lies in `scratch`.
    pub fn run(
        &self,
        preprocessed: &str,
        scratch: &Path,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<PathBuf> {
        let Rebuild { translation, image: Image { is_ptx, sm, .. }, module } = self;
        let run = |mut command: Command| {
            command.current_dir(scratch).envs(translation.variables.iter().cloned());
            let finished = run_bounded(command, LONGEST_STEP, cancelled)?;
            ensure!(finished.status.is_some_and(|it| it.success()), "{}", finished.stderr);
            Ok(())
        };
        fs::write(scratch.join("module.cpp1.ii"), preprocessed)?;
        fs::write(scratch.join("module_id"), &translation.module_id)?;
        let mut cicc = Command::new(&translation.cicc);
        cicc.args(&translation.options).args([MODULE_ID, "module_id"]);
        cicc.args(OUTPUTS.iter().flat_map(|option| [option, &option[2..]]));
        cicc.args(["module.cpp1.ii", "-o", "module.ptx"]);
        run(cicc)?;
        if !is_ptx {
            let mut ptxas = Command::new(&module.ptxas);
            ptxas.args(&module.ptxas_options).arg(format!("-arch=sm_{sm}"));
            ptxas.args(["module.ptx", "-o", "module.elf"]);
            run(ptxas)?;
        }
        let kind = if *is_ptx { "ptx" } else { "elf" };
        let mut fatbinary = Command::new(&module.fatbinary);
        fatbinary.args(["-64", "--create=module.fatbin"]);
        fatbinary.arg(format!("--cmdline={}", module.ptxas_options.join(" ")));
        fatbinary.arg(format!("--image3=kind={kind},sm={sm},file=module.{kind}"));
        run(fatbinary).map(|()| scratch.join("module.fatbin"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_is_the_one_that_the_driver_would_take() {
        let kinds = ["elf,sm=80", "ptx,sm=80", "elf,sm=90a", "ptx,sm=90a", "elf,sm=100f"];
        let on = |capability| {
            let rank = |kind: &&str| Image::new(&format!("kind={kind}"), "")?.rank_on(capability);
            kinds.into_iter().filter(|kind| rank(kind).is_some()).max_by_key(rank)
        };
        assert_eq!(
            [75, 86, 90, 103, 120].map(on),
            [None, Some(kinds[0]), Some(kinds[2]), Some(kinds[4]), Some(kinds[1])]
        );
    }
}
