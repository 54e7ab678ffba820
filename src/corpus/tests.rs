use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::case::{Case, Need, Params};
use crate::device::Device;
use crate::error::Exit;
use crate::finding::{Environment, Minimal, Observation, Sighting};
use crate::verdict::{Evidence, Failure, Fault, Rate};

fn sighting(uuid: &str, day: u32) -> Sighting {
    let time = format!("2026-01-{day:02}T00:00:00Z");
    let environment = Environment { uuid: uuid.into(), driver: "580".into(), ..Default::default() };
    Sighting {
        environment,
        hits: 1,
        first_seen: time.clone(),
        last_seen: time,
        failing_shipped_cases: Default::default(),
    }
}

pub fn finding(workload: &str, uuid: &str) -> Finding {
    let first = Observation {
        case: Case::plain(workload, Params::default().with("k", 64_u32)),
        failure: Failure::Fault(Fault { error: "CUDA_ERROR_ILLEGAL_ADDRESS".into(), launch: None }),
    };
    Finding::new(first, Device::h100(), Evidence::default(), sighting(uuid, 1))
}

fn minimised(uuid: &str, hits: u32) -> Finding {
    let mut finding = finding("gemm", uuid);
    let Observation { case, failure } = finding.first.clone();
    let case = Case { data_seed: hits, ..case };
    let rate = Rate { hits, trials: 100 };
    finding.minimal = Some(Minimal { case, failure, rate, complete: true });
    finding.evidence.xids = vec![hits.into()];
    finding
}

pub fn corpus() -> (TempDir, Corpus) {
    let home = TempDir::new().unwrap();
    let corpus = Corpus::at(&home.path().canonicalize().unwrap().join("corpus"));
    (home, corpus)
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| folder_name(&entry.unwrap().path())).collect();
    names.sort();
    names
}

fn hits_by_gpu(finding: &Finding) -> Vec<(&str, u64)> {
    finding.sightings.iter().map(|seen| (seen.environment.uuid.as_str(), seen.hits)).collect()
}

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(Exit::of(&error), Exit::BadInput, "{error:#}");
    format!("{error:#}")
}

#[test]
fn reading_a_missing_corpus_creates_nothing() {
    let (_home, corpus) = corpus();
    assert!(corpus.scan().unwrap().findings.is_empty());
    refusal(corpus.find("gemm"));
    refusal(corpus.merge(&[Path::new("no/such/corpus")]));
    assert!(!corpus.root.exists());
}

#[test]
fn repeat_hits_from_many_threads_are_counted_in_one_folder() {
    let (_home, corpus) = corpus();
    std::thread::scope(|scope| {
        for uuid in ["a", "a", "b", "a"] {
            let corpus = &corpus;
            scope.spawn(move || (0..5).for_each(|_| drop(corpus.add(&finding("gemm", uuid)))));
        }
    });
    let stored = corpus.find("gemm").unwrap();
    let mut hits = hits_by_gpu(&stored.finding);
    hits.sort();
    assert_eq!(hits, [("a", 15), ("b", 5)]);
    assert_eq!(names(&corpus.root), [stored.finding.id()]);
    assert_eq!(names(&stored.folder), [FINDING_FILE]);
}

#[test]
fn a_finding_is_found_by_id_prefix_or_path() {
    let (_home, corpus) = corpus();
    let stored = corpus.add(&finding("gemm", "a")).unwrap();
    corpus.add(&finding("gemv", "a")).unwrap();
    let folder = stored.folder.to_str().unwrap();
    for name in [&stored.finding.id(), " GEMM-f", folder, &format!("{folder}/finding.json")] {
        assert_eq!(corpus.find(name).unwrap(), stored, "{name}");
    }
    assert!(refusal(corpus.find("gem")).contains("could be any of gemm-fault-"));
    assert!(refusal(corpus.find("tma")).contains("is no finding"));
    refusal(corpus.find(""));
}

#[test]
fn crlf_and_a_byte_order_mark_change_nothing() {
    let (_home, corpus) = corpus();
    let stored = corpus.add(&minimised("a", 9)).unwrap();
    let file = stored.folder.join(FINDING_FILE);
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(corpus.scan().unwrap().findings, [stored]);
}

#[test]
fn a_damaged_or_newer_finding_is_named_skipped_and_never_overwritten() {
    let finding = minimised("a", 9);
    let edited = |place: &str, value: serde_json::Value| {
        let mut tree = serde_json::json!(finding);
        *tree.pointer_mut(place).unwrap() = value;
        tree.to_string()
    };
    let (_elsewhere, other) = corpus();
    other.add(&finding).unwrap();
    for (text, reason) in [
        ("{\"version\": 1, \"sig".into(), "damaged: EOF while parsing a string at line 1"),
        ("{\"version\": 2}".into(), "its finding format is version 2"),
        (edited("/signature/version", 2.into()), "its signature format is version 2"),
        (edited("/first/case/version", 3.into()), "its case format is version 3"),
        (edited("/minimal/case/version", 2.into()), "its case format is version 2"),
        (edited("/sightings", serde_json::json!([])), "names no GPU"),
        (edited("/minimal/rate/hits", 101.into()), "more hits than trials"),
        (" ".repeat(17 << 20), "limit of 16 MiB"),
    ] {
        let (_home, corpus) = corpus();
        let folder = corpus.root.join(finding.id());
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(FINDING_FILE), &text).unwrap();

        let skipped = corpus.scan().unwrap().skipped;
        assert!(skipped[0].folder == folder && skipped[0].reason.contains(reason), "{skipped:?}");
        assert!(refusal(corpus.find("gemm")).contains(reason));
        refusal(update(&folder, |_| {}));
        refusal(attach(&folder, "report.md", &b"text"[..]));
        corpus.merge(&[&other.root]).unwrap();
        let beside = corpus.add(&finding).unwrap();
        assert_eq!(beside.folder, corpus.root.join(format!("{}-2", finding.id())));
        assert_eq!(beside.finding.hits(), 2);
        assert_eq!(corpus.find(&finding.id()).unwrap(), beside);
        assert_eq!(names(&folder), [FINDING_FILE]);
        assert!(fs::read_to_string(folder.join(FINDING_FILE)).unwrap() == text);
    }
}

#[test]
fn a_finding_whose_id_changes_moves_and_then_joins() {
    let (_home, corpus) = corpus();
    let mut last = None;
    for (hits, name) in [(10, "dump.nvcudmp"), (100, "repro.cu"), (50, "repro.ptx")] {
        let stored = corpus.add(&minimised("a", hits)).unwrap();
        attach(&stored.folder, name, &b"bytes"[..]).unwrap();
        fs::write(stored.folder.join("notes"), "mine").unwrap();
        last = Some(update(&stored.folder, |new| new.needs = [Need::Graph].into()).unwrap());
    }
    let last = last.unwrap();
    assert_eq!(names(&corpus.root), [last.finding.id()]);
    assert_eq!(corpus.find("gemm").unwrap(), last);
    assert_eq!((last.finding.hits(), last.finding.case().data_seed), (3, 100));
    assert_eq!(names(&last.folder), [FINDING_FILE, "notes", "notes-2", "notes-3", "repro.cu"]);
}

#[test]
fn a_folder_that_the_user_named_stays_where_it_is() {
    let (_home, corpus) = corpus();
    let folder = corpus.root.join("my-bug");
    fs::rename(corpus.add(&finding("gemm", "a")).unwrap().folder, &folder).unwrap();
    assert_eq!(corpus.add(&finding("gemm", "a")).unwrap().folder, folder);
    assert_eq!(update(&folder, |new| new.needs = [Need::Graph].into()).unwrap().folder, folder);
    assert_eq!(names(&corpus.root), ["my-bug"]);
}

#[test]
fn a_write_that_fails_leaves_what_was_there() {
    let (_home, corpus) = corpus();
    let stored = corpus.add(&finding("gemm", "a")).unwrap();
    attach(&stored.folder, "report.md", &b"old"[..]).unwrap();
    // Reading a folder fails, here after some bytes have been written.
    let broken = b"new".chain(fs::File::open(&corpus.root).unwrap());
    attach(&stored.folder, "report.md", broken).unwrap_err();
    attach(&stored.folder, "../report.md", &b"new"[..]).unwrap_err();
    update(&stored.folder, |finding| finding.sightings.clear()).unwrap_err();
    assert_eq!(corpus.find("gemm").unwrap(), stored);
    assert_eq!(names(&stored.folder), [FINDING_FILE, "report.md"]);
    assert_eq!(fs::read_to_string(stored.folder.join("report.md")).unwrap(), "old");
}

#[test]
fn a_held_lock_stops_no_reader_and_a_writer_only_until_the_deadline() {
    let (_home, corpus) = corpus();
    corpus.add(&finding("gemm", "a")).unwrap();
    let _held = Writer::creating(&corpus).unwrap();
    assert_eq!(corpus.scan().unwrap().findings.len(), 1);
    let error = corpus.add(&finding("gemm", "a")).unwrap_err();
    assert!(error.to_string().contains("another writer has held it"));
}

#[test]
fn merging_keeps_the_better_case_with_its_files_and_never_inflates_hits() {
    let ((_a, here), (_b, there)) = (corpus(), corpus());
    let ours = here.add(&Finding { muted: Some("known".into()), ..minimised("a", 20) }).unwrap();
    attach(&ours.folder, "dump.nvcudmp", &b"of the worse case"[..]).unwrap();
    let theirs = there.add(&minimised("b", 99)).unwrap();
    attach(&theirs.folder, "repro.cu", &b"of the better case"[..]).unwrap();
    update(&theirs.folder, |finding| finding.count_hits(sighting("a", 5))).unwrap();
    let new = there.add(&finding("tma", "b")).unwrap();

    let merged = here.merge(&[&there.root]).unwrap();
    assert_eq!((merged.added, merged.joined), (vec![new.finding.id()], vec![ours.finding.id()]));
    fs::remove_file(ours.folder.join("repro.cu")).unwrap();
    for (into, from) in [(&there, &here), (&here, &there), (&here, &here), (&there, &here)] {
        assert!(into.merge(&[&from.root]).unwrap().added.is_empty());
    }
    for (corpus, muted) in [(&here, true), (&there, false)] {
        let Stored { folder, finding } = corpus.find("gemm").unwrap();
        assert_eq!(hits_by_gpu(&finding), [("b", 1), ("a", 2)]);
        assert_eq!((finding.evidence.xids, finding.muted.is_some()), (vec![99], muted));
        assert_eq!(names(&folder), [FINDING_FILE, "repro.cu"]);
    }
}

#[test]
fn merging_and_renewing_agree_that_a_finished_case_beats_one_that_was_cut_short() {
    let mut cut_short = minimised("a", 99);
    cut_short.minimal.as_mut().unwrap().complete = false;
    let finished = minimised("a", 20);
    for (ours, theirs) in [(&cut_short, &finished), (&finished, &cut_short)] {
        let ((_a, merged), (_b, renewed), (_c, there)) = (corpus(), corpus(), corpus());
        let theirs = there.add(theirs).unwrap();
        merged.add(ours).unwrap();
        merged.merge(&[&there.root]).unwrap();
        renew(&renewed.add(ours).unwrap().folder, theirs).unwrap();
        for corpus in [merged, renewed] {
            assert_eq!(corpus.find("gemm").unwrap().finding.minimal, finished.minimal);
        }
    }
}

#[test]
fn a_folder_from_elsewhere_reaches_nothing_outside() {
    let ((home, here), (_b, there), (_c, private)) = (corpus(), corpus(), corpus());
    let secret = private.add(&finding("secret", "a")).unwrap().folder;
    let theirs = there.add(&finding("../../escape", "b")).unwrap().folder;
    symlink(secret.join(FINDING_FILE), theirs.join("report.md")).unwrap();
    nix::unistd::mkfifo(&theirs.join("repro.cu"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    fs::write(theirs.join("run-me.sh"), "").unwrap();
    fs::write(theirs.join("repro.ptx"), "").unwrap();
    symlink(&secret, there.root.join("linked-folder")).unwrap();
    fs::create_dir(there.root.join("linked-file")).unwrap();
    symlink(secret.join(FINDING_FILE), there.root.join("linked-file").join(FINDING_FILE)).unwrap();

    let merged = here.merge(&[&there.root]).unwrap();
    assert_eq!(merged.skipped.len(), 2);
    assert_eq!(names(home.path()), ["corpus"]);
    assert_eq!(names(&here.root), merged.added);
    assert_eq!(names(&here.find("escape").unwrap().folder), [FINDING_FILE, "repro.ptx"]);
    assert_eq!(here.merge(&[&theirs]).unwrap().joined, merged.added);
}

#[test]
fn pruning_takes_old_dumps_first_and_never_a_case_or_a_file_of_the_users() {
    let (_home, corpus) = corpus();
    assert!(corpus.prune(0).unwrap().0.fits() && !corpus.root.exists());
    let mut folders = Vec::new();
    for (workload, days) in [("gemm", 1), ("splitk", 3), ("tma", 2)] {
        let folder = corpus.add(&finding(workload, "a")).unwrap().folder;
        for name in ATTACHMENTS.into_iter().chain(["notes"]) {
            fs::write(folder.join(name), [0; 1000]).unwrap();
            let then = std::time::SystemTime::now() - Duration::from_secs(days * 86_400);
            fs::File::open(folder.join(name)).unwrap().set_modified(then).unwrap();
        }
        folders.push(folder);
    }
    fs::create_dir(folders[0].join(writer::STAGING)).unwrap();
    let damaged = corpus.root.join("damaged");
    fs::create_dir(&damaged).unwrap();
    fs::write(damaged.join("dump.nvcudmp"), "").unwrap();
    let before = corpus.scan().unwrap().findings;
    let have = |name| folders.iter().map(|folder| folder.join(name).exists()).collect::<Vec<_>>();

    let (whole, skipped) = corpus.prune(u64::MAX).unwrap();
    assert_eq!((whole.removed, skipped.len()), (0, 1));
    assert_eq!(corpus.prune(whole.bytes - 1).unwrap().0.freed, 1000);
    assert_eq!(have("dump.nvcudmp"), [true, false, true]);
    assert!(corpus.prune(whole.bytes - 4000).unwrap().0.fits());
    assert_eq!(
        (have("dump.nvcudmp"), have("report.html")),
        (vec![false; 3], vec![true, false, true])
    );
    assert!(!corpus.prune(0).unwrap().0.fits());
    for folder in &folders {
        let kept = "capture.tar cublaslt.log finding.json notes plan.json report.md report.svg \
                    repro.cu repro.data repro.module repro.ptx";
        assert_eq!(names(folder).join(" "), kept);
    }
    assert_eq!(corpus.scan().unwrap().findings, before);
    assert_eq!(names(&damaged), ["dump.nvcudmp"]);
}

/// The test starts itself again as the writer to kill.
#[test]
fn a_killed_writer_leaves_every_finding_whole() {
    const ROOT: &str = "STRESSD_TEST_CORPUS";
    if let Some(root) = std::env::var_os(ROOT) {
        let corpus = Corpus::at(Path::new(&root));
        for round in 0..2000 {
            let name = format!("w{}", (std::process::id() + round) % 8);
            let stored = corpus.add(&finding(&name, "a")).unwrap();
            attach(&stored.folder, "dump.nvcudmp", std::io::repeat(7).take(1 << 16)).unwrap();
            update(&stored.folder, |new| new.needs = [Need::Graph].into()).unwrap();
        }
        return;
    }
    let (_home, corpus) = corpus();
    let (mut random, mut hits, mut kills) = (fastrand::Rng::with_seed(1), 0, 0);
    while kills < 30 || hits < 30 {
        let mut writer = Command::new(std::env::current_exe().unwrap())
            .arg("a_killed_writer_leaves_every_finding_whole")
            .env(ROOT, &corpus.root)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(Duration::from_micros(random.u64(5_000..30_000) + 1000 * kills));
        writer.kill().unwrap();
        assert_eq!(writer.wait().unwrap().code(), None, "the writer ended by itself");
        kills += 1;

        let scan = corpus.scan().unwrap();
        assert_eq!(scan.skipped, []);
        for stored in &scan.findings {
            let dump = fs::metadata(stored.folder.join("dump.nvcudmp"));
            assert!(dump.iter().all(|dump| dump.len() == 1 << 16));
        }
        let now = scan.findings.iter().map(|stored| stored.finding.hits()).sum();
        assert!(now >= hits && kills < 300, "{hits} hits became {now} after {kills} kills");
        hits = now;
    }
}

#[test]
fn a_renewed_finding_keeps_the_hits_and_the_mute_that_came_meanwhile() {
    let ((_home, corpus), scratch) = (corpus(), TempDir::new().unwrap());
    let original = corpus.add(&minimised("A", 50)).unwrap();
    attach(&original.folder, "repro.ptx", &b"old"[..]).unwrap();
    let copied = copy(&original, scratch.path()).unwrap();
    fs::remove_file(copied.folder.join("repro.ptx")).unwrap();
    attach(&copied.folder, "repro.cu", &b"new"[..]).unwrap();
    let better = Finding { needs: [Need::Graph].into(), ..minimised("A", 100) };
    let copied = update(&copied.folder, |finding| *finding = better.clone()).unwrap();
    update(&original.folder, |finding| {
        finding.count_hits(sighting("B", 2));
        finding.muted = Some("known".into());
    })
    .unwrap();

    let Stored { folder, finding } = renew(&original.folder, copied).unwrap();
    assert_eq!((&finding.minimal, finding.hits()), (&better.minimal, 2));
    assert!(finding.muted.is_some() && folder.ends_with(better.id()) && !original.folder.exists());
    assert_eq!(evidence_files(&folder), ["repro.cu"]);
}

#[test]
fn a_finding_is_not_renewed_or_renamed_by_work_that_got_less_far() {
    let ((_home, corpus), scratch) = (corpus(), TempDir::new().unwrap());
    let original = corpus.add(&minimised("A", 50)).unwrap();
    let worse = Finding { minimal: None, needs: [Need::Graph].into(), ..minimised("A", 50) };
    let worse = Corpus::at(scratch.path()).add(&worse).unwrap();
    assert_eq!(renew(&original.folder, worse).unwrap().finding, original.finding);
    assert_eq!(corpus.scan().unwrap().findings, [original]);
}

#[test]
fn a_merge_joins_a_renamed_folder_whatever_the_order_of_its_fields() {
    let ((_a, here), (_b, there)) = (corpus(), corpus());
    let ours = here.add(&finding("gemm", "a")).unwrap();
    let folder = here.root.join("my-bug");
    fs::rename(&ours.folder, &folder).unwrap();
    let sorted = serde_json::json!(ours.finding);
    fs::write(folder.join(FINDING_FILE), format!("\u{feff}{sorted}")).unwrap();
    there.add(&finding("gemm", "b")).unwrap();
    let new = there.add(&finding("tma", "b")).unwrap().finding.id();

    let merged = here.merge(&[&there.root, &there.root]).unwrap();
    assert_eq!((merged.added.len(), merged.joined.len()), (1, 3));
    assert_eq!(names(&here.root), ["my-bug", &new]);
    let [joined] = &here.with_signature(&ours.finding.signature).unwrap()[..] else { panic!() };
    assert_eq!(hits_by_gpu(&joined.finding), [("a", 1), ("b", 1)]);
}

#[test]
fn a_catalog_reads_only_what_has_changed() {
    let (_home, corpus) = corpus();
    let [gemm, tma, _] = ["gemm", "tma", "splitk"].map(|it| corpus.add(&finding(it, "a")).unwrap());
    let (mut catalog, reads) = (Catalog::default(), std::cell::Cell::new(0));
    let mut refresh = || {
        let hits = |stored: &Stored| {
            reads.set(reads.get() + 1);
            stored.finding.hits()
        };
        catalog.refresh(&corpus, hits).unwrap();
        (reads.take(), Vec::from_iter(catalog.findings().copied()))
    };
    assert_eq!(refresh(), (3, vec![1, 1, 1]));
    std::thread::sleep(catalog::SETTLED);
    refresh();
    assert_eq!(refresh(), (0, vec![1, 1, 1]));
    corpus.add(&gemm.finding).unwrap();
    fs::remove_dir_all(tma.folder).unwrap();
    assert_eq!(refresh(), (1, vec![2, 1]));
}

#[test]
fn trials_add_up_over_runs_and_corpora_and_not_over_merges() {
    let ((_a, here), (_b, there)) = (corpus(), corpus());
    let setup = CardSetup::of(&sighting("a", 1).environment);
    let total = |corpus: &Corpus| corpus.tallies().unwrap().iter().map(|it| it.trials).sum::<u64>();
    for (corpus, trials) in [(&here, 1), (&here, 10), (&there, 100)] {
        corpus.count_trials(&setup, &[("gemm", trials)]).unwrap();
    }
    here.merge(&[&there.root]).unwrap();
    there.count_trials(&setup, &[("gemm", 1000)]).unwrap();
    for (into, from) in [(&there, &here), (&here, &there), (&here, &here), (&there, &here)] {
        into.merge(&[&from.root]).unwrap();
        assert_eq!(total(into), 1111);
    }

    let (file, newer) = (there.root.join(tally::TALLY_FILE), r#"{"version": 2}"#);
    fs::write(&file, newer).unwrap();
    there.count_trials(&setup, &[("gemm", 1)]).unwrap_err();
    for (into, from) in [(&there, &here), (&here, &there)] {
        assert!(into.merge(&[&from.root]).unwrap().skipped[0].reason.contains("version 2"));
    }
    assert_eq!((fs::read_to_string(file).unwrap().as_str(), total(&here)), (newer, 1111));
}
