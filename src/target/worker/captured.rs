//! Makes a stored capture ready for the worker: its modules as files, its sites, and its recipe.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::abi::table::NumberedFunction;
use crate::cancel::Cancel;
use crate::capture::{Blob, Capture, KernelTraits, Rule, WrongBuffer, WrongWord};
use crate::capture_store::CaptureStore;
use crate::case::{Case, Invalid};
use crate::device::Device;
use crate::recipe::{CapturedMemory, Recipe, ResultCheck, Step};
use crate::rewrite::sass::{self, SassError};
use crate::toolkit::{Compiled, Compiler, user_source};
use crate::verdict::{ErrorClass, WrongResult};

pub struct ReadyCapture {
    pub store: CaptureStore,
    pub id: String,
    pub capture: Capture,
    pub instrumented: Arc<Compiled>,
    /// The compiler's own code, where stressd has that.
    pub untouched: Option<Arc<Compiled>>,
    pub traits: KernelTraits,
}

impl ReadyCapture {
    /// Its modules go into `folder`. It is [`Invalid`] if it is damaged, or cannot run on this device.
    pub fn of(
        store: &CaptureStore,
        id: &str,
        folder: &Path,
        device: &Device,
        compiler: &Compiler,
        cancel: &Cancel,
    ) -> Result<ReadyCapture> {
        let capture = store.read(id)?;
        let image = |blob: Option<Blob>| blob.map(|blob| store.blob(blob)).transpose();
        let (untouched, rewritten) =
            (image(capture.module.untouched)?, image(capture.module.rewritten)?);
        let unreadable =
            |error: SassError| Invalid(format!("its module cannot be used, since {error}"));
        for cubin in [&untouched, &rewritten].into_iter().flatten().filter(|it| sass::is_cubin(it))
        {
            let (built_for, own) =
                (sass::capability_of(cubin).map_err(unreadable)?, device.capability);
            let other = format!(
                "it was captured as machine code for sm_{built_for}, and this GPU is sm_{own}"
            );
            Invalid::unless(built_for / 10 == own / 10 && built_for <= own, &other)?;
        }
        let kernels = Vec::from_iter(capture.launches.iter().map(|it| it.kernel.as_str()));
        let file_of = |image: &[u8]| -> Result<PathBuf> {
            let file = folder.join(hex::encode(Blob::of(image).0));
            if !file.exists() {
                crate::files::write(&file, image)?;
            }
            Ok(file)
        };
        let mut instrumented = Compiled::default();
        if let Some(rewritten) = &rewritten {
            for function in &capture.module.functions {
                let site_base = instrumented.sites.len().try_into();
                let site_base = site_base.map_err(|_| Invalid("it has too many sites".into()))?;
                let (name, is_entry) = (function.name.clone(), function.is_entry);
                instrumented.functions.push(NumberedFunction { name, is_entry, site_base });
                instrumented.sites.extend(function.sites.iter().cloned());
            }
            instrumented.cubin = file_of(rewritten)?;
        } else if let Some(untouched) = &untouched {
            let source = |path: &str| user_source(Path::new(""), path);
            let patched =
                compiler.patch(untouched, &|symbol| kernels.contains(&symbol), &source, cancel);
            let (cubin, compiled) =
                patched.map_err(|error| match error.downcast::<SassError>() {
                    Ok(error) => unreadable(error).into(),
                    Err(error) => error,
                })?;
            instrumented = Compiled { cubin: file_of(&cubin)?, ..compiled };
        }

        let of_code = |cubin: &Vec<u8>| sass::traits_of(cubin, &kernels).map_err(unreadable);
        let mut traits = match &untouched {
            Some(cubin) => of_code(cubin)?,
            None => {
                let reads_sm_id = match rewritten.as_ref() {
                    Some(cubin) if sass::is_cubin(cubin) => of_code(cubin)?.reads_sm_id,
                    ptx => ptx.is_some_and(|ptx| String::from_utf8_lossy(ptx).contains("%smid")),
                };
                KernelTraits { reads_sm_id, ..KernelTraits::of_sites(&instrumented.sites) }
            }
        };
        traits.cooperates |= capture.launches.len() > 1;
        let as_it_is = |cubin| Arc::new(Compiled { cubin, ..Compiled::default() });
        let untouched = untouched.as_deref().map(file_of).transpose()?.map(as_it_is);
        let (store, id, instrumented) = (store.clone(), id.into(), instrumented.into());
        Ok(ReadyCapture { store, id, capture, instrumented, untouched, traits })
    }

    pub fn rule(&self) -> Rule {
        self.traits.rule()
    }

    pub fn is_machine_code(&self) -> bool {
        self.capture.module.rewritten.is_none()
    }

    pub fn build_for(&self, case: &Case) -> &Arc<Compiled> {
        self.untouched.as_ref().filter(|_| case.is_untouched()).unwrap_or(&self.instrumented)
    }

    pub fn recipe(&self, case: &Case, device: &Device) -> Result<Recipe, Invalid> {
        case.conditions.validate()?;
        case.plan.validate()?;
        // All its launches work on the same addresses.
        Invalid::unless(
            case.conditions.in_force() == BTreeSet::new(),
            "a capture runs alone, on one stream",
        )?;
        let memory = CapturedMemory {
            store: self.store.0.clone(),
            id: self.id.clone(),
            written_words: self.capture.written_words(),
            tolerance_percent: self.rule().tolerance_percent(),
        };
        let (env, scratch, tensor_maps) = Default::default();
        let (check, steps) =
            (ResultCheck::SameAsCapture(memory), self.capture.steps().map(Step::Launch).collect());
        let recipe = Recipe { env, source: None, check, scratch, tensor_maps, steps };
        Invalid::unless(
            recipe.launches().all(|launch| launch.shared_bytes <= device.shared_per_cta),
            "the kernel needs more shared memory than the GPU has",
        )?;
        Invalid::unless(
            3 * self.capture.bytes() <= device.memory_budget,
            "it needs more GPU memory than `gpu.memory_mib` allows",
        )?;
        Ok(recipe)
    }

    pub fn describe(&self, wrong: &mut WrongResult) {
        let words = wrong.elements.iter().map(|element| WrongWord {
            region: element.batch,
            word: element.column,
            expected: element.expected as u32,
            got: element.got.unwrap_or_default() as i32 as u32,
        });
        wrong.buffer = WrongBuffer::of(&self.capture, &Vec::from_iter(words)).map(Box::new);
        // A wrong word can equal the old one by chance, which must not make it another bug.
        wrong.class = ErrorClass::WrongValues;
    }
}
