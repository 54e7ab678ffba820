//! What the repository shows its readers: the findings in `corpus/`, and the README's tour.

mod common;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use common::{Ran, STRESSD, Sandbox, items, names_in, repository, tool};
use regex::Regex;

const TOUR: &str = "## A tour with no GPU";

fn findings() -> Vec<PathBuf> {
    let corpus = repository("corpus");
    let paths = names_in(&corpus).into_iter().map(|name| corpus.join(name));
    let folders: Vec<PathBuf> = paths.filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty(), "corpus/ has no findings");
    folders
}

/// `report` writes into a finding's folder, so the sandbox gets a copy.
fn with_the_corpus() -> Sandbox {
    let sandbox = Sandbox::new();
    Ran::of(Command::new("cp").arg("-R").args([repository("corpus"), sandbox.corpus()])).exits(0);
    sandbox
}

#[test]
fn every_finding_opens_and_is_complete() {
    let sandbox = with_the_corpus();
    let listing = sandbox.run("corpus list --json").exits(0).json();
    assert_eq!(items(&listing["findings"]).len(), findings().len(), "{}", listing["skipped"]);
    for heading in items(&listing["findings"]) {
        let id = heading["id"].as_str().unwrap();
        let shown = sandbox.run(&format!("corpus show {id} --json")).exits(0).json();
        assert!(!items(&shown["explanation"]).is_empty(), "{id}");
        assert!(shown["rate"]["hits"].as_u64() > Some(0), "{id} is not minimised");
        assert_eq!(shown["finding"]["reproducer"]["status"], "verified", "{id}");
        assert_eq!(shown["known_library_bug"], id.starts_with("cublaslt-"), "{id}");
        sandbox.run(&format!("report {id}")).exits(0).prints("nvcc ");
    }
}

#[test]
fn every_stored_stall_finds_its_site() {
    let sandbox = Sandbox::with_gpus("none");
    Ran::of(Command::new("cp").arg("-R").args([repository("corpus"), sandbox.corpus()])).exits(0);
    for id in ["phase-lap-hang", "refill-race-wrong-result"] {
        sandbox.run(&format!("replay {id} --trials 3")).exits(0).prints("0 of 3");
    }
}

#[test]
fn no_finding_holds_a_dump_or_a_machines_path() {
    let path =
        Regex::new(r#"(?m)(^|[^\w<>.:/])/(home|root|tmp|usr|opt|var|work|mnt|srv)/\S*"#).unwrap();
    for folder in findings() {
        for file in names_in(&folder).iter().map(|name| folder.join(name)) {
            let text = fs::read_to_string(&file).ok().filter(|text| !text.contains('\0'));
            let text = text.filter(|_| file.extension().is_none_or(|it| it != "nvcudmp"));
            let text = text.unwrap_or_else(|| panic!("{} is not text", file.display()));
            assert_eq!(path.find(&text).map(|found| found.as_str()), None, "{}", file.display());
        }
    }
}

#[test]
fn every_reproducer_builds_in_an_empty_folder_with_the_line_at_its_top() {
    let nvcc = tool("nvcc").expect("run scripts/fetch-cuda 13");
    for folder in findings() {
        let sandbox = Sandbox::new();
        let source = fs::read_to_string(folder.join("repro.cu")).unwrap();
        sandbox.write("empty/repro.cu", &source);
        let line = source.lines().take(3).find_map(|line| line.strip_prefix("// nvcc ")).unwrap();
        // NVIDIA's wheels lack a toolkit's `lib64` and its links to libraries.
        symlink(tool("cuBLASLt").unwrap(), sandbox.path("lib/libcublasLt.so")).unwrap();
        let libraries = [sandbox.path("lib"), nvcc.ancestors().nth(2).unwrap().join("lib")];
        let mut build = Command::new(&nvcc);
        build.env("LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
        let built = Ran::of(build.args(line.split(' ')).current_dir(sandbox.path("empty")));
        assert!(
            built.code == Some(0) && built.stderr.is_empty(),
            "{}: {built:?}",
            folder.display()
        );
        assert!(sandbox.path("empty/repro").is_file());
    }
}

#[test]
fn the_readmes_tour_runs_as_written() {
    let readme = fs::read_to_string(repository("README.md")).unwrap();
    let section = readme.lines().skip_while(|line| *line != TOUR).skip(1);
    let section = section.take_while(|line| !line.starts_with("## "));
    let lines: Vec<&str> = section.filter(|line| line.starts_with("scripts/stressd")).collect();
    for stop in ["--dry-run", " sites ", " show ", " report "] {
        assert!(lines.iter().any(|line| line.contains(stop)), "the tour lacks `{stop}`");
    }

    let sandbox = with_the_corpus();
    for folder in ["config", "kernels", "tests"] {
        symlink(repository(folder), sandbox.path(folder)).unwrap();
    }
    fs::create_dir(sandbox.path("scripts")).unwrap();
    symlink(STRESSD, sandbox.path("scripts/stressd")).unwrap();
    for line in lines {
        let ran = Ran::of(sandbox.program("bash").args(["-o", "pipefail", "-c", line]));
        assert!(ran.code == Some(0), "{line}: {ran:?}");
    }
}
