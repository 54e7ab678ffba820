//! What the daemon tells systemd. With no NOTIFY_SOCKET it tells nobody.

use std::thread;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::TICK;
use super::board::Board;
use super::status::DaemonPhase;
use crate::cancel::Cancel;

const STATUS_PERIOD: Duration = Duration::from_secs(2);

fn send(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

pub fn enter(board: &Board, phase: DaemonPhase) {
    board.edit(|status| status.phase = phase);
    let mut states = match phase {
        DaemonPhase::Starting => Vec::new(),
        DaemonPhase::Running => vec![NotifyState::Ready],
        DaemonPhase::Reloading => {
            [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect()
        }
        DaemonPhase::Stopping => vec![NotifyState::Stopping],
    };
    let headline = board.status().headline();
    states.push(NotifyState::Status(&headline));
    send(&states);
}

/// Renews the status text, and feeds the watchdog while every GPU's supervisor is alive. A sick GPU
/// is no reason for a restart, which would not cure it and would interrupt the others.
pub fn keep_informed(board: &Board, ended: &Cancel) {
    let watchdog = sd_notify::watchdog_enabled();
    let period = watchdog.map_or(STATUS_PERIOD, |limit| STATUS_PERIOD.min(limit / 4));
    let (mut told, mut was_stuck) = (Instant::now(), None);
    while !ended.was_signalled() {
        thread::sleep(TICK.min(period));
        if told.elapsed() < period {
            continue;
        }
        told = Instant::now();
        let stuck = board.stuck_gpu();
        if let Some(gpu) = stuck.filter(|_| stuck != was_stuck) {
            tracing::error!(
                gpu,
                "the daemon is stuck, so it no longer notifies systemd's watchdog"
            );
        }
        was_stuck = stuck;
        let headline = board.status().headline();
        let fed = (watchdog.is_some() && stuck.is_none()).then_some(NotifyState::Watchdog);
        send(&fed.into_iter().chain([NotifyState::Status(&headline)]).collect::<Vec<_>>());
    }
}
