//! What all GPUs of one command share.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::{Events, Machine};
use crate::cancel::Cancel;
use crate::config::Config;
use crate::recipe::KernelSource;
use crate::workload::Sources;

#[derive(Clone)]
pub struct Session {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub sources: Sources,
    pub runtime: Handle,
    pub cancel: Cancel,
    pub events: Events,
}

pub fn harness_source() -> KernelSource {
    KernelSource { file: "harness.cu".into(), defines: BTreeMap::new(), rewrite: false }
}
