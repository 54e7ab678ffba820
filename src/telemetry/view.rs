//! What was last heard of a GPU, for those who decide by it or show it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

/// The Xids after which NVIDIA's catalogue calls for a reset of the GPU or of its machine. The
/// rest, such as 13 and 31 from a device exception, cost a program its context at most.
const FATAL_XIDS: [u64; 17] =
    [46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158];

/// While `trouble` is set, the readings are `age` old and may no longer be true.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub trouble: Option<Trouble>,
    /// Since the last good reading, or since the monitor started.
    pub age: Duration,
    pub power_limit_w: Option<u32>,
    /// The power when the GPU last had nothing to do, if its clock was as high as now.
    pub resting_w: Option<u32>,
    pub status: NvmlStatus,
    /// How often each Xid came since the monitor started.
    pub xids: BTreeMap<u64, u64>,
    /// Why Xids may go unseen.
    pub xids_missing: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    #[error("NVML has not answered yet")]
    Starting,
    /// There is no NVML, or it has never known this GPU.
    #[error("{0}")]
    Absent(String),
    /// A call is blocked.
    #[error("NVML has not answered for {0:.1?}")]
    Silent(Duration),
    /// A call gave an error, as when the GPU is lost.
    #[error("{0}")]
    Failing(String),
}

/// What changes slowly. A part is `None` where NVML does not tell it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NvmlStatus {
    pub temperature_c: Option<u32>,
    /// The processes with a CUDA context, whether or not they also draw.
    pub compute: Option<Vec<GpuProcess>>,
    /// Those that only draw.
    pub graphics: Option<Vec<GpuProcess>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct GpuProcess {
    /// In a container this may be the host's number, and so another process's or nobody's here.
    pub pid: u32,
    pub memory_mib: Option<u64>,
}

pub fn is_fatal_xid(xid: u64) -> bool {
    FATAL_XIDS.contains(&xid)
}
