//! The capture that a finding keeps, so that it can be replayed without the program.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::capture::{CAPTURE_FILE, CapturedLaunch};
use crate::capture_store::CaptureStore;
use crate::case::{Case, Invalid, short_name};
use crate::corpus::{self, Stored};
use crate::error::CannotRun;
use crate::finding::Finding;
use crate::findings::draft::attach_dump;
use crate::findings::replay::{Replay, Script};
use crate::findings::trust;
use crate::machine::Session;
use crate::search::Planner;
use crate::target::Outcome;
use crate::target::worker::{Executor, Mode, ReadyCapture, Trial, number_stalls};

/// With the dump of its first hit.
pub fn attach(stored: &Stored, ready: &ReadyCapture, dump: Option<&Path>) -> Result<()> {
    let mut archive = tempfile::tempfile()?;
    ready.store.pack(&ready.id, &archive)?;
    trust::record(&digest(&mut archive)?)?;
    corpus::attach(&stored.folder, CAPTURE_FILE, archive)?;
    attach_dump(&stored.folder, dump)
}

/// It leaves the file at its start.
fn digest(file: &mut File) -> io::Result<[u8; 32]> {
    let (mut hash, mut piece) = (Sha256::new(), vec![0; 1 << 20]);
    file.rewind()?;
    while let read @ 1.. = io::Read::read(file, &mut piece)? {
        hash.update(&piece[..read]);
    }
    file.rewind().map(|()| hash.finalize().into())
}

/// Lets the executor run the finding's case for as long as the folder lasts. A workload's needs none.
/// A capture is somebody's code, so one that was not found here runs only if it is allowed.
pub fn load(stored: &Stored, is_allowed: bool, executor: &mut Executor) -> Result<Option<TempDir>> {
    let Some(id) = stored.finding.case().capture_id() else { return Ok(None) };
    let mut archive = File::open(stored.folder.join(CAPTURE_FILE)).map_err(|error| {
        CannotRun(format!("its {CAPTURE_FILE} does not open ({error}); give the program's command after `--` to capture it anew"))
    })?;
    if !is_allowed && !trust::has_run_here(&digest(&mut archive)?) {
        bail!(CannotRun(
            "it would run a kernel that was not captured here. If you trust it, pass --allow-command; \
             or give your own command after `--`"
                .into()
        ));
    }
    let (store, folder) = CaptureStore::unpack(archive)
        .context(CannotRun(format!("its {CAPTURE_FILE} is damaged")))?;
    add(&store, id, executor).map(|_| Some(folder))
}

/// A [`CannotRun`] says why its replays would test nothing here.
pub fn add(
    store: &CaptureStore,
    id: &str,
    executor: &mut Executor,
) -> Result<std::sync::Arc<ReadyCapture>> {
    let ready =
        executor.add_capture(store, id).map_err(|error| match error.downcast::<Invalid>() {
            Ok(why) => CannotRun(format!("its capture cannot be replayed: {why}")).into(),
            Err(error) => error,
        })?;
    executor.prove_patching_for(&ready).map_err(CannotRun)?;
    Ok(ready)
}

/// Replays a finding in a new capture of its kernels, as after a fix.
pub fn replay_in(
    store: &CaptureStore,
    finding: &Finding,
    trials: u32,
    executor: &mut Executor,
    session: &Session,
) -> Result<Replay> {
    let origin = finding.capture.as_ref().context("it was not found in a capture")?;
    // A fix may have made a dependent launch an ordinary one, or given a kernel other arguments.
    let likeness = |id: &String| {
        let launches = store.read(id).ok()?.origin().launches;
        let names =
            |all: &[CapturedLaunch]| Vec::from_iter(all.iter().map(|it| short_name(&it.kernel)));
        (names(&launches) == names(&origin.launches))
            .then(|| (launches == origin.launches, id.clone()))
    };
    let Some((_, id)) = store.ids()?.iter().filter_map(likeness).max() else {
        bail!(CannotRun("the command made no launch like the finding's that could be captured; `stressd capture` says why".into()));
    };
    let ready = add(store, &id, executor)?;
    let params = finding.case().params.clone().with(Case::CAPTURE, id.as_str());
    let stored = Case { params, ..finding.case().clone() };
    let control =
        executor.run(&ready.capture.plain_case(&id).untouched(), Mode::InPlace, &session.cancel)?;
    if !stored.plan.stalls.is_empty() && !matches!(control.outcome, Outcome::Pass) {
        bail!(CannotRun(
            "with no stall, the new capture's replay does not give what the program's launch gave"
                .into()
        ));
    }
    let sites = Vec::from_iter(ready.instrumented.stall_sites().cloned());
    let script = InNewBuild {
        has_its_sites: number_stalls(&stored, Some(ready.build_for(&stored))).is_ok(),
        geometry: executor.recipe(&stored)?.geometry(),
        planner: Planner::new(&sites, executor.gpu.device.timing().shortest_stall_ns, 1)
            .filter(|_| !stored.plan.stalls.is_empty()),
        has_fired: stored.plan.stalls.is_empty(),
        stored,
    };
    Replay::run(finding, [trials, trials], script, executor, session)
}

/// An edit can move a race to another site, so every other trial searches afresh.
struct InNewBuild {
    stored: Case,
    has_its_sites: bool,
    geometry: (u32, u32),
    planner: Option<Planner>,
    has_fired: bool,
}

impl Script<Executor> for InNewBuild {
    fn input(&mut self, trial: u32, _: &Executor) -> Case {
        const BURST: u32 = 16;
        let mut case = self.stored.clone();
        if let Some(planner) =
            self.planner.as_mut().filter(|_| trial % 2 == 1 || !self.has_its_sites)
        {
            (case.conditions.burst, case.plan) = (BURST, planner.seeded(BURST, self.geometry));
        }
        case
    }

    fn note(&mut self, trial: &Trial, _: &mut Executor) -> Result<Option<String>> {
        self.has_fired |= !trial.fired.is_empty();
        Ok(None)
    }

    fn conclude(self, replay: &mut Replay, _: &Executor) -> Result<()> {
        if replay.failures().hits == 0 && !self.has_fired {
            bail!(CannotRun("no stall fired in the new capture, so nothing was tested".into()));
        }
        replay.note = Some(match self.has_its_sites {
            true => "Its launch was captured anew, and every other trial had fresh plans.",
            false => {
                "Its launch was captured anew. The site of its stall is gone, so every trial had fresh plans."
            }
        });
        Ok(())
    }
}
