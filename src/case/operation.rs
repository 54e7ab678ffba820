//! What the instruction of a site does, whether that is of PTX or of machine code.

use super::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// An atomic, or a store with an order: what flags, counters and locks are made of.
    Signal,
    /// It is asynchronous, and may complete a phase of an mbarrier.
    Copy,
    /// Of a CTA, a cluster or a warp.
    Barrier,
    /// In machine code it may be a wait too.
    Arrival,
    Other,
}

impl Site {
    /// A plain load or store of shared memory, which no access to global memory can race with.
    pub fn is_in_shared_memory(&self) -> bool {
        matches!(self.opcode.as_str(), "ld.shared" | "st.shared" | "LDS" | "STS")
    }

    pub fn is_in_global_memory(&self) -> bool {
        let is_an_access =
            matches!(self.operation(), Operation::Read | Operation::Write | Operation::Signal);
        is_an_access
            && self
                .opcode
                .split('.')
                .any(|part| ["global", "LDG", "STG", "ATOMG", "RED"].contains(&part))
    }

    pub fn operation(&self) -> Operation {
        let has = |names: &[&str]| self.opcode.split('.').any(|part| names.contains(&part));
        match self.opcode.split('.').next().unwrap_or_default() {
            "ld" | "ldmatrix" | "LD" | "LDG" | "LDS" | "LDSM" => Operation::Read,
            "st" if has(&["release", "relaxed"]) => Operation::Signal,
            "st" | "stmatrix" | "ST" | "STG" | "STS" | "STSM" => Operation::Write,
            "atom" | "red" | "ATOM" | "ATOMG" | "ATOMS" | "RED" => Operation::Signal,
            "cp" if has(&["wait_group", "wait_all"]) => Operation::Other,
            "cp" | "LDGSTS" | "UTMALDG" | "UTMASTG" | "UBLKCP" => Operation::Copy,
            "bar" | "barrier" | "BAR" | "UCGABAR_ARV" | "UCGABAR_WAIT" => Operation::Barrier,
            "mbarrier" if has(&["arrive", "expect_tx"]) => Operation::Arrival,
            "SYNCS" | "ARRIVES" => Operation::Arrival,
            _ => Operation::Other,
        }
    }
}
