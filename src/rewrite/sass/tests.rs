//! What needs a changed cubin. `tests/machine_code.rs` has nvdisasm check the patch of sound ones.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::abi::table::LeftAlone;
use crate::properties::for_all;

/// `mirror.cu` beside them says how they were made.
const CUBIN: &[u8] = include_bytes!("../../../tests/fixtures/machine_code/mirror.cubin");
const FATBINS: [&[u8]; 2] = [
    include_bytes!("../../../tests/fixtures/machine_code/lz4.fatbin"),
    include_bytes!("../../../tests/fixtures/machine_code/zstd.fatbin"),
];

fn survey(cubin: &[u8]) -> Result<Survey<'_>, SassError> {
    let source = |path: &str| SourceFile { name: path.into(), text: None, library: false };
    Survey::of(
        cubin,
        &SassOptions { density: Density::Full, is_wanted: &|_| true, source: &source },
    )
}

fn patched(cubin: &[u8]) -> Result<Vec<u8>, SassError> {
    static PROLOGUE: LazyLock<Prologue> = LazyLock::new(Prologue::example);
    survey(cubin)?.patch(&PROLOGUE)
}

fn code_of(cubin: &[u8]) -> Vec<u8> {
    let cubin = cubin::Cubin::read(cubin).unwrap();
    cubin.sections[cubin.section_named(".text.mirror").unwrap()].data.to_vec()
}

#[test]
fn each_site_is_found_again_from_its_trampoline_and_nothing_is_patched_twice() {
    let table = survey(CUBIN).unwrap().functions.remove(0).table;
    let once = patched(CUBIN).unwrap();
    let found = trampolines_in(&code_of(&once)).into_iter().map(|it| Some(it.site as u32));
    assert!(table.sites.len() == 5 && found.eq(table.sites.iter().map(|it| it.site.offset)));
    assert!(trampolines_in(&code_of(CUBIN)).is_empty());
    assert_eq!(patched(&once), Err(SassError::RewrittenAlready));
}

#[test]
fn a_kernel_that_writes_a_scratch_register_or_starts_oddly_keeps_its_code() {
    let code = code_of(CUBIN);
    let start = CUBIN.windows(code.len()).position(|it| it == code).unwrap();
    for (index, expected) in [(3, LeftAlone::UsesScratchRegisters), (0, LeftAlone::Unusual)] {
        let mut out = Assembler { capability: 90, code: Vec::new() };
        out.set(if index == 0 { 9 } else { 2 }, 0, 1);
        let mut cubin = CUBIN.to_vec();
        cubin[start + 16 * index..][..16].copy_from_slice(cast_slice(&out.code));
        assert_eq!(survey(&cubin).unwrap().functions[0].table.left_alone, Some(expected));
        assert_eq!(code_of(&patched(&cubin).unwrap()), code_of(&cubin));
    }
}

#[test]
fn both_kinds_of_compression_give_the_cubin() {
    for bytes in FATBINS {
        let packed = fatbin::choose(&fatbin::fatbins(bytes).unwrap()[0], 90).unwrap();
        assert_eq!(code_of(&packed.unpack().unwrap()), code_of(CUBIN));
        assert!(bytes.len() < CUBIN.len());
    }
}

fn damaged(whole: &'static [u8]) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![Just(0), Just(0xff), 0..24_u8, any::<u8>()];
    // Most of what a parser trusts lies in the heads, at the two ends.
    (vec((any::<Index>(), 0..3, byte), 1..6), any::<Index>(), 0..8).prop_map(
        |(changes, end, cuts)| {
            let mut bytes = whole.to_vec();
            for (at, region, byte) in changes {
                let regions = [
                    at.index(128),
                    at.index(whole.len()),
                    whole.len() - 1 - at.index(whole.len() / 4),
                ];
                bytes[regions[region as usize]] = byte;
            }
            bytes.truncate(if cuts == 0 { end.index(whole.len()) } else { whole.len() });
            bytes
        },
    )
}

#[test]
fn a_damaged_cubin_is_refused_or_patched() {
    let mut refused = 0;
    for_all(4000, damaged(CUBIN), |cubin| match patched(&cubin) {
        Ok(patched) => assert!(is_cubin(&patched)),
        Err(_) => refused += 1,
    });
    assert!((400..3600).contains(&refused), "{refused}");
}

#[test]
fn a_damaged_fat_binary_is_refused_or_unpacked() {
    let mut unpacked = 0;
    for_all(4000, prop_oneof![damaged(FATBINS[0]), damaged(FATBINS[1])], |bytes| {
        let images = fatbin::fatbins(&bytes).unwrap_or_default().concat();
        for cubin in images.iter().filter_map(|packed| packed.unpack().ok()) {
            unpacked += 1;
            assert!(patched(&cubin).iter().all(|patched| is_cubin(patched)));
        }
    });
    assert!((400..3600).contains(&unpacked), "{unpacked}");
}
