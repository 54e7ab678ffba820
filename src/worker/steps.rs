//! Turns a recipe's steps into launches and library calls, with their arguments worked out ahead.

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::areas::{Buffers, control_of};
use super::cublaslt::{Library, LtError, Prepared};
use super::driver::{DriverKernel, Stream, argument};
use super::entry_points as cu;
use crate::protocol::Refusal;
use crate::recipe::{Arg, Buffer, Launch, TensorMap};

/// What a library call can take as arrays of addresses, in the order in which those lie.
const ARRAYS: [Buffer; 4] = [Buffer::A, Buffer::B, Buffer::C, Buffer::D];

/// A step with its code loaded.
pub enum Ready<'a> {
    Kernel(DriverKernel, &'a Launch),
    Library(&'a Library, Prepared),
}

/// What one launch of the burst passes to its steps.
pub struct Bindings {
    pub launch: u32,
    tensor_maps: Vec<sys::CUtensorMap>,
}

impl Buffers<'_> {
    fn address(&self, buffer: Buffer, launch: u32) -> Option<u64> {
        Some(self.base + self.areas.first_element(&self.job.recipe, buffer, launch)?)
    }

    fn required(&self, buffer: Buffer, launch: u32) -> Result<u64> {
        self.address(buffer, launch).with_context(|| format!("the recipe has no buffer {buffer:?}"))
    }

    /// What a library call is given for `buffer`: its address, or that of its array of addresses.
    fn library_argument(&self, buffer: Buffer, launch: u32) -> Option<u64> {
        let Some(bytes) = self.job.recipe.pointer_array_bytes() else {
            return self.address(buffer, launch);
        };
        // The library tells a call that works in place by C and D being one pointer.
        let is_d = buffer == Buffer::C && self.job.recipe.matrix(buffer).is_none();
        match ARRAYS.iter().position(|it| *it == if is_d { Buffer::D } else { buffer }) {
            Some(array) => {
                let offset = bytes / ARRAYS.len() as u64 * array as u64;
                Some(self.base + self.areas.pointer_arrays_of(launch) + offset)
            }
            None => self.address(buffer, launch),
        }
    }

    /// They list the batch backwards, which a kernel that goes by strides would get wrong.
    fn pointer_arrays(&self, launch: u32) -> Result<Vec<u64>> {
        let problem = self.job.recipe.problem()?;
        let mut addresses = Vec::new();
        for buffer in ARRAYS {
            let layout = problem.matrix(buffer).unwrap_or(problem.output()).layout;
            let step = u64::from(layout.batch_stride) * u64::from(layout.dtype.bytes());
            let first = self.required(buffer, launch)?;
            addresses.extend((0..u64::from(problem.batch)).rev().map(|index| first + step * index));
        }
        Ok(addresses)
    }

    /// Those of the controls and of every launch, if the recipe has any.
    pub fn upload_pointer_arrays(&self, stream: Stream) -> Result<()> {
        let area = self.areas.pointer_arrays;
        if area.bytes() == 0 {
            return Ok(());
        }
        let mut bytes = vec![0; area.bytes() as usize];
        let controls = (0..self.areas.inputs[0].1.copies).map(control_of);
        for launch in controls.chain(0..self.job.conditions.burst) {
            let start = (self.areas.pointer_arrays_of(launch) - area.start) as usize;
            let places = bytes[start..].as_chunks_mut().0.iter_mut();
            for (place, address) in places.zip(self.pointer_arrays(launch)?) {
                *place = address.to_le_bytes();
            }
        }
        Ok(stream.upload(self.base + area.start, &bytes)?)
    }

    pub fn bind(&self, launch: u32) -> Result<Bindings> {
        let maps = self
            .job
            .recipe
            .tensor_maps
            .iter()
            .map(|map| encode(map, self.required(map.buffer, launch)?));
        Ok(Bindings { launch, tensor_maps: maps.collect::<Result<_>>()? })
    }
}

impl Ready<'_> {
    pub fn enqueue(&self, buffers: &Buffers, bindings: &Bindings, stream: Stream) -> Result<()> {
        match self {
            Ready::Kernel(kernel, launch) => {
                enqueue_kernel(*kernel, launch, buffers, bindings, stream)
            }
            Ready::Library(library, prepared) => {
                let address = |it| buffers.library_argument(it, bindings.launch).unwrap_or(0);
                // SAFETY: the buffers were laid out for the problem that the call was prepared for.
                let queued = unsafe { library.enqueue(prepared, address, stream.handle) };
                // A call that returns an error has not failed silently. If a device exception is
                // behind it, the context's own error says so afterwards.
                Ok(queued.map_err(|error| match error {
                    LtError::Refused(status) => Refusal::Unsupported(status),
                    LtError::Failed(status) => Refusal::LibraryError(status),
                })?)
            }
        }
    }
}

fn enqueue_kernel(
    kernel: DriverKernel,
    launch: &Launch,
    buffers: &Buffers,
    bindings: &Bindings,
    stream: Stream,
) -> Result<()> {
    let address = |arg: &Arg| match arg {
        Arg::Pointer(buffer) => buffers.required(*buffer, bindings.launch),
        _ => Ok(0),
    };
    let addresses = launch.args.iter().map(address).collect::<Result<Vec<u64>>>()?;
    let mut arguments = Vec::with_capacity(launch.args.len());
    for (arg, address) in launch.args.iter().zip(&addresses) {
        arguments.push(match arg {
            Arg::Int(value) => argument(value),
            Arg::Bytes(bytes) => bytes.as_ptr().cast_mut().cast(),
            Arg::Pointer(_) => argument(address),
            Arg::TensorMap(index) => {
                argument(bindings.tensor_maps.get(*index).context("no such tensor map")?)
            }
        });
    }
    // SAFETY: a recipe lists the parameters of its own kernel.
    Ok(unsafe { stream.launch(kernel, launch, &mut arguments) }?)
}

fn encode(map: &TensorMap, address: u64) -> Result<sys::CUtensorMap> {
    use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
    let rank = map.dims.len();
    anyhow::ensure!(
        map.box_dims.len() == rank && map.strides.len() + 1 == rank,
        "a tensor map's ranks differ"
    );
    // Nothing is converted or reduced, so only the size of an element matters.
    let dtype = match map.dtype.bytes() {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    let swizzle = match map.swizzle_bytes {
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        128 => CU_TENSOR_MAP_SWIZZLE_128B,
        _ => CU_TENSOR_MAP_SWIZZLE_NONE,
    };
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: every array has the length that `rank` promises, and `encoded` has the driver's alignment.
    let status = unsafe {
        cu::cuTensorMapEncodeTiled(
            &mut encoded,
            dtype,
            rank as u32,
            address as *mut _,
            map.dims.as_ptr(),
            map.strides.as_ptr(),
            map.box_dims.as_ptr(),
            vec![1; rank].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    status.with_context(|| format!("the driver refuses {map:?}"))?;
    Ok(encoded)
}
