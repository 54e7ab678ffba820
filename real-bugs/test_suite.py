"""Tests of scripts/real-bugs that need no GPU and no network."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
from suite import build, catalogue, judge, measure, results
from suite.catalogue import BadInput, Case, Place
from suite.judge import Ended, Hunt

BUGS = catalogue.load(build.SOURCES)
[HANGS] = catalogue.choose(BUGS, ["topk-hang.buggy"])
[RACES, FIXED] = catalogue.choose(BUGS, ["sampling"])
# A fused hang that a release of stressd stored. Its stall is at line 16, and its wait at 8 and 18.
STORED = build.CHECKOUT / "tests/fixtures/releases/0.1.0/exec/finding.json"
REPORT = "It waits at kernels.cu:8, called from kernels.cu:18. The stall is at kernels.cu:16."


def stored() -> dict[str, Any]:
    finding: dict[str, Any] = json.loads(STORED.read_text())
    return finding


def summary(status: int = 0, **fields: object) -> Ended:
    printed = {"findings": [], "runs": 9, "interrupted": False, "gpus": [], **fields}
    return Ended(status, json.dumps(printed))


def hunt_with_finding(folder: Path, case: Case, kind: str) -> Hunt:
    (folder / "finding.json").write_text(STORED.read_text())
    (folder / "report.md").write_text(REPORT)
    entry = {"kind": kind, "title": "A title", "path": str(folder), "minimised": True}
    seen = datetime.fromisoformat(stored()["sightings"][0]["first_seen"].replace("Z", "+00:00"))
    ended = replace(summary(1, findings=[entry]), started=seen.timestamp() - 7)
    return judge.judge_hunt(case, ended)


def with_fix_at(file: str, line: int) -> Case:
    return replace(HANGS, bug=replace(HANGS.bug, fix=(Place(file, line, line, ""),)))


@pytest.mark.parametrize(
    ("file", "line", "is_near"),
    [
        ("kernels.cu", 23, True),
        ("kernels.cu", 24, False),
        ("kernels.cu", 3, True),
        ("kernels.cu", 2, False),
        ("nels.cu", 18, False),
    ],
)
def test_near_is_within_five_lines(tmp_path: Path, file: str, line: int, is_near: bool) -> None:
    hunt = hunt_with_finding(tmp_path, with_fix_at(file, line), "hang")
    assert (hunt.outcome, hunt.is_near_fix, hunt.stored_after_seconds) == ("found", is_near, 7)


@pytest.mark.parametrize(("line", "is_named"), [(16, True), (17, False)])
def test_an_access_must_be_named_exactly(tmp_path: Path, line: int, is_named: bool) -> None:
    bug = replace(HANGS.bug, accesses=(Place("kernels.cu", line, line, ""),))
    hunt = hunt_with_finding(tmp_path, replace(HANGS, bug=bug), "hang")
    assert (hunt.is_near_fix, hunt.names_an_access) == (False, is_named)


def test_only_lines_that_the_report_prints_count() -> None:
    report = "kernels.cu:18, kernels.cu:80 and my_kernels.cu:16"
    assert [line.number for line in judge.named_lines(stored(), report)] == [18]


def test_stalls_count_only_once_they_are_minimised_or_a_side() -> None:
    finding = stored()
    [stall] = finding["minimal"]["case"]["plan"]["stalls"]
    finding["minimal"]["case"]["plan"]["stalls"] = 63 * [stall]
    assert [line.number for line in judge.named_lines(finding, REPORT)] == [8, 18]
    finding["first"], finding["minimal"] = finding["minimal"], None
    assert [line.number for line in judge.named_lines(finding, REPORT)] == [8, 18]
    finding["sides"] = {"late": stall, "overtaker": None}
    assert [line.number for line in judge.named_lines(finding, REPORT)] == [8, 18, 16]


@pytest.mark.parametrize(
    ("case", "kind", "outcome", "status"),
    [
        (HANGS, "wrong-result", "other finding", 1),
        (RACES, "hang", "other finding", 1),
        (RACES, "wrong-result", "found", 0),
        (RACES, "fault", "found", 0),
        (FIXED, "wrong-result", "found", 1),
        (FIXED, "hang", "other finding", 1),
    ],
)
def test_a_finding_is_the_bug_only_if_it_is_of_its_kind(
    tmp_path: Path, case: Case, kind: str, outcome: str, status: int
) -> None:
    hunt = hunt_with_finding(tmp_path, case, kind)
    assert (hunt.outcome, judge.exit_status([(case, hunt)])) == (outcome, status)


def test_no_finding_is_a_miss_only_in_the_buggy_release() -> None:
    hunt = judge.judge_hunt(RACES, summary())
    assert [judge.exit_status([(case, hunt)]) for case in (RACES, FIXED)] == [1, 0]


@pytest.mark.parametrize(
    "ended",
    [
        summary(3),
        summary(runs=0),
        summary(interrupted=True),
        Ended(-9, "", timed_out=True),
        Ended(3, '{"error": "no driver"}'),
    ],
)
def test_a_hunt_that_tested_nothing_is_no_miss_and_no_pass(ended: Ended) -> None:
    hunt = judge.judge_hunt(FIXED, ended)
    assert (hunt.outcome, judge.exit_status([(FIXED, hunt)])) == ("not measured", 3)


def test_plain_runs_go_by_the_drivers_count() -> None:
    assert judge.judge_plain(Ended(1, "3 of 40 launches wrong\n")) == judge.Plain("wrong", 3, 40)
    assert judge.judge_plain(Ended(0, "0 of 40 launches wrong\n")).outcome == "right"
    assert judge.judge_plain(Ended(2, "", "cudaErrorNoDevice")).outcome == "not measured"


def test_racecheck_counts_only_if_the_driver_ran_under_it() -> None:
    ran = "0 of 2 launches wrong\n"
    none = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n"
    one = "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)\n"
    refused = "========= Error: Device not supported.\n"
    outputs = [ran + none, ran + one, none, ran, refused + ran + one]
    outcomes = [judge.judge_racecheck(Ended(0, output)).outcome for output in outputs]
    assert outcomes == ["no hazard", "hazards", *["not measured"] * 3]


def write_script(path: Path, body: str) -> Path:
    """It logs its arguments to calls.log, in the folder above its own."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "$0 $*" >>"${{0%/*}}/../calls.log"\n{body}\n')
    path.chmod(0o755)
    return path


def measure_fakes(folder: Path, cases: list[Case], driver: str) -> list[measure.Row]:
    for case in cases:
        write_script(case.program(folder, rewritten=False), driver)
    settings = measure.Settings(
        built=folder,
        results=folder,
        stressd=write_script(folder / "bin/stressd", f"echo '{summary().stdout}'"),
        seconds=30,
        seed=1,
        jobs=2,
        runs_plain=True,
        runs_sanitizer=True,
        sanitizer=str(write_script(folder / "bin/compute-sanitizer", "")),
    )
    return measure.measure(cases, settings)


def test_a_hang_gets_forced_waits_and_no_sanitizer(tmp_path: Path) -> None:
    rows = measure_fakes(tmp_path, [HANGS, RACES], "echo 0 of 9 launches wrong")
    calls = (tmp_path / "calls.log").read_text().splitlines()
    [sanitized] = [call for call in calls if "--tool racecheck" in call]
    assert "/plain/sampling-" in sanitized
    [hunted] = [call for call in calls if "/rewritten/topk_mask-" in call]
    assert "--force-waits --timeout 5 " in hunted
    for row in rows:
        folder = tmp_path / row.case.name
        assert f'lock_folder = "{folder}"' in (folder / "stressd.toml").read_text()
    assert results.cells(rows[0])[2:5] == ["0 of 9 wrong", "left out", "no finding"]


def test_a_plain_hang_is_killed_and_not_repeated(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(measure, "HANG_SECONDS", 1)
    [row] = measure_fakes(tmp_path, [HANGS], "trap '' TERM; sleep 100")
    assert results.cells(row)[2:5] == ["did not end", "left out", "not measured"]
    assert len((tmp_path / "calls.log").read_text().splitlines()) == 1


def test_a_build_refuses_line_numbers_that_are_off(tmp_path: Path) -> None:
    (tmp_path / "a.cuh").write_text("first\nsecond\n")
    build.check_places(replace(RACES.bug, fix=(Place("a.cuh", 2, 2, "second"),)), tmp_path)
    with pytest.raises(BadInput, match="a.cuh:1-1"):
        build.check_places(replace(RACES.bug, fix=(Place("a.cuh", 1, 1, "second"),)), tmp_path)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [([], 3, "nothing was run"), (["--json"], 3, "nothing was run"), (["typo"], 2, "--list")],
)
def test_with_no_gpu_it_prints_no_result(arguments: list[str], status: int, message: str) -> None:
    command = [str(build.CHECKOUT / "scripts/real-bugs"), *arguments]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(command, env=hidden, capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout) == (status, "")
    assert message in ran.stderr
