//! Says of a replay's wrong words whose buffer they are in, and shows them in their likeliest type.

use serde::{Deserialize, Serialize};

use super::{Capture, RegionPlace};
use crate::case::short_name;

const SHOWN: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WrongBuffer {
    /// Such as "the buffer of parameter 2".
    pub name: String,
    /// A guess, such as `bf16`.
    pub dtype: String,
    /// Each has its offset in the buffer in bytes, what was expected, and what it holds.
    pub values: Vec<(u64, String, String)>,
}

/// One that was sampled.
#[derive(Clone, Copy)]
pub struct WrongWord {
    pub region: u32,
    pub word: u32,
    pub expected: u32,
    pub got: u32,
}

impl WrongBuffer {
    /// That of the first of these words, which are in order.
    pub fn of(capture: &Capture, words: &[WrongWord]) -> Option<WrongBuffer> {
        let owner = |word: &WrongWord| owner_of(capture, word);
        let (name, start) = owner(words.first()?)?;
        let is_in_it =
            |word: &&WrongWord| owner(word).is_some_and(|it| it == (name.clone(), start));
        let words = Vec::from_iter(words.iter().filter(is_in_it));
        let dtype = likeliest_type(&Vec::from_iter(words.iter().map(|word| word.expected)));
        let values = words.iter().flat_map(|word| {
            let offsets = (4 * u64::from(word.word) - start..).step_by(2);
            let pairs = values_of(word.expected, dtype).into_iter().zip(values_of(word.got, dtype));
            offsets.zip(pairs).map(|(offset, (expected, got))| (offset, expected, got))
        });
        let values = values.filter(|(_, expected, got)| expected != got).take(SHOWN).collect();
        Some(WrongBuffer { name, dtype: dtype.into(), values })
    }
}

/// With the offset in the region at which it starts. Allocators put many buffers into one region, so
/// it is the one whose pointer comes last before the word.
fn owner_of(capture: &Capture, word: &WrongWord) -> Option<(String, u64)> {
    let start = match &capture.regions.get(word.region as usize)?.place {
        RegionPlace::Address(start) => *start,
        RegionPlace::Variable(name) | RegionPlace::Constant(name) => {
            return Some((format!("the variable {}", short_name(name)), 0));
        }
    };
    let mut owner = (format!("an allocation at {start:#x}, which no parameter points into"), 0);
    for launch in &capture.launches {
        let of_kernel = match capture.launches.len() {
            1 => String::new(),
            _ => format!(" of {}", short_name(&launch.kernel)),
        };
        for (index, parameter) in launch.parameters.iter().enumerate() {
            for (place, address) in (0..).step_by(8).zip(parameter.words()) {
                if (start + owner.1..start + 4 * u64::from(word.word) + 1).contains(&address) {
                    let field = match parameter.0.len() {
                        8 => String::new(),
                        _ => format!("the pointer at byte {place} of "),
                    };
                    let name = format!("the buffer of {field}parameter {index}{of_kernel}");
                    owner = (name, address - start);
                }
            }
        }
    }
    Some(owner)
}

/// Neighbours in a tensor are of like size, so two halves with like exponents are two numbers.
fn likeliest_type(words: &[u32]) -> &'static str {
    let most = |holds: &dyn Fn(u32) -> bool| {
        let nonzero = || words.iter().filter(|&&word| word != 0);
        4 * nonzero().filter(|&&word| holds(word)).count() >= 3 * nonzero().count()
    };
    let [low, high] = [8, 24].map(|first| move |word: u32| word >> first & 0x7f);
    if most(&|word| word.cast_signed().unsigned_abs() < 1 << 23) {
        "i32"
    } else if !most(&|word| low(word).abs_diff(high(word)) <= 16) {
        "f32"
    } else if most(&|word| {
        (0x3b..=0x42).contains(&high(word)) && low(word).abs_diff(high(word)) <= 3
    }) {
        "bf16"
    } else {
        "f16"
    }
}

fn values_of(word: u32, dtype: &str) -> Vec<String> {
    let halves = [word as u16, (word >> 16) as u16];
    let texts = |values: [f32; 2]| values.map(|value| format!("{value:?}")).into();
    match dtype {
        "i32" => vec![word.cast_signed().to_string()],
        "bf16" => texts(halves.map(|bits| half::bf16::from_bits(bits).into())),
        "f16" => texts(halves.map(|bits| half::f16::from_bits(bits).into())),
        _ => vec![format!("{:?}", f32::from_bits(word))],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALUES: [f32; 8] = [0.37, -1.21, 2.53, 0.081, -0.66, 1.93, -0.142, 0.9];

    fn pairs(bits: impl Fn(f32) -> u16) -> Vec<u32> {
        VALUES.chunks(2).map(|it| u32::from(bits(it[0])) | u32::from(bits(it[1])) << 16).collect()
    }

    #[test]
    fn the_type_of_ordinary_numbers_is_guessed() {
        assert_eq!(likeliest_type(&VALUES.map(f32::to_bits)), "f32");
        assert_eq!(likeliest_type(&[102_000.0, 96.0, 7.0].map(f32::to_bits)), "f32");
        assert_eq!(likeliest_type(&[3, 0, 70_000, -2_i32 as u32]), "i32");
        assert_eq!(likeliest_type(&pairs(|it| half::bf16::from_f32(it).to_bits())), "bf16");
        assert_eq!(likeliest_type(&pairs(|it| half::f16::from_f32(it).to_bits())), "f16");
    }

    #[test]
    fn a_wrong_word_belongs_to_the_last_pointer_before_it() {
        let [expected, got] = [7.0, f32::NAN].map(f32::to_bits);
        let of = |word| {
            let words = [WrongWord { region: 0, word, expected, got }];
            WrongBuffer::of(&Capture::example("k", [1, 2], 3), &words).unwrap()
        };
        assert_eq!(of(16_383).name, "the buffer of parameter 0");
        assert_eq!(of(16_384).name, "the buffer of parameter 2");
        assert_eq!(of(16_386).values, [(8, "7.0".into(), "NaN".into())]);
    }
}
