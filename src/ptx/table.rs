//! The table that a user's rewritten function carries in its module, so that a program is whole
//! wherever it is copied to. Programs outlive releases, so the format has a version.
//!
//! Its head is ten words: the version, the base of a `.func`'s site numbers, the address of an
//! entry's slots (two words), the first launch to stall and how many, the size of a slot, the
//! launches so far, the number of sites, and the size of the next part. That part is the names of the
//! functions that it calls, each ended by a zero. The rest is a [`Table`] as deflated JSON.
//! `standin/kernels.c` fills in the head.
//!
//! The linker wants all copies of a weak symbol to have one size. So where several translation units
//! may have a table of one name, its head is followed by the address and the size of the rest.

use std::collections::BTreeSet;
use std::io::{BufReader, Read};

use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use serde::{Deserialize, Serialize};

use super::abi::SiteId;
use super::{Density, PtxError, SiteInfo};

const VERSION: u32 = 1;
const HEAD_WORDS: usize = 10;
pub(super) const SITE_BASE: usize = 4;
pub(super) const SLOTS: usize = 8;
pub(super) const WINDOW: usize = 16;
pub(super) const STARTED: usize = 28;
/// The base of a `.func` that has not been given one. No plan has numbers this high.
const UNNUMBERED: u32 = 0xc000;
const MAX_JSON_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// Site `id` is at `id - 1`, counted from the function's base.
    pub sites: Vec<SiteInfo>,
    pub density: Density,
    #[serde(default)]
    pub is_traced: bool,
}

pub(super) fn symbol(function: &str) -> String {
    format!("__stressd_sites_{function}")
}

impl Table {
    fn encode(&self, is_entry: bool, calls: &BTreeSet<String>) -> Vec<u8> {
        let calls: Vec<u8> = calls.iter().flat_map(|name| name.bytes().chain([0])).collect();
        let base = if is_entry { 0 } else { UNNUMBERED };
        let head: [u32; HEAD_WORDS] =
            [VERSION, base, 0, 0, 0, 0, 0, 0, self.sites.len() as u32, calls.len() as u32];
        let mut bytes: Vec<u8> = head.into_iter().flat_map(u32::to_le_bytes).chain(calls).collect();
        let json = serde_json::to_vec(self).expect("a table is plain data");
        DeflateEncoder::new(json.as_slice(), Compression::fast())
            .read_to_end(&mut bytes)
            .expect("memory can be read");
        bytes
    }

    /// `is_shared` says that other translation units may have it too, as with a template.
    pub(super) fn declare(
        &self,
        function: &str,
        is_entry: bool,
        is_shared: bool,
        calls: &BTreeSet<String>,
    ) -> String {
        let mut bytes = self.encode(is_entry, calls);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let array = |name: &str, bytes: &[u8]| {
            let words =
                bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word).to_string());
            let words: Vec<String> = words.collect();
            format!(".global .align 16 .u32 {name}[{}] = {{{}}};", words.len(), words.join(","))
        };
        let name = symbol(function);
        if !is_shared {
            return format!("\n.weak {}", array(&name, &bytes));
        }
        let ((head, rest), of_rest) =
            (bytes.split_at(4 * HEAD_WORDS), format!("__stressd_rest_{function}"));
        let head = head.as_chunks().0.iter().map(|&pair| u64::from_le_bytes(pair).to_string());
        let items: Vec<String> =
            head.chain([format!("generic({of_rest})"), rest.len().to_string()]).collect();
        let (rest, count, items) = (array(&of_rest, rest), items.len(), items.join(","));
        format!("\n{rest}\n.weak .global .align 16 .u64 {name}[{count}] = {{{items}}};")
    }

    pub fn decode(bytes: &[u8]) -> Result<Table, PtxError> {
        if word(bytes, 0) != Some(VERSION) {
            return Err(PtxError("it was built by a newer stressd".into()));
        }
        let calls = word(bytes, HEAD_WORDS - 1).unwrap_or(0) as usize;
        let packed = Table::without_head(bytes).get(calls..).unwrap_or_default();
        let json = BufReader::new(DeflateDecoder::new(packed).take(MAX_JSON_BYTES));
        serde_json::from_reader(json).map_err(|_| PtxError("its table of sites is damaged".into()))
    }

    /// The part that is the same in every process.
    pub fn without_head(bytes: &[u8]) -> &[u8] {
        bytes.get(4 * HEAD_WORDS..).unwrap_or_default()
    }

    /// Of its site numbers; `None` for a `.func` that was given none.
    pub fn base(bytes: &[u8]) -> Option<SiteId> {
        word(bytes, SITE_BASE / 4).filter(|&base| base < UNNUMBERED).map(|base| base as SiteId)
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Site;

    #[test]
    fn a_table_is_read_back_and_another_version_is_named() {
        let site = Site::example("bar.sync", 3, "sync();").into();
        let sites = vec![SiteInfo { site, copies: 1, fuse: None, has_parity: false }];
        let table = Table { sites, density: Density::SyncOnly, is_traced: false };
        let mut bytes = table.encode(true, &["callee".into()].into());
        bytes.extend([0; 3]);
        assert_eq!((Table::decode(&bytes), Table::base(&bytes)), (Ok(table.clone()), Some(0)));
        assert_eq!(Table::base(&table.encode(false, &BTreeSet::new())), None);
        assert!(Table::decode(&bytes[..60]).unwrap_err().0.contains("damaged"));
        bytes[0] = 2;
        assert!(Table::decode(&bytes).unwrap_err().0.contains("newer stressd"));
    }
}
