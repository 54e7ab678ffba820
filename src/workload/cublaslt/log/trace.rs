//! One `Trace` line of a matmul, and the case that replays it. The library leaves out whatever is
//! at its default.

use std::str::FromStr;

use super::enumerations::{CLUSTERS, Enumeration, INNER_SHAPES, REDUCTIONS, STAGES, TILES};
use crate::case::{Invalid, Params};
use crate::recipe::{AlgoConfig, Dtype};
use crate::workload::cublaslt::extras::{AMAXES, EPILOGUES, SCALES, aux_granule};
use crate::workload::cublaslt::types::{COMPUTES, FP8_ADDENDS, INPUTS, OUTPUTS, Types};
use crate::workload::cublaslt::{CONJUGATES, MAX_WORKSPACE, checked, choice};

/// The parts of a line that bear on its case, so that equal traces are repeats of one call.
#[derive(Hash)]
pub struct TraceLine<'a> {
    /// A, B, C and D.
    matrices: [Matrix<'a>; 4],
    operation: Fields<'a>,
    algorithm: Fields<'a>,
    workspace: u64,
    adds_c: bool,
    out_of_place: bool,
}

#[derive(Clone, Copy, Hash)]
struct Matrix<'a> {
    /// Of its address, in bytes.
    alignment: u32,
    layout: Fields<'a>,
}

/// `key=value` pairs with spaces between.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a str);

/// Addresses differ between repeats, and none bears on the case.
impl std::hash::Hash for Fields<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let mut parts = self.0.split("=0x");
        parts.next().hash(state);
        parts.for_each(|part| part.split_once(' ').map(|(_address, rest)| rest).hash(state));
    }
}

fn damaged() -> Invalid {
    Invalid("the line is cut short or damaged".into())
}

fn unchecked(key: &str, value: &str) -> Invalid {
    Invalid(format!("{key}={value} cannot be checked"))
}

impl<'a> Fields<'a> {
    fn iter(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.split_ascii_whitespace().map(|field| field.split_once('=').unwrap_or((field, "")))
    }

    fn get(self, key: &str) -> Option<&'a str> {
        self.iter().find(|field| field.0 == key).map(|field| field.1)
    }

    fn text(self, key: &str) -> Result<&'a str, Invalid> {
        self.get(key).ok_or_else(damaged)
    }

    fn number<T: FromStr>(self, key: &str, default: Option<T>) -> Result<T, Invalid> {
        self.get(key).map_or(default, |text| text.parse().ok()).ok_or_else(damaged)
    }

    /// `None` for a name that is newer than this build.
    fn enumerator(self, key: &str, enumeration: &Enumeration) -> Option<u16> {
        self.get(key).map_or(Some(0), |name| enumeration.number(name))
    }
}

/// Takes the text from `open` to `close` off the front of `rest`.
fn take<'a>(rest: &mut &'a str, open: &str, close: char) -> Result<&'a str, Invalid> {
    let opened = rest.trim_ascii_start().strip_prefix(open);
    let (inside, after) = opened.and_then(|text| text.split_once(close)).ok_or_else(damaged)?;
    *rest = after;
    Ok(inside)
}

/// The name of a knob's value, by the name that CUDA gives the value.
fn knob_value<T: Copy>(
    table: &[(&'static str, T)],
    logged: impl Fn(T) -> bool,
) -> Option<&'static str> {
    table.iter().find(|entry| logged(entry.1)).map(|entry| entry.0)
}

fn is(dtype: Dtype, logged: &str) -> bool {
    dtype.cuda().name.strip_prefix("CUDA_") == Some(logged)
}

/// Some versions log the type of a bias or an auxiliary matrix by its number.
fn is_by_name_or_number(dtype: Dtype, logged: &str) -> bool {
    is(dtype, logged) || logged.parse() == Ok(dtype.cuda().value)
}

impl<'a> TraceLine<'a> {
    /// `line` is what follows the function's name.
    pub fn parse(mut line: &'a str) -> Result<TraceLine<'a>, Invalid> {
        let rest = &mut line;
        let mut matrix = |pointer, descriptor| {
            let address = take(rest, pointer, ' ')?.get(2..).ok_or_else(damaged)?;
            let address = u64::from_str_radix(address, 16).map_err(|_| damaged())?;
            let layout = Fields(take(rest, descriptor, ']')?);
            Ok::<_, Invalid>(Matrix { alignment: 1 << address.trailing_zeros().min(8), layout })
        };
        let (a, b) = (matrix("A=", "Adesc=[")?, matrix("B=", "Bdesc=[")?);
        let (c, d) = (matrix("C=", "Cdesc=[")?, matrix("D=", "Ddesc=[")?);
        let operation = Fields(take(rest, "computeDesc=[", ']')?);
        let algorithm = Fields(take(rest, "algo=[", ']')?);
        take(rest, "workSpace=", ' ')?;
        let workspace = take(rest, "workSpaceSizeInBytes=", ' ')?.parse().map_err(|_| damaged())?;
        // A beta in device memory is logged as `?`.
        let adds_c = take(rest, "beta=", ' ')?.parse() != Ok(0.0);
        let out_of_place = take(rest, "outOfPlace=", ' ')? != "0";
        let c = if c.layout.0.is_empty() { d } else { c };
        Ok(TraceLine {
            matrices: [a, b, c, d],
            operation,
            algorithm,
            workspace,
            adds_c,
            out_of_place,
        })
    }

    pub fn params(&self) -> Result<Params, Invalid> {
        let params = self.types()?;
        let types = Types::of(&params)?;
        let mut params = self.shape(self.operation(params, &types)?)?;
        params = self.batch_mode(self.extras(params, &types)?)?;
        let separate = self.out_of_place || types.c != types.d;
        let [a, b, c, d] = self.matrices;
        params =
            d.layout(b.layout(a.layout(params, "a", types.a)?, "b", types.b)?, "d", types.d)?;
        if separate {
            params = c.layout(params, "c", types.c)?.with("c", "separate");
        } else if self.adds_c {
            params = params.with("c", "in-place");
        }
        params = params.with("beta", u32::from(self.adds_c));
        params = params.with("workspace", self.workspace.min(MAX_WORKSPACE as u64) as i64);
        if self.algorithm.get("algoId").is_some()
            && let Some(config) = self.config()?
        {
            params = choice::pin(&params, &config);
        }
        checked(&params)
    }

    pub fn has_unknown_algorithm(&self) -> bool {
        self.config() == Ok(None)
    }

    fn types(&self) -> Result<Params, Invalid> {
        let [a, b, c, d] = self.matrices.map(|matrix| matrix.layout.text("type"));
        let (a, b, c, d, compute) = (a?, b?, c?, d?, self.operation.text("computeType")?);
        let refuse = || unchecked("types", &format!("{a} x {b} + {c} -> {d} with {compute}"));
        let input = knob_value(&INPUTS, |[left, right]| is(left, a) && is(right, b));
        let output = knob_value(&OUTPUTS, |dtype| is(dtype, d));
        let compute =
            knob_value(&COMPUTES, |it| it.cuda().name.strip_prefix("CUBLAS_") == Some(compute));
        let mut params = Params::default()
            .with("input", input.ok_or_else(refuse)?)
            .with("output", output.ok_or_else(refuse)?)
            .with("compute", compute.ok_or_else(refuse)?);
        if c != d {
            let addend = knob_value(&FP8_ADDENDS, |dtype| is(dtype, c));
            params = params.with("c_for_fp8", addend.ok_or_else(refuse)?);
        }
        if Types::of(&params).is_ok_and(|types| is(types.c, c)) {
            Ok(params)
        } else {
            Err(refuse())
        }
    }

    fn operation(&self, mut params: Params, types: &Types) -> Result<Params, Invalid> {
        let epilogue = self.epilogue()?;
        let has_bias = epilogue.contains("bias") || epilogue.contains("bgrad");
        params = params.with("epilogue", epilogue);
        for (key, value) in self.operation.iter() {
            params = match (key, value) {
                ("transa", "OP_T" | "OP_C") => params.with("a_transposed", 1_u32),
                ("transb", "OP_T" | "OP_C") => params.with("b_transposed", 1_u32),
                ("fastAccumulationFlag", _) => {
                    params.with("fast_accumulation", u32::from(value != "0"))
                }
                ("smCountTarget", _) => {
                    params.with("sm_count_target", self.operation.number::<u32>(key, None)?)
                }
                ("scaleType", _) if is(types.compute.scale_type(types.d), value) => params,
                ("biasDataType", _) if !has_bias || is_by_name_or_number(types.bias(), value) => {
                    params
                }
                ("epilogue" | "aScaleMode" | "bScaleMode", _) => params,
                // Scalars are replaced by 1, and what only an address switches on is left off.
                ("computeType" | "biasBatchStride", _)
                | ("pointerMode", "MODE_DEVICE")
                | (_, "SCALAR_32F" | "OP_N") => params,
                ("epilogueAuxLd" | "epilogueAuxBatchStride" | "epilogueAuxDataType", _) => params,
                _ if key.ends_with("Pointer") => params,
                _ if value.starts_with("0x") => return Err(unchecked(key, "...")),
                _ => return Err(unchecked(key, value)),
            };
        }
        Ok(params)
    }

    fn epilogue(&self) -> Result<&'static str, Invalid> {
        let logged = self.operation.get("epilogue").filter(|&name| name != "EPILOGUE_DEFAULT");
        let Some(logged) = logged else { return Ok("none") };
        let name = logged.trim_start_matches("EPILOGUE_").to_lowercase().replace('_', "-");
        EPILOGUES
            .iter()
            .copied()
            .find(|it| *it == name)
            .ok_or_else(|| unchecked("epilogue", logged))
    }

    /// `params` have the types, the shape and the epilogue.
    fn extras(&self, mut params: Params, types: &Types) -> Result<Params, Invalid> {
        let (fields, epilogue) = (self.operation, self.epilogue()?);
        let modes = ["aScaleMode", "bScaleMode"].map(|key| fields.get(key).unwrap_or("SCALAR_32F"));
        let scales = knob_value(&SCALES, |scales| {
            let prefix = "CUBLASLT_MATMUL_MATRIX_SCALE_";
            let names = scales.map(|both| both.map(|it| it.cuda().name.trim_start_matches(prefix)));
            names.unwrap_or(["SCALAR_32F"; 2]) == modes
        });
        params =
            params.with("scales", scales.ok_or_else(|| unchecked("scales", &modes.join(" x ")))?);

        let mut writes_fp8_aux = false;
        if let Some(granule) = aux_granule(epilogue) {
            let packed = params.int::<u32>("m")?.div_ceil(granule);
            let granules = fields.number::<u32>("epilogueAuxLd", None)? / granule;
            params = params.with("aux_pad", granules.saturating_sub(packed));
            match fields.get("epilogueAuxDataType").filter(|_| epilogue.contains("gelu")) {
                Some(logged) if !is_by_name_or_number(types.d, logged) => {
                    if !is_by_name_or_number(types.c, logged) {
                        return Err(unchecked("epilogueAuxDataType", logged));
                    }
                    params = params.with("aux_type", "c");
                }
                _ => writes_fp8_aux = types.d.is_fp8() && epilogue.starts_with("gelu"),
            }
        }
        let amax = [
            types.d.is_fp8() && fields.get("amaxDPointer").is_some(),
            writes_fp8_aux && fields.get("epilogueAuxAmaxPointer").is_some(),
        ];
        let conjugated =
            ["transa", "transb"].map(|key| types.is_complex() && fields.get(key) == Some("OP_C"));
        Ok(params.with("amax", knob_value(&AMAXES, |it| it == amax).ok_or_else(damaged)?).with(
            "conjugated",
            knob_value(&CONJUGATES, |it| it == conjugated).ok_or_else(damaged)?,
        ))
    }

    /// A batch of one is replayed as the matrices themselves.
    fn batch_mode(&self, params: Params) -> Result<Params, Invalid> {
        let are_arrays = self.matrices.map(|matrix| matrix.is_pointer_array());
        Invalid::unless(
            are_arrays == [are_arrays[0]; 4],
            "only some of the matrices are arrays of pointers",
        )?;
        let is_batch = params.int("batch") != Ok(1);
        Ok(params.with("pointer_arrays", u32::from(are_arrays[0] && is_batch)))
    }

    fn shape(&self, params: Params) -> Result<Params, Invalid> {
        let sides = |index: usize, transposed| {
            let layout = self.matrices[index].layout;
            let (rows, cols) = (layout.number::<i64>("rows", None)?, layout.number("cols", None)?);
            Ok::<_, Invalid>(if params.get(transposed).is_some() {
                (cols, rows)
            } else {
                (rows, cols)
            })
        };
        let ((m, k), (depth, n)) = (sides(0, "a_transposed")?, sides(1, "b_transposed")?);
        Invalid::unless(
            k == depth && sides(3, "")? == (m, n),
            "the sides of the matrices disagree",
        )?;
        Invalid::unless(m > 0 && n > 0 && k > 0, "the product is empty")?;
        let batch: u32 = self.matrices[3].layout.number("batchCount", Some(1))?;
        Ok(params.with("m", m).with("n", n).with("k", k).with("batch", batch))
    }

    /// `None` if it has a name that this build has no number for.
    fn config(&self) -> Result<Option<AlgoConfig>, Invalid> {
        let fields = self.algorithm;
        let (Some(tile), Some(stages), Some(reduction), Some(inner_shape), Some(cluster)) = (
            fields.enumerator("tile", &TILES),
            fields.enumerator("stages", &STAGES),
            fields.enumerator("reductionScheme", &REDUCTIONS),
            fields.enumerator("innerShape", &INNER_SHAPES),
            fields.enumerator("clusterShape", &CLUSTERS),
        ) else {
            return Ok(None);
        };
        Ok(Some(AlgoConfig {
            id: fields.number("algoId", None)?,
            tile: tile.into(),
            stages: stages.into(),
            splits: fields.number("numSplitsK", Some(1))?,
            reduction: reduction.into(),
            swizzle: fields.number("ctaSwizzling", Some(0))?,
            custom: fields.number("customOption", Some(0))?,
            inner_shape,
            cluster,
        }))
    }
}

impl Matrix<'_> {
    fn is_pointer_array(&self) -> bool {
        self.layout.get("batchMode") == Some("POINTER_ARRAY")
    }

    fn layout(&self, mut params: Params, name: &str, dtype: Dtype) -> Result<Params, Invalid> {
        let fields = self.layout;
        let knob = |knob: &str| format!("{name}_{knob}");
        for (key, value) in fields.iter() {
            match (key, value) {
                ("type" | "rows" | "cols" | "ld" | "batchCount" | "stridedBatchOffset", _)
                | ("batchMode", "STRIDED" | "POINTER_ARRAY")
                | ("order", "ORDER_COL" | "ORDER_ROW") => {}
                _ => return Err(Invalid(format!("a layout with {key}={value} is not supported"))),
            }
        }
        let by_rows = fields.get("order") == Some("ORDER_ROW");
        if name == "c" {
            Invalid::unless(by_rows == params.get("d_order").is_some(), "C and D differ in order")?;
        } else if by_rows {
            params = params.with(&knob("order"), "row");
        }
        let side = |key| fields.number::<i32>(key, None).map(i64::from);
        let (inner, outer) = if by_rows { ("cols", "rows") } else { ("rows", "cols") };
        let (inner, outer, ld) = (side(inner)?, side(outer)?, side("ld")?);
        Invalid::unless(ld >= inner, "a leading dimension is shorter than its row or column")?;
        params = params.with(&knob("pad"), ld - inner);
        if self.is_pointer_array() {
            // The log has the address of the array, and nothing of where the matrices lie.
            return Ok(params);
        }
        if params.int("batch") != Ok(1) {
            let stride: i64 = fields.number("stridedBatchOffset", Some(0))?;
            params = match stride.saturating_sub(ld * outer) {
                _ if stride == 0 && name != "d" => params.with(&knob("shared"), 1_u32),
                // Interleaved matrices, such as attention heads, move apart and keep their alignment.
                gap @ ..0 => params.with(&knob("gap"), gap.rem_euclid(256)),
                gap => params.with(&knob("gap"), gap),
            };
        }
        let offset = self.alignment % 256 / dtype.bytes();
        Ok(params.with(&knob("offset"), offset))
    }
}
