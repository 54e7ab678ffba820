//! A steward's NVML readings: it shows them on the board, and asks what they mean for the GPU's use.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::board::Board;
use super::quarantine::Quarantine;
use super::status::{PLOT_POINTS, PLOT_STEP, Utilisation};
use super::tenancy::{Advice, Tenancy, TenancyReading};
use crate::config;
use crate::machine::Gpu;
use crate::supervisor::OutOfUse;
use crate::telemetry::{Monitor, Trouble, View};

const PERIOD: Duration = Duration::from_millis(250);
/// NVML can be held up for a moment while a context is dumped or torn down.
const NVML_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Gauges<'a> {
    gpu: usize,
    board: &'a Board,
    settings: &'a config::DaemonConfig,
    monitor: Monitor,
    tenancy: Tenancy,
    quarantine: Quarantine,
    plotted: Instant,
    /// The board's counts go on over reloads, and the monitor's do not.
    earlier_xids: BTreeMap<u64, u64>,
}

impl<'a> Gauges<'a> {
    pub fn start(gpu: &Gpu, board: &'a Board, settings: &'a config::DaemonConfig) -> Gauges<'a> {
        let mut earlier_xids = BTreeMap::new();
        board.edit_gpu(gpu.index, |entry| earlier_xids.clone_from(&entry.status.xids));
        Gauges {
            gpu: gpu.index,
            board,
            settings,
            monitor: Monitor::with_status(&gpu.uuid, PERIOD),
            tenancy: Tenancy::default(),
            quarantine: Quarantine::of(&settings.state, &gpu.uuid),
            plotted: Instant::now(),
            earlier_xids,
        }
    }

    pub fn read(&mut self, own_processes: usize) -> Result<Advice, OutOfUse> {
        let view = self.monitor.view();
        self.show(&view);
        if let Some(why) = self.quarantine.check(&view) {
            return Err(OutOfUse(why));
        }
        let reading = TenancyReading {
            compute_processes: view.status.compute.as_ref().map(Vec::len),
            temperature_c: view.status.temperature_c,
        };
        Ok(match view.trouble {
            None | Some(Trouble::Absent(_)) => {
                self.tenancy.advise(Instant::now(), reading, own_processes, self.settings)
            }
            Some(_) if is_sick(&view) => Advice::Leave("NVML cannot watch over the GPU".into()),
            Some(_) => Advice::Unsure,
        })
    }

    fn show(&mut self, view: &View) {
        let now = Instant::now();
        let recent = self.monitor.samples(now, PLOT_STEP);
        let point = (now - self.plotted >= PLOT_STEP).then(|| {
            self.plotted += PLOT_STEP;
            let mean = |percents: Vec<u32>| {
                percents.iter().sum::<u32>().checked_div(percents.len() as u32)
            };
            let gpu = mean(recent.iter().filter_map(|sample| sample.gpu).collect())?;
            let memory = mean(recent.iter().filter_map(|sample| sample.memory).collect())?;
            Some(Utilisation { gpu, memory })
        });
        let fresh = view.trouble.is_none();
        self.board.edit_gpu(self.gpu, |entry| {
            entry.nvml_is_sick = is_sick(view);
            let status = &mut entry.status;
            status.nvml_problem = view.trouble.as_ref().map(Trouble::to_string);
            status.temperature_c = view.status.temperature_c.filter(|_| fresh);
            status.power_w = recent.last().and_then(|sample| sample.power_w).filter(|_| fresh);
            status.compute_processes = view.status.compute.as_ref().map(Vec::len).filter(|_| fresh);
            for (&xid, count) in &view.xids {
                status.xids.insert(xid, count + self.earlier_xids.get(&xid).unwrap_or(&0));
            }
            status.utilisation.extend(point);
            status.utilisation.drain(..status.utilisation.len().saturating_sub(PLOT_POINTS));
        });
    }
}

fn is_sick(view: &View) -> bool {
    matches!(view.trouble, Some(Trouble::Silent(_) | Trouble::Failing(_)))
        && view.age >= NVML_TIMEOUT
}
