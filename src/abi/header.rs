//! Makes `shim/abi.h`, and the structs of `kernels/library_stalls.cu`. Both are kept in the repository, so
//! that they can be read and linted as they are, and the tests here renew them.

use std::fs;

use super::{capturing, closed, machine_code, mailbox, sanitizer, slot, table, wire};

pub trait InC {
    fn declare(variable: &str) -> String;

    /// Empty for a type that C has.
    fn define() -> String {
        String::new()
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl InC for $type {
            fn declare(variable: &str) -> String {
                format!("uint{}_t {variable}", <$type>::BITS)
            }
        }
    )*};
}
integers!(u8, u16, u32, u64);

impl<T: InC, const N: usize> InC for [T; N] {
    fn declare(variable: &str) -> String {
        T::declare(&format!("{variable}[{N}]"))
    }
}

pub fn snake_case(name: &str) -> String {
    let words = regex::Regex::new("(.)([A-Z])").unwrap();
    words.replace_all(name, "${1}_$2").to_lowercase()
}

/// Each field has its name, its declaration and its offset.
pub fn c_struct(name: &str, size: usize, fields: &[(&str, String, usize)]) -> String {
    let name = format!("struct {}", snake_case(name));
    let mut text = format!("{name} {{\n");
    text.extend(fields.iter().map(|(_, declaration, _)| format!("  {declaration};\n")));
    text += &format!("}};\nHAS_SIZE({name}, {size});\n");
    text.extend(fields.iter().map(|(field, _, at)| format!("LIES_AT({name}, {field}, {at});\n")));
    text
}

pub fn c_enum(name: &str, values: &[(&str, u32)]) -> String {
    let value =
        |(name, value): &(&str, u32)| format!("{} = {value}", snake_case(name).to_uppercase());
    format!(
        "enum {} {{ {} }};\n",
        snake_case(name),
        Vec::from_iter(values.iter().map(value)).join(", ")
    )
}

const START: &str = r#"// Made from src/abi, which explains it, by `cargo test abi::header`. Do not edit.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define HAS_SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), "see src/abi")
#define LIES_AT(type, field, offset) _Static_assert(offsetof(type, field) == (offset), "see src/abi")
"#;

fn header() -> String {
    let tables = [
        ("TableVersion", table::VERSION),
        ("FirstFuncBase", table::FIRST_FUNC_BASE),
        ("Unnumbered", table::UNNUMBERED),
    ];
    let memory = [
        ("Plans", slot::PLANS as u32),
        ("Bank", wire::BANK),
        ("StateBytes", mailbox::STATE_BYTES as u32),
        ("ClosedStateBytes", sanitizer::CLOSED_STATE_BYTES as u32),
        ("MailboxBytes", mailbox::MAILBOX_BYTES as u32),
        ("MailboxStride", machine_code::MAILBOX_STRIDE as u32),
        ("MaxReadBytes", capturing::MAX_READ_BYTES),
        ("MailPieceBytes", wire::MAIL_PIECE_BYTES as u32),
        ("HeartbeatUs", wire::HEARTBEAT.as_micros() as u32),
    ];
    let faults = Vec::from_iter(super::fault::ERRORS.map(|(code, ..)| code.to_string())).join(", ");
    let parts = [
        START.into(),
        format!("#define TABLE_PREFIX \"{}\"\n#define FAULT_CODES {faults}\n", table::PREFIX),
        format!("#define CLOSED_LIBRARIES \"{}\"\n", closed::LIBRARIES.join("\", \"")),
        format!("#define CLOSED_KERNEL_MARKS \"{}\"\n", closed::KERNEL_MARKS.join("\", \"")),
        format!("#define MAILBOXES_AT {:#x}\n", machine_code::MAILBOXES_AT),
        format!("#define CAPTURE_VARIABLE \"{}\"\n", capturing::VARIABLE),
        format!("#define SANITIZER_LIBRARY_VARIABLE \"{}\"\n", sanitizer::LIBRARY_VARIABLE),
        format!("#define SANITIZER_CALLS_VARIABLE \"{}\"\n", sanitizer::CALLS_VARIABLE),
        c_enum("TableNumber", &tables),
        c_enum("Size", &memory),
        wire::MessageKind::define(),
        wire::LaunchTiming::define(),
        wire::CoRunnerKind::define(),
        table::TableHead::define(),
        table::TableRest::define(),
        slot::SlotAddresses::define(),
        mailbox::MailboxHead::define(),
        wire::MessageHead::define(),
        wire::Settings::define(),
        wire::Shape::define(),
        wire::IntroductionHead::define(),
        wire::Orders::define(),
        wire::Activity::define(),
        wire::LaunchTime::define(),
        capturing::RequestKind::define(),
        capturing::MemoryKind::define(),
        capturing::OfferedLaunch::define(),
        capturing::Request::define(),
        capturing::Response::define(),
    ];
    parts.join("\n")
}

/// The lines of its fields, in types that NVRTC has without headers.
fn cuda_fields<T: InC>() -> String {
    let definition = T::define();
    let fields = definition.split_inclusive('\n').filter(|line| line.starts_with("  uint"));
    let types = [("uint64_t", "Word"), ("uint32_t", "unsigned"), ("uint16_t", "unsigned short")];
    types.into_iter().fold(fields.collect(), |text: String, (c, cuda)| text.replace(c, cuda))
}

fn with_fields(source: &str, head: &str, fields: &str) -> String {
    let (before, rest) = source.split_once(head).unwrap();
    format!("{before}{head}{fields}{}", &rest[rest.find("};").unwrap()..])
}

fn renew(file: &str, text: &str) {
    if fs::read_to_string(file).ok().as_deref() != Some(text) {
        fs::write(file, text).unwrap();
        panic!("{file} was out of date, and has been written anew");
    }
}

#[test]
fn the_shims_header_is_the_one_that_these_types_give() {
    renew(concat!(env!("CARGO_MANIFEST_DIR"), "/shim/abi.h"), &header());
}

#[test]
fn the_slots_of_closed_kernels_are_those_that_these_types_give() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/library_stalls.cu");
    let header = cuda_fields::<slot::SlotAddresses>() + &cuda_fields::<slot::SlotHeader>();
    let source = with_fields(&fs::read_to_string(file).unwrap(), "struct Slot {\n", &header);
    renew(file, &with_fields(&source, " Entry {\n", &cuda_fields::<slot::Entry>()));
}
