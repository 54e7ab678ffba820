//! Writes a function's table into its module.

use std::collections::BTreeSet;

use crate::abi::table::{HEAD_BYTES, Table, table_symbol};

/// `is_shared` says that other translation units may have it too, as with a template.
pub fn declare(
    table: &Table,
    function: &str,
    is_entry: bool,
    is_shared: bool,
    calls: &BTreeSet<String>,
) -> String {
    let mut bytes = table.encode(is_entry, calls);
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    let array = |name: &str, bytes: &[u8]| {
        let words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word).to_string());
        let words: Vec<String> = words.collect();
        format!(".global .align 16 .u32 {name}[{}] = {{{}}};", words.len(), words.join(","))
    };
    let name = table_symbol(function);
    if !is_shared {
        return format!("\n.weak {}", array(&name, &bytes));
    }
    let ((head, rest), of_rest) =
        (bytes.split_at(HEAD_BYTES), format!("__stressd_rest_{function}"));
    let head = head.as_chunks().0.iter().map(|&pair| u64::from_le_bytes(pair).to_string());
    let items: Vec<String> =
        head.chain([format!("generic({of_rest})"), rest.len().to_string()]).collect();
    let (rest, count, items) = (array(&of_rest, rest), items.len(), items.join(","));
    format!("\n{rest}\n.weak .global .align 16 .u64 {name}[{count}] = {{{items}}};")
}
