//! The table that a rewritten function carries in its module, so that a program is whole
//! wherever it is copied to. Programs outlive releases, so the format has a version.
//!
//! After its head come the names of the functions that it calls, each ended by a zero, and then a
//! [`Table`] as deflated JSON.

use std::collections::BTreeSet;
use std::io::{BufReader, Read};
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use serde::{Deserialize, Serialize};

use super::SiteId;
use super::shared::shared_struct;
use crate::case::{Invalid, Site};

pub const VERSION: u32 = 1;
/// Before the function's name, in the table's symbol.
pub const PREFIX: &str = "__stressd_sites_";
/// The ring through which an entry passes its slot on to `.func`s. Linking makes one of all.
pub const RING: &str = "__stressd_ring";
/// The sites of a module's `.func`s are numbered from here on.
#[cfg(test)]
pub const FIRST_FUNC_BASE: u32 = 0x8000;
/// The base of a `.func` that has not been given one. No plan has numbers this high.
pub const UNNUMBERED: u32 = 0xc000;
const MAX_JSON_BYTES: u64 = 1 << 30;

shared_struct! {
    /// The host fills in the base, the slots and the launches to stall.
    TableHead {
        version: u32,
        /// Of its site numbers. An entry that release 0.1.0 rewrote must have 0.
        site_base: u32,
        /// The address of an entry's.
        slots: u64,
        /// Those that get a slot of their own. All others share the one behind the last.
        first_launch: u32,
        launches: u32,
        slot_bytes: u32,
        /// The launches so far.
        started: u32,
        sites: u32,
        calls_bytes: u32,
    }
}

shared_struct! {
    /// The linker wants all copies of a weak symbol to have one size. So where several translation
    /// units may have a table of one name, its head is followed by this in place of the rest.
    TableRest {
        address: u64,
        bytes: u64,
    }
}

pub const HEAD_BYTES: usize = size_of::<TableHead>();
pub const SITE_BASE: usize = offset_of!(TableHead, site_base);
pub const SLOTS: usize = offset_of!(TableHead, slots);
pub const WINDOW: usize = offset_of!(TableHead, first_launch);
pub const STARTED: usize = offset_of!(TableHead, started);

// Kernels load the first two as a vector, and the third from behind it.
const _: () = assert!(WINDOW.is_multiple_of(8) && offset_of!(TableHead, launches) == WINDOW + 4);
const _: () = assert!(offset_of!(TableHead, slot_bytes) == WINDOW + 8);

pub fn table_symbol(function: &str) -> String {
    format!("{PREFIX}{function}")
}

/// That of the ring in which an entry's launches claim their numbers.
pub fn ring_symbol(entry: &str) -> String {
    format!("{RING}_{entry}")
}

/// A function with a table, and where its sites begin among those of its module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NumberedFunction {
    pub name: String,
    pub is_entry: bool,
    pub site_base: SiteId,
}

impl NumberedFunction {
    /// The bytes of a head that the host fills in.
    pub const FILLED: Range<usize> = SITE_BASE..STARTED + 4;

    /// Its head before a burst whose first `launches` have slots of their own, `slot_bytes` apart.
    pub fn head(&self, slots: u64, launches: u32, slot_bytes: u32) -> TableHead {
        let site_base = self.site_base.into();
        TableHead { site_base, slots, launches, slot_bytes, ..TableHead::default() }
    }
}

/// Which instructions get sites. Fewer are tried when more would change the kernel's nature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Density {
    Full,
    SyncOnly,
    FusesOnly,
    /// No code, and for an entry no table.
    Untouched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fuse {
    Forces,
    /// The loop holds a barrier, and its threads could not be made to leave together.
    RecordsOnly,
    /// It polls, but once only or with other work between tries.
    LeftUnfused,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteInfo {
    pub site: Arc<Site>,
    /// The places in the PTX where it can stall; 0 for a wait that has only a fuse.
    pub copies: u32,
    pub fuse: Option<Fuse>,
    pub has_parity: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// Site `id` is at `id - 1`, counted from the function's base.
    pub sites: Vec<SiteInfo>,
    pub density: Density,
    #[serde(default)]
    pub is_traced: bool,
    /// Its [machine code](super::machine_code) was patched, unless it was left alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_machine_code: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_alone: Option<LeftAlone>,
}

/// Why a kernel's machine code was not patched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum LeftAlone {
    #[error("it has no instruction that could race")]
    NoSites,
    #[error("it uses the registers UR0 to UR3, which stressd's stalls need")]
    UsesScratchRegisters,
    #[error("its machine code does not begin as that of ptxas does")]
    Unusual,
}

impl Table {
    pub fn new(sites: Vec<SiteInfo>, density: Density, is_traced: bool) -> Table {
        Table { sites, density, is_traced, is_machine_code: false, left_alone: None }
    }

    /// A patched kernel's table leaves its long name out of each site.
    pub fn sites_in(self, kernel: &str) -> Vec<SiteInfo> {
        let mut sites = self.sites;
        for info in sites.iter_mut().filter(|info| info.site.function.is_empty()) {
            Arc::make_mut(&mut info.site).function = kernel.into();
        }
        sites
    }

    pub fn encode(&self, is_entry: bool, calls: &BTreeSet<String>) -> Vec<u8> {
        self.encode_from(if is_entry { 0 } else { UNNUMBERED }, calls)
    }

    pub fn encode_from(&self, site_base: u32, calls: &BTreeSet<String>) -> Vec<u8> {
        let calls: Vec<u8> = calls.iter().flat_map(|name| name.bytes().chain([0])).collect();
        let head = TableHead {
            version: VERSION,
            site_base,
            sites: self.sites.len() as u32,
            calls_bytes: calls.len() as u32,
            ..TableHead::default()
        };
        let mut bytes = [bytemuck::bytes_of(&head), &calls].concat();
        let json = serde_json::to_vec(self).expect("a table is plain data");
        DeflateEncoder::new(json.as_slice(), Compression::fast())
            .read_to_end(&mut bytes)
            .expect("memory can be read");
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Table, Invalid> {
        let damaged = || Invalid("its table of sites is damaged".into());
        let head = head_of(bytes).ok_or_else(damaged)?;
        if head.version != VERSION {
            return Err(Invalid("it was built by a newer stressd".into()));
        }
        let packed =
            Table::without_head(bytes).get(head.calls_bytes as usize..).unwrap_or_default();
        let json = BufReader::new(DeflateDecoder::new(packed).take(MAX_JSON_BYTES));
        serde_json::from_reader(json).map_err(|_| damaged())
    }

    /// The part that is the same in every process.
    pub fn without_head(bytes: &[u8]) -> &[u8] {
        bytes.get(HEAD_BYTES..).unwrap_or_default()
    }

    /// Of its site numbers; `None` for a `.func` that was given none.
    pub fn base(bytes: &[u8]) -> Option<SiteId> {
        Some(head_of(bytes)?.site_base).filter(|&base| base < UNNUMBERED).map(|base| base as SiteId)
    }
}

fn head_of(bytes: &[u8]) -> Option<TableHead> {
    bytes.get(..HEAD_BYTES).map(bytemuck::pod_read_unaligned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_read_back_and_another_version_is_named() {
        let site = Site::example("bar.sync", 3, "sync();").into();
        let sites = vec![SiteInfo { site, copies: 1, fuse: None, has_parity: false }];
        let table = Table::new(sites, Density::SyncOnly, false);
        let mut bytes = table.encode(true, &["callee".into()].into());
        bytes.extend([0; 3]);
        assert_eq!((Table::decode(&bytes), Table::base(&bytes)), (Ok(table.clone()), Some(0)));
        assert_eq!(Table::base(&table.encode(false, &BTreeSet::new())), None);
        for end in [20, 60] {
            assert!(Table::decode(&bytes[..end]).unwrap_err().0.contains("damaged"));
        }
        bytes[0] = 2;
        assert!(Table::decode(&bytes).unwrap_err().0.contains("newer stressd"));
    }
}
