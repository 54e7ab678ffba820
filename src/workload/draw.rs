//! Ways to draw parameters that lean to the edges where pipelines break.

use arbitrary::{Result, Unstructured};
use fastrand::Rng;

use super::Knob;
use crate::case::{Invalid, Params};
use crate::device::Device;

pub const M: Knob = Knob::size("m", 1, 1 << 19);
pub const N: Knob = Knob::size("n", 1, 1 << 19);
pub const K: Knob = Knob::size("k", 0, MAX_K as i64);
/// Units of 16 bytes after each row, beyond those that align it.
pub const PAD: Knob = Knob::size("pad", 0, 8);

const MAX_K: u32 = 1 << 18;
const MAX_CTAS: u32 = 2048;

// These count elements. They keep a launch, and the filling and checking around it, short.
const USUAL_OUTPUTS: u32 = 1 << 20;
const MAX_OUTPUTS: u32 = 6 << 20;
const MAX_INPUTS: u32 = 8 << 20;

pub fn log_uniform(rng: &mut Rng, min: u32, max: u32) -> u32 {
    on_log_scale(rng.f64(), min, max)
}

/// `share` goes from 0 to 1.
pub fn on_log_scale(share: f64, min: u32, max: u32) -> u32 {
    let ratio = (f64::from(max) + 1.0) / f64::from(min);
    ((f64::from(min) * ratio.powf(share)) as u32).clamp(min, max)
}

/// Draws the knobs that have a list of values, in order, each among the values that `check` takes
/// with those drawn so far and the simplest of the rest. So a knob goes after those that it needs.
pub fn variant<V>(
    bytes: &mut Unstructured,
    knobs: &[Knob],
    check: impl Fn(&Params) -> std::result::Result<V, Invalid>,
) -> Result<(Params, V)> {
    let listed = || knobs.iter().filter(|knob| !knob.choices().is_empty());
    let simplest = |params: Params, knob: &Knob| params.with(knob.name, knob.choices().remove(0));
    let mut params = listed().fold(Params::default(), simplest);
    for knob in listed() {
        let mixes = knob.choices().into_iter().map(|value| params.clone().with(knob.name, value));
        let mixes: Vec<Params> = mixes.filter(|mix| check(mix).is_ok()).collect();
        params = bytes.choose(&mixes)?.clone();
    }
    let variant = check(&params).map_err(|_| arbitrary::Error::EmptyChoose)?;
    Ok((params, variant))
}

/// How many CTAs run at once, if registers are no limit.
pub fn wave(device: &Device, threads: u32, shared_bytes: u32) -> u32 {
    let reserved = device.shared_per_sm - device.shared_per_cta;
    let by_memory = device.shared_per_sm / (shared_bytes + reserved);
    device.sms * by_memory.min(device.threads_per_sm / threads).max(1)
}

/// How a kernel cuts up a problem.
pub struct Tiling {
    /// The rows and columns of a tile of D, and how much of K one trip of all its CTAs covers.
    pub tile: [u32; 3],
    pub stages: u32,
    pub ctas_per_tile: u32,
    /// Grid sizes at which the GPU is just full.
    pub waves: [u32; 2],
}

impl Tiling {
    /// Adds `m`, `n`, `k` and `pad`.
    pub fn draw(&self, bytes: &mut Unstructured, params: Params) -> Result<Params> {
        let (tile_k, stages) = (self.tile[2], self.stages);
        let any = bytes.int_in_range(1..=40)?;
        let edge = *bytes.choose(&[1, 0, 2, stages - 1, stages, stages + 1, 2 * stages + 1])?;
        let ([m, n], trips) = match bytes.int_in_range(0..=9)? {
            0..=3 => (self.few_tiles(bytes, 5)?, edge),
            4..=6 => (self.few_tiles(bytes, 5)?, any),
            7 | 8 => (self.near_a_wave(bytes)?, edge),
            _ => (self.few_tiles(bytes, 2)?, bytes.int_in_range(40..=300)?),
        };
        let deepest = MAX_K.min(MAX_INPUTS / m.max(n));
        let k = ragged(bytes, trips.min((deepest / tile_k).max(1)), tile_k)?;
        let pad = *bytes.choose(&[0_u32, 0, 1, 3])?;
        Ok(params.with("m", m).with("n", n).with("k", k).with("pad", pad))
    }

    fn few_tiles(&self, bytes: &mut Unstructured, most: u32) -> Result<[u32; 2]> {
        let mut side = |tile: u32| {
            let tiles = bytes.int_in_range(1..=most.min(USUAL_OUTPUTS.isqrt() / tile))?;
            ragged(bytes, tiles, tile)
        };
        Ok([side(self.tile[0])?, side(self.tile[1])?])
    }

    fn near_a_wave(&self, bytes: &mut Unstructured) -> Result<[u32; 2]> {
        let [tile_m, tile_n, _] = self.tile;
        let wave = bytes.choose(&self.waves)?.min(&MAX_CTAS) / self.ctas_per_tile;
        let tiles = (wave + bytes.int_in_range(0..=2)?).saturating_sub(1).max(1);
        let outputs = if bytes.ratio(3, 4)? { USUAL_OUTPUTS } else { MAX_OUTPUTS };
        let outputs = outputs / self.ctas_per_tile;
        if tiles * tile_m * tile_n > outputs {
            // One thin column of tiles makes the same grid with a small D.
            let widest = (outputs / (tiles * tile_m)).max(1);
            return Ok([ragged(bytes, tiles, tile_m)?, bytes.int_in_range(1..=widest)?]);
        }
        let divisors: Vec<u32> = (1..=tiles).filter(|&side| tiles.is_multiple_of(side)).collect();
        let tiles_n = *bytes.choose(&divisors)?;
        Ok([ragged(bytes, tiles / tiles_n, tile_m)?, ragged(bytes, tiles_n, tile_n)?])
    }
}

/// Adds `batch`: often 1, and never so many that the launch gets large.
pub fn batch(bytes: &mut Unstructured, params: Params, tile: [u32; 2]) -> Result<Params> {
    let [m, n, k] = ["m", "n", "k"].map(|side| params.int(side).unwrap_or(1_u32).max(1));
    let ctas = m.div_ceil(tile[0]) * n.div_ceil(tile[1]);
    let most = (MAX_CTAS / ctas).min(USUAL_OUTPUTS / (m * n)).min(MAX_INPUTS / (m.max(n) * k));
    let batch = *bytes.choose(&[1, 1, 1, 2, 3, 7])?;
    Ok(params.with("batch", batch.min(most).max(1)))
}

/// A length of `tiles` tiles, of which the last is often full, all but full or all but empty.
fn ragged(bytes: &mut Unstructured, tiles: u32, tile: u32) -> Result<u32> {
    let any = bytes.int_in_range(0..=tile - 1)?;
    let missing = *bytes.choose(&[0, 1, tile - 1, any, any, any])?;
    Ok((tiles * tile).saturating_sub(missing))
}
