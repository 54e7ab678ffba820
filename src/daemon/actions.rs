//! What needs an operator, and the next step for each. The page, `/status.json`, `/healthz` and the
//! metrics all read this one list, so they cannot disagree.

use super::status::{Action, DaemonPhase, GpuStatus, State, Status};

impl Action {
    fn on_health(gpu: Option<usize>, what: String, next_step: impl Into<String>) -> Action {
        Action { gpu, what, next_step: next_step.into(), fails_health: true }
    }

    fn aside(gpu: Option<usize>, what: String, next_step: impl Into<String>) -> Action {
        Action { fails_health: false, ..Action::on_health(gpu, what, next_step) }
    }

    pub fn lost_gpu(what: String) -> Action {
        let step = "Look for its Xid in the output of `dmesg`, and reboot the machine. If the GPU \
                    stays lost, have it checked.";
        Action::on_health(None, what, step)
    }

    pub fn unreadable_finding(what: String) -> Action {
        let step =
            "Move that folder out of the corpus, or upgrade stressd if the finding is newer.";
        Action::on_health(None, what, step)
    }

    pub fn unreadable_corpus(what: String) -> Action {
        Action::on_health(None, what, "Make the folder readable for the daemon's user.")
    }

    pub fn sick_nvml(gpu: usize, why: &str) -> Action {
        let step = "See whether `nvidia-smi` answers. If it does not, reboot the machine.";
        Action::on_health(Some(gpu), format!("GPU {gpu}: {why}"), step)
    }

    pub fn gpu_in_trouble(gpu: &GpuStatus) -> Option<Action> {
        let GpuStatus { index, uuid, state, detail, .. } = gpu;
        let step = match state {
            State::Starting | State::Testing | State::Paused => return None,
            State::Stalled => "Look at the GPU with `nvidia-smi`, and for Xids in the output of \
                               `dmesg`. If no trial ends soon, restart the service."
                .into(),
            State::BackingOff => "stressd tries again by itself. If this comes back, remove the \
                                  cause that it names, or keep jobs off the GPU."
                .into(),
            State::OutOfUse => format!(
                "Keep jobs off the GPU, and reboot or run `nvidia-smi --gpu-reset -i {uuid}`. \
                 After a reset, delete the file named here, if there is one, and reload the service."
            ),
        };
        let what = format!("GPU {index} is {}: {detail}", state.name().replace('-', " "));
        Some(Action::on_health(Some(*index), what, step))
    }

    fn untested(gpu: &GpuStatus) -> Action {
        let GpuStatus { index, trials, detail, .. } = gpu;
        let what = match trials {
            0 => format!("GPU {index} has not ended a trial yet: {detail}"),
            _ => format!("GPU {index} has not ended a trial since it last failed: {detail}"),
        };
        let wait = match gpu.state {
            State::Paused => "It is tested when the pause ends, so free the GPU or wait.",
            _ => "Wait for a trial to end.",
        };
        let step = match &gpu.last_failure {
            Some(why) => format!("{wait} Do not trust it until then, since it failed: {why}"),
            None => wait.into(),
        };
        Action::on_health(Some(*index), what, step)
    }

    fn findings_on(gpu: &GpuStatus, status: &Status) -> Option<Action> {
        // The list has the most urgent first.
        let first =
            status.findings.iter().find(|it| it.failing && it.hits_on(&gpu.uuid).is_some())?;
        let GpuStatus { index, failing_findings: count, failing_hits: hits, .. } = gpu;
        let times = if *hits == 1 { "once".into() } else { format!("{hits} times") };
        let what = match count {
            1 => format!("GPU {index} has failed {times}: {}", first.title),
            _ => format!(
                "GPU {index} has failed {times}, in {count} findings. Start with this one: {}",
                first.title
            ),
        };
        Some(Action::aside(Some(*index), what, first.next_step.clone()?))
    }
}

/// Fills in all that follows from the rest of the status and from its `problems`.
pub fn conclude(status: &mut Status, problems: Vec<Action>) {
    for gpu in &mut status.gpus {
        let failing = status.findings.iter().filter(|finding| finding.failing);
        let hits: Vec<u64> = failing.filter_map(|finding| finding.hits_on(&gpu.uuid)).collect();
        gpu.failing_findings = hits.len();
        gpu.failing_hits = hits.into_iter().fold(0, u64::saturating_add);
    }
    status.problems = problems.iter().map(|problem| problem.what.clone()).collect();
    let mut actions = problems;
    let untested = status.gpus.iter().filter(|gpu| !gpu.works && !gpu.state.is_trouble());
    actions.extend(untested.map(Action::untested));
    if status.phase == DaemonPhase::Starting {
        let step = "Wait. If this lasts, see whether `nvidia-smi` answers.";
        actions.push(Action::on_health(None, "still looking for GPUs".into(), step));
    }
    actions.extend(status.gpus.iter().filter_map(|gpu| Action::findings_on(gpu, status)));
    actions.extend(status.crashes.iter().map(|crash| {
        let gpu = status.gpus.iter().find(|gpu| gpu.uuid == crash.uuid).map(|gpu| gpu.index);
        let step =
            format!("Read what was in flight in `{}`, and then delete that file.", crash.path);
        Action::aside(gpu, crash.summary.clone(), step)
    }));
    actions.extend(status.reload_error.iter().map(|why| {
        let what = format!("The reload was refused, and the old config stays: {why}");
        Action::aside(None, what, "Correct the config, and reload again.")
    }));
    status.healthy = !actions.iter().any(|action| action.fails_health);
    status.actions = actions;
}
