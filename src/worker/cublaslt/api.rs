//! cuBLASLt's functions, loaded by path, and safe wrappers of those that touch only host memory.
//! The signatures are those of `cublasLt.h`, the same in CUDA 12 and 13. Enumerations cross as
//! plain integers, since another version may return a value that this one does not know.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::{fmt, ptr};

use anyhow::Context;
use cudarc::driver::sys::CUstream;

use crate::error::CannotRun;
use crate::recipe::{AlgoConfig, Attribute, LtLayout};

pub type Handle = *mut c_void;
type Set<T> = unsafe extern "C" fn(T, i32, *const c_void, usize) -> i32;
type Get = unsafe extern "C" fn(*const Algo, i32, *mut c_void, usize, *mut usize) -> i32;
type Destroy = unsafe extern "C" fn(Handle) -> i32;

/// `cublasLtMatmulAlgo_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Algo([u64; 8]);

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct HeuristicResult {
    pub algo: Algo,
    pub workspace_bytes: usize,
    pub state: i32,
    waves: f32,
    reserved: [i32; 4],
}

const _: () = assert!(size_of::<HeuristicResult>() == 96);

macro_rules! functions {
    ($($field:ident = $symbol:literal: $signature:ty;)*) => {
        pub struct Api {
            $(pub $field: $signature,)*
        }

        /// # Safety
        /// `library` is cuBLASLt, and stays loaded.
        unsafe fn functions(library: &libloading::Library) -> anyhow::Result<Api> {
            // SAFETY: each symbol has the signature that the header declares.
            Ok(unsafe { Api { $($field: *library.get($symbol).context(concat!("it has no ", $symbol))?,)* } })
        }
    };
}

functions! {
    create = "cublasLtCreate": unsafe extern "C" fn(*mut Handle) -> i32;
    status_name = "cublasLtGetStatusName": extern "C" fn(i32) -> *const c_char;
    operation_create = "cublasLtMatmulDescCreate": unsafe extern "C" fn(*mut Handle, i32, i32) -> i32;
    operation_set = "cublasLtMatmulDescSetAttribute": Set<Handle>;
    operation_destroy = "cublasLtMatmulDescDestroy": Destroy;
    layout_create = "cublasLtMatrixLayoutCreate": unsafe extern "C" fn(*mut Handle, i32, u64, u64, i64) -> i32;
    layout_set = "cublasLtMatrixLayoutSetAttribute": Set<Handle>;
    layout_destroy = "cublasLtMatrixLayoutDestroy": Destroy;
    preference_create = "cublasLtMatmulPreferenceCreate": unsafe extern "C" fn(*mut Handle) -> i32;
    preference_set = "cublasLtMatmulPreferenceSetAttribute": Set<Handle>;
    preference_destroy = "cublasLtMatmulPreferenceDestroy": Destroy;
    heuristics = "cublasLtMatmulAlgoGetHeuristic": unsafe extern "C" fn(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut HeuristicResult, *mut i32,
    ) -> i32;
    algo_init = "cublasLtMatmulAlgoInit": unsafe extern "C" fn(
        Handle, i32, i32, i32, i32, i32, i32, i32, *mut Algo,
    ) -> i32;
    algo_set = "cublasLtMatmulAlgoConfigSetAttribute": Set<*mut Algo>;
    algo_get = "cublasLtMatmulAlgoConfigGetAttribute": Get;
    algo_capability = "cublasLtMatmulAlgoCapGetAttribute": Get;
    algo_check = "cublasLtMatmulAlgoCheck": unsafe extern "C" fn(
        Handle, Handle, Handle, Handle, Handle, Handle, *const Algo, *mut HeuristicResult,
    ) -> i32;
    matmul = "cublasLtMatmul": unsafe extern "C" fn(
        Handle, Handle, *const c_void, u64, Handle, u64, Handle, *const c_void, u64, Handle,
        u64, Handle, *const Algo, u64, usize, CUstream,
    ) -> i32;
}

/// Why a call did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LtError {
    /// The library does not take this combination, which is never a finding.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

/// `cublasLtMatmulAlgoCapAttributes_t`. Each of these is one 32-bit word, or an array of them.
#[derive(Clone, Copy)]
pub enum Capability {
    SplitK = 0,
    Reductions = 1,
    Swizzle = 2,
    Tiles = 6,
    CustomMax = 7,
    Stages = 13,
    AlignmentA = 16,
    AlignmentB = 17,
    AlignmentC = 18,
    AlignmentD = 19,
    PointerArrays = 21,
}

/// A descriptor of an operation, a layout or preferences.
pub struct Descriptor {
    api: &'static Api,
    pub raw: Handle,
    set: Set<Handle>,
    destroy: Destroy,
}

impl Descriptor {
    /// Sets an attribute to the low `bytes` of `value`.
    pub fn set(
        &self,
        key: impl fmt::Display,
        id: i32,
        value: i64,
        bytes: usize,
    ) -> Result<(), LtError> {
        let value = &value.to_le_bytes()[..bytes];
        // SAFETY: the descriptor is live, and the library copies no more than the size it is given.
        self.api.check(key, unsafe { (self.set)(self.raw, id, value.as_ptr().cast(), value.len()) })
    }

    fn with(self, attributes: &[Attribute]) -> Result<Descriptor, LtError> {
        for Attribute { key, value, bytes, .. } in attributes {
            self.set(key.name, key.value, *value, *bytes)?;
        }
        Ok(self)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is live and of the kind that `destroy` takes. Queued calls keep no reference.
        unsafe { (self.destroy)(self.raw) };
    }
}

impl Api {
    /// The library is never unloaded: its kernels and exit handlers outlive any owner.
    pub fn load(path: &Path) -> anyhow::Result<&'static Api> {
        let load = || {
            // SAFETY: the user named this file as cuBLASLt, whose initialisers are sound to run.
            let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }?));
            // SAFETY: as above, and it was leaked.
            unsafe { functions(library) }
        };
        let api = load().map_err(|error| {
            CannotRun(format!("cannot use {} as cuBLASLt 12 or 13: {error:#}", path.display()))
        })?;
        Ok(Box::leak(Box::new(api)))
    }

    pub fn check(&self, what: impl fmt::Display, status: i32) -> Result<(), LtError> {
        const INVALID_VALUE: i32 = 7;
        const ARCH_MISMATCH: i32 = 8;
        const NOT_SUPPORTED: i32 = 15;
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let name = unsafe { CStr::from_ptr((self.status_name)(status)) }.to_string_lossy();
        let message = format!("{what}: {name}");
        Err(match status {
            INVALID_VALUE | ARCH_MISMATCH | NOT_SUPPORTED => LtError::Refused(message),
            _ => LtError::Failed(message),
        })
    }

    pub fn operation(
        &'static self,
        compute: i32,
        scale: i32,
        attributes: &[Attribute],
    ) -> Result<Descriptor, LtError> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one pointer.
        let status = unsafe { (self.operation_create)(&mut raw, compute, scale) };
        self.check("cublasLtMatmulDescCreate", status)?;
        Descriptor { api: self, raw, set: self.operation_set, destroy: self.operation_destroy }
            .with(attributes)
    }

    pub fn layout(&'static self, layout: &LtLayout) -> Result<Descriptor, LtError> {
        let mut raw = ptr::null_mut();
        let &LtLayout { dtype, rows, cols, ld, .. } = layout;
        // SAFETY: it writes one pointer.
        let status = unsafe {
            (self.layout_create)(&mut raw, dtype.value, rows.into(), cols.into(), ld.into())
        };
        self.check("cublasLtMatrixLayoutCreate", status)?;
        Descriptor { api: self, raw, set: self.layout_set, destroy: self.layout_destroy }
            .with(&layout.attributes)
    }

    pub fn preferences(&'static self, attributes: &[Attribute]) -> Result<Descriptor, LtError> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one pointer.
        let status = unsafe { (self.preference_create)(&mut raw) };
        self.check("cublasLtMatmulPreferenceCreate", status)?;
        Descriptor { api: self, raw, set: self.preference_set, destroy: self.preference_destroy }
            .with(attributes)
    }

    pub fn configure(&self, algo: &mut Algo, config: &AlgoConfig) -> Result<(), LtError> {
        config.attributes().iter().try_for_each(|Attribute { key, value, bytes, .. }| {
            let value = &value.to_le_bytes()[..*bytes];
            // SAFETY: the library copies no more than the size it is given.
            let status = unsafe { (self.algo_set)(algo, key.value, value.as_ptr().cast(), *bytes) };
            self.check(key.name, status)
        })
    }

    pub fn config_of(&self, algo: &Algo) -> Result<AlgoConfig, LtError> {
        let get = |name: &str, id: i32, bytes: usize| {
            let (mut value, mut written) = (0_u32, 0);
            // SAFETY: no attribute of an algorithm is larger than `value`.
            let status =
                unsafe { (self.algo_get)(algo, id, (&raw mut value).cast(), bytes, &mut written) };
            self.check(name, status).map(|()| value)
        };
        let [tile, stages, splits, reduction, swizzle, custom, inner_shape, cluster] =
            AlgoConfig::default().attributes().map(|it| get(it.key.name, it.key.value, it.bytes));
        Ok(AlgoConfig {
            id: get("CUBLASLT_ALGO_CONFIG_ID", 0, 4)? as i32,
            tile: tile?,
            stages: stages?,
            splits: splits? as i32,
            reduction: reduction?,
            swizzle: swizzle?,
            custom: custom?,
            inner_shape: inner_shape? as u16,
            cluster: cluster? as u16,
        })
    }

    pub fn capability(&self, algo: &Algo, capability: Capability) -> Result<u32, LtError> {
        let mut word = [0];
        self.read_capability(algo, capability, &mut word)?;
        Ok(word[0])
    }

    pub fn capability_list(
        &self,
        algo: &Algo,
        capability: Capability,
    ) -> Result<Vec<u32>, LtError> {
        let mut words = vec![0; self.read_capability(algo, capability, &mut [])? / 4];
        self.read_capability(algo, capability, &mut words)?;
        Ok(words)
    }

    /// Returns the bytes written, or those needed if there is no room at all.
    fn read_capability(
        &self,
        algo: &Algo,
        capability: Capability,
        words: &mut [u32],
    ) -> Result<usize, LtError> {
        let (bytes, mut written) = (size_of_val(words), 0);
        let buffer = if bytes == 0 { ptr::null_mut() } else { words.as_mut_ptr().cast() };
        // SAFETY: the library writes no more than the size it is given.
        let status =
            unsafe { (self.algo_capability)(algo, capability as i32, buffer, bytes, &mut written) };
        self.check("cublasLtMatmulAlgoCapGetAttribute", status).map(|()| written)
    }
}
