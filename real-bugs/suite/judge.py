"""Says what a run's output shows. Whatever it does not show is "not measured", never a miss."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from .catalogue import HANG, Bug, Case, Place

NEAR_LINES = 5
# A report calls more than these "not narrowed to those that matter".
MOST_STALLS = 4
NOT_MEASURED = "not measured"
DID_NOT_END = "did not end"
FOUND = "found"
OTHER_FINDING = "other finding"
NO_FINDING = "no finding"
LAUNCHES_WRONG = re.compile(r"^(\d+) of (\d+) launches wrong$", re.MULTILINE)
HAZARDS = re.compile(r"RACECHECK SUMMARY: \d+ hazards? displayed \((\d+) errors?, (\d+) warning")


@dataclass(frozen=True)
class Ended:
    """A command that was run."""

    status: int
    stdout: str
    stderr: str = ""
    seconds: float = 0
    started: float = 0
    timed_out: bool = False

    def why_unusable(self) -> str:
        if self.timed_out:
            return f"stopped after {self.seconds:.0f} s"
        last = (self.stderr.strip() or self.stdout.strip()).rpartition("\n")[2]
        return f"exit status {self.status}: {last}"


@dataclass(frozen=True)
class Plain:
    outcome: str
    wrong: int | None = None
    launches: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Racecheck:
    outcome: str
    errors: int | None = None
    warnings: int | None = None
    note: str = ""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{PurePosixPath(self.file).name}:{self.number}"


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    path: str
    minimised: bool
    stored_after_seconds: float
    lines: list[str]
    # None for a release with the fix, whose lines have other numbers.
    is_near_fix: bool | None
    names_an_access: bool | None


@dataclass(frozen=True)
class Hunt:
    outcome: str
    seconds: float
    # These three are of the findings of the bug's own kind, and None if there are none.
    stored_after_seconds: float | None = None
    is_near_fix: bool | None = None
    names_an_access: bool | None = None
    findings: list[Finding] = field(default_factory=list)
    note: str = ""


def judge_plain(ended: Ended) -> Plain:
    if count := LAUNCHES_WRONG.search(ended.stdout):
        wrong, launches = map(int, count.groups())
        return Plain("wrong" if wrong else "right", wrong, launches)
    if ended.timed_out:
        return Plain(DID_NOT_END, note=ended.why_unusable())
    return Plain(NOT_MEASURED, note=ended.why_unusable())


def judge_racecheck(ended: Ended) -> Racecheck:
    summary = HAZARDS.search(ended.stdout)
    errors, warnings = map(int, summary.groups()) if summary else (0, 0)
    ran_to_its_end = summary and LAUNCHES_WRONG.search(ended.stdout)
    # The sanitizer also prints a summary after it has refused the GPU, or the driver has failed.
    if not ran_to_its_end or "not supported" in ended.stdout:
        return Racecheck(NOT_MEASURED, note=ended.why_unusable())
    return Racecheck("hazards" if errors or warnings else "no hazard", errors, warnings)


def judge_hunt(case: Case, ended: Ended) -> Hunt:
    try:
        summary = json.loads(ended.stdout)
        listed = summary["findings"]
    except (ValueError, KeyError, TypeError):
        return Hunt(NOT_MEASURED, ended.seconds, note=ended.why_unusable())
    findings = [read_finding(case, entry, ended.started) for entry in listed]
    if own := [finding for finding in findings if is_of_kind(case.bug, finding.kind)]:
        return Hunt(
            FOUND,
            ended.seconds,
            min(finding.stored_after_seconds for finding in own),
            None if case.has_fix else any(finding.is_near_fix for finding in own),
            None if case.has_fix else any(finding.names_an_access for finding in own),
            findings,
        )
    if findings:
        return Hunt(OTHER_FINDING, ended.seconds, findings=findings)
    if ended.status != 0 or summary["interrupted"]:
        errors = [gpu["error"] for gpu in summary["gpus"] if gpu["error"]]
        return Hunt(NOT_MEASURED, ended.seconds, note="; ".join(errors) or ended.why_unusable())
    # A replay cannot judge a kernel with atomics, which most of these have.
    if summary["runs"] == 0:
        return Hunt(NOT_MEASURED, ended.seconds, note="no whole run under stalls came to its end")
    return Hunt(NO_FINDING, ended.seconds)


def is_of_kind(bug: Bug, kind: str) -> bool:
    """A race that gives a wrong index can end in a device fault."""
    return (kind == HANG) == (bug.kind == HANG)


def read_finding(case: Case, entry: dict[str, Any], started: float) -> Finding:
    folder = Path(entry["path"])
    stored = json.loads((folder / "finding.json").read_text())
    report = folder / "report.md"
    lines = named_lines(stored, report.read_text() if report.exists() else "")
    seen = datetime.strptime(stored["sightings"][0]["first_seen"], "%Y-%m-%dT%H:%M:%S%z")
    # The finding's clock has whole seconds.
    after = max(0, round(seen.timestamp() - int(started)))
    return Finding(
        entry["kind"],
        entry["title"],
        str(folder),
        entry["minimised"],
        after,
        [str(line) for line in lines],
        None if case.has_fix else any_within(lines, case.bug.fix, NEAR_LINES),
        None if case.has_fix else any_within(lines, case.bug.accesses, 0),
    )


def named_lines(finding: dict[str, Any], report: str) -> list[Line]:
    """Those of the minimal stalls, the two sides and the stuck waits that the report prints.

    Suspects and the stalls of an unminimised run are left out: so many lines would be near any fix.
    """
    minimal, sides = finding.get("minimal"), finding.get("sides") or {}
    holders = list((minimal or finding["first"])["failure"].get("waits", ()))
    stalls = minimal["case"]["plan"]["stalls"] if minimal else []
    holders += stalls if len(stalls) <= MOST_STALLS else []
    holders += [sides[side] for side in ("late", "overtaker") if sides.get(side)]
    frames = [frame for holder in holders for frame in holder["site"]["frames"]]
    lines = dict.fromkeys(Line(frame["file"], frame["line"]) for frame in frames)
    return [line for line in lines if re.search(rf"(?<!\w){re.escape(str(line))}(?!\d)", report)]


def any_within(lines: list[Line], places: Iterable[Place], distance: int) -> bool:
    return any(
        f"/{line.file}".endswith(f"/{place.file}")
        and place.first - distance <= line.number <= place.last + distance
        for place in places
        for line in lines
    )


def exit_status(hunts: Iterable[tuple[Case, Hunt]]) -> int:
    """As stressd's: 1 for a bad result, or else 3 if anything was not tested."""
    measured = [(case, hunt.outcome) for case, hunt in hunts]
    for case, outcome in measured:
        if outcome not in (NOT_MEASURED, NO_FINDING if case.has_fix else FOUND):
            return 1
    return 3 if any(outcome == NOT_MEASURED for _, outcome in measured) else 0
