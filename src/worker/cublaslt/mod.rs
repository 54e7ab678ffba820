//! Calls of cuBLASLt: the library that the user's program loads, or the toolkit's.

mod algorithms;
mod api;

use std::path::Path;
use std::ptr;
use std::rc::Rc;

use cudarc::driver::sys::CUstream;

pub use api::LtError;

use crate::case::Invalid;
use crate::error::CannotRun;
use crate::recipe::{Addend, AlgoConfig, Buffer, Dtype, LtMatmul, Problem};
use algorithms::{Choice, Described};
use api::{Api, Handle};

/// It lives as long as the worker, so its handle is never destroyed: that would wait for the GPU.
pub struct Library {
    api: &'static Api,
    handle: Handle,
    /// The last call's descriptors and heuristics, which its other algorithms share.
    last: Option<Rc<Described>>,
}

/// A call with its algorithm chosen.
pub struct Prepared {
    described: Rc<Described>,
    choice: Choice,
}

impl Prepared {
    pub fn algorithm(&self) -> AlgoConfig {
        self.choice.config
    }
}

impl Library {
    /// A context must be current.
    pub fn load(path: &Path) -> anyhow::Result<Library> {
        let api = Api::load(path)?;
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one pointer.
        let status = unsafe { (api.create)(&mut handle) };
        api.check("cublasLtCreate", status).map_err(|error| {
            CannotRun(format!(
                "{} does not start ({error}); cuBLASLt 13 needs driver 580 or newer",
                path.display()
            ))
        })?;
        Ok(Library { api, handle, last: None })
    }

    /// `Invalid` if the library refuses the call or has no such algorithm for it.
    pub fn prepare(
        &mut self,
        problem: &Problem,
        call: &LtMatmul,
        workspace_bytes: u64,
    ) -> anyhow::Result<Result<Prepared, Invalid>> {
        let mut prepare = || {
            let described = match &self.last {
                Some(last) if last.describes(problem, call, workspace_bytes) => last.clone(),
                _ => {
                    Rc::new(Described::new(self.api, self.handle, problem, call, workspace_bytes)?)
                }
            };
            self.last = Some(described.clone());
            Ok(Prepared { choice: described.choose(call.algorithm)?, described })
        };
        match prepare() {
            Ok(prepared) => Ok(Ok(prepared)),
            Err(LtError::Refused(reason)) => Ok(Err(Invalid(reason))),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Queues the call and waits for nothing, so it works under stream capture. Any error may also
    /// stem from a fault of an earlier call: look at the stream before believing it.
    ///
    /// # Safety
    /// `address` gives each buffer's first element, or its array of those if the call takes arrays.
    /// The buffers are as large as the problem and the workspace say, lie `Layout::offset` past a
    /// 256-byte boundary, and stay allocated until the call has run. `stream` is live.
    pub unsafe fn enqueue(
        &self,
        prepared: &Prepared,
        address: impl Fn(Buffer) -> u64,
        stream: CUstream,
    ) -> Result<(), LtError> {
        let Described { problem, call, workspace_bytes, operation, layouts, .. } =
            &*prepared.described;
        prepared.described.point_at(&address)?;
        let [alpha, beta] =
            [problem.alpha, problem.beta].map(|it| scalar(it, call.scale_type(problem)));
        let [a_layout, b_layout, c_layout, d_layout] = layouts.each_ref().map(|layout| layout.raw);
        let c = if matches!(problem.c, Addend::Separate(_)) { Buffer::C } else { Buffer::D };
        let [a, b, c, d] = [Buffer::A, Buffer::B, c, Buffer::D].map(&address);
        let workspace = if *workspace_bytes == 0 { 0 } else { address(Buffer::Scratch(0)) };
        // SAFETY: the descriptors are live, the scalars are read before it returns, and the caller
        // answers for the device memory and the stream.
        let status = unsafe {
            (self.api.matmul)(
                self.handle,
                operation.raw,
                (&raw const alpha).cast(),
                a,
                a_layout,
                b,
                b_layout,
                (&raw const beta).cast(),
                c,
                c_layout,
                d,
                d_layout,
                &prepared.choice.algo,
                workspace,
                *workspace_bytes as usize,
                stream,
            )
        };
        match self.api.check("cublasLtMatmul", status) {
            // The library promises to run what it offers, but not all that passes its check.
            Err(LtError::Failed(reason)) if !prepared.choice.offered => {
                Err(LtError::Refused(reason))
            }
            result => result,
        }
    }
}

/// A small whole number in the scale type, in the low bytes. An imaginary part is 0.
fn scalar(value: i32, dtype: Dtype) -> u128 {
    let single = (value as f32).to_bits();
    u128::from(match dtype {
        Dtype::F64 | Dtype::C64 => return f64::from(value).to_bits().into(),
        Dtype::I32 => value as u32,
        // The sign stays, the exponent's bias goes from 127 to 15, and 13 zero bits drop.
        Dtype::F16 if value != 0 => single >> 31 << 15 | (((single << 1) >> 14) - (112 << 10)),
        _ => single,
    })
}

#[cfg(test)]
mod tests;
