//! The README and `docs/`: every link leads somewhere, and every command is real and is tested.

mod common;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use common::{Ran, Sandbox, names_in, repository};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use regex::Regex;

/// For the [`form`] of each command in the manual: a file in `tests/`, and a test there that runs it.
#[rustfmt::skip]
const RUN_BY: &[(&str, &str, &str)] = &[
    ("--help", "usage.rs", "the_help_lists_the_commands_and_explains_each"),
    ("bench --faults --only specimens", "selftest.rs", "bench_sets_the_specimens_against_plain_repetition_and_names_a_tool_that_did_not_run"),
    ("bench --only calibration", "gpu/bench.rs", "calibration_is_plausible_and_gives_the_same_limits_each_time"),
    ("bench --only default-run", "gpu/bench.rs", "a_default_search_keeps_the_gpu_busy_in_little_memory"),
    ("bench --only false-alarms", "selftest.rs", "bench_gives_no_count_of_false_alarms_for_launches_that_did_not_run"),
    ("bench --only patching", "gpu/bench.rs", "sites_and_checks_cost_little"),
    ("bench --only shared-gpu", "gpu/bench.rs", "a_second_process_on_the_gpu_causes_no_false_alarm"),
    ("capture --out --", "exec/captures.rs", "each_kernel_is_captured_once_with_its_memory_or_is_named_with_the_reason"),
    ("corpus check --junit", "findings.rs", "check_tells_failing_from_fixed_from_untested_also_in_junit"),
    ("corpus compare", "corpus.rs", "a_merged_corpus_sets_the_card_that_fails_against_those_that_pass"),
    ("corpus list", "shipped.rs", "every_finding_opens_and_is_complete"),
    ("corpus merge", "findings.rs", "merging_keeps_which_gpu_saw_what_and_skips_what_it_cannot_read"),
    ("corpus mute", "findings.rs", "a_muted_finding_is_counted_and_fails_nothing"),
    ("corpus prune", "quota.rs", "with_no_room_a_finding_stays_whole_and_pruning_still_works"),
    ("corpus show", "shipped.rs", "every_finding_opens_and_is_complete"),
    ("daemon", "daemon/systemd.rs", "it_tells_systemd_of_its_start_reloads_and_stop"),
    ("doctor", "usage.rs", "doctor_is_content_without_the_optional_tools"),
    ("exec --", "gpu/pytorch.rs", "eager_training_keeps_its_losses_with_all_its_own_kernels_stalled"),
    ("exec --fail-on --", "exec/checks.rs", "a_line_that_matches_fail_on_is_a_failure"),
    ("exec --junit --", "exec/pytest.rs", "junit_has_a_case_for_each_kernel_and_passes_none_that_was_not_stalled"),
    ("exec --kernel --", "exec/verdicts.rs", "only_the_kernels_that_match_are_stalled"),
    ("exec --mode", "exec/captures.rs", "a_late_store_is_a_finding_only_if_another_kind_of_access_has_overtaken_it"),
    ("exec --same-output --", "exec/checks.rs", "same_output_passes_times_and_rounding_and_catches_a_checksum"),
    ("exec --stall-libraries --", "exec/libraries.rs", "a_race_in_a_closed_kernel_is_minimised_and_replayed"),
    ("fetch-cuda", "fetch.rs", "with_no_folder_it_fills_the_cache_and_then_fetches_nothing_more"),
    ("fetch-cuda --into", "package.rs", "the_folder_of_tools_is_found_and_works_after_a_move"),
    ("fetch-cuda --sanitizer", "fetch.rs", "the_sanitizer_api_is_fetched_only_when_it_is_asked_for_and_missing"),
    ("help", "usage.rs", "the_help_lists_the_commands_and_explains_each"),
    ("minimize", "run.rs", "a_finding_survives_a_signal_and_the_next_run_completes_it"),
    ("nvcc", "nvcc.rs", "every_image_of_a_program_is_rewritten_and_its_host_code_runs"),
    ("replay", "shipped.rs", "every_stored_stall_finds_its_site"),
    ("replay --", "exec/captures.rs", "a_finding_keeps_its_capture_and_runs_elsewhere_only_with_consent"),
    ("report", "shipped.rs", "every_finding_opens_and_is_complete"),
    ("report --bundle", "findings.rs", "a_report_needs_no_gpu_and_its_bundle_holds_no_home_path"),
    ("run", "run.rs", "a_healthy_gpu_is_clean_and_the_run_ends_on_time"),
    ("run --captures", "exec/captures.rs", "a_finding_keeps_its_capture_and_runs_elsewhere_only_with_consent"),
    ("run --cublaslt-log", "gpu/main.rs", "every_matmul_of_a_pytorch_log_replays"),
    ("run --cublaslt-log --dry-run", "dry_run.rs", "a_log_gives_the_same_calls_as_journald_or_windows_saves_it"),
    ("run --dry-run --seed --variants", "dry_run.rs", "every_workload_builds_for_sm_90a"),
    ("run --dry-run", "dry_run.rs", "every_workload_builds_for_sm_90a"),
    ("run --workload", "findings.rs", "a_muted_bug_does_not_cover_for_errors_that_do_not_repeat"),
    ("run --stall-libraries", "stall_libraries.rs", "only_the_library_is_searched_and_its_sites_are_stalled"),
    ("selftest", "selftest.rs", "a_specimen_that_is_found_and_a_clean_twin_pass"),
    ("selftest --faults", "gpu/main.rs", "selftest_finds_every_specimen_and_no_twin"),
    ("sites", "sites.rs", "a_programs_waits_are_fused_and_named_by_their_own_lines"),
    ("sites --kernel", "machine_code.rs", "a_program_a_library_and_a_fat_binary_list_the_same_sites_by_their_lines"),
    ("status", "daemon/outside.rs", "a_finding_shows_in_the_metrics_the_page_and_the_terminal_until_it_is_muted"),
    ("status --json", "daemon/outside.rs", "a_finding_shows_in_the_metrics_the_page_and_the_terminal_until_it_is_muted"),
    ("trace --", "gpu/pytorch.rs", "compiled_training_keeps_its_losses_and_is_told_what_checked_them"),
    ("trace --param", "gpu/trace.rs", "trace_costs_the_tma_gemm_little"),
    ("trace --pressure --", "gpu/trace.rs", "trace_under_pressure_tells_what_bounds_a_kernel"),
    ("trace --stall --", "gpu/trace.rs", "trace_shows_a_stalled_producer_as_that_much_wait"),
    ("trace --workload --out", "gpu/trace.rs", "trace_costs_the_tma_gemm_little"),
    ("triage", "triage.rs", "triage_groups_the_warps_by_where_they_stand"),
    ("watch --dump --after", "watch.rs", "a_dump_is_asked_only_of_the_process_on_the_hung_gpu"),
    ("watch --once", "watch.rs", "a_hung_python_process_is_recorded_with_its_command_line_and_its_stack"),
    ("watch --variables", "watch.rs", "a_shell_reads_the_variables_back_as_they_are"),
];

/// For each other program in the manual: a file in `tests/` and a test there that runs it, or a
/// script of CI and its line that does.
#[rustfmt::skip]
const PROGRAMS_RUN_BY: &[(&str, &str, &str)] = &[
    ("./handover", "gpu/trace.rs", "trace_shows_a_stalled_producer_as_that_much_wait"),
    ("./repro", "gpu/capture.rs", "replays_find_the_programs_races_and_their_reproducers_fail_by_hand"),
    (".ci/builds", ".ci/run", ".ci/builds"),
    ("apt", "installed.rs", "as_root_apt_installs_the_package_and_a_purge_leaves_the_findings"),
    ("cargo", ".ci/builds", "cargo install --locked --path ."),
    ("cmake", "shell_lines.rs", "a_cmake_project_is_built_through_stressd"),
    ("ctest", "exec/processes.rs", "a_bug_is_found_in_a_test_that_ctest_starts"),
    ("echo", "watch.rs", "a_dump_is_asked_for_by_hand_as_the_manual_says"),
    ("eval", "shell_lines.rs", "the_variables_of_the_watch_reach_the_shells_next_program"),
    ("fleet/slurm", "package.rs", "a_slurm_array_has_distinct_seeds_and_ends_in_one_corpus"),
    ("journalctl", "installed.rs", "as_root_systemd_starts_reloads_and_stops_the_service_and_its_journal_has_the_finding"),
    ("kill", "daemon/recovery.rs", "two_hundred_kills_leave_every_finding_whole_and_no_worker"),
    ("make", "shell_lines.rs", "a_makefile_is_built_through_stressd"),
    ("pip", "gpu/pytorch.rs", "an_extension_that_pip_builds_through_stressd_has_its_own_sites"),
    ("prebuilt/run", ".ci/builds", "needs_a_gpu prebuilt/run a_hang"),
    ("pytest", "exec/pytest.rs", "a_finding_names_its_test_and_is_minimised_in_that_alone_also_under_xdist"),
    ("python", "gpu/cublaslt.rs", "a_pytorch_log_with_gelu_and_row_wise_scales_replays_with_no_call_skipped"),
    ("rsync", "shell_lines.rs", "stressd_and_its_tools_work_where_rsync_puts_them"),
    ("scripts/build-deb", "package.rs", "the_package_unpacks_and_runs"),
    ("scripts/gpu-tests", ".ci/builds", "scripts/gpu-tests --build"),
    ("scripts/real-bugs", ".ci/builds", "scripts/real-bugs --stressd"),
    ("scripts/stressd", ".ci/builds", "scripts/stressd --corpus corpus corpus list"),
    ("scripts/test", ".ci/run", "scripts/test --features"),
    ("sudo", "installed.rs", "as_root_apt_installs_the_package_and_a_purge_leaves_the_findings"),
    ("sweeps/build", ".ci/builds", "sweeps/build \"$work"),
    ("sweeps/hunt", "exec/captures.rs", "a_sweep_is_hunted_by_replays_with_the_options_that_follow_it"),
    ("systemctl", "installed.rs", "as_root_systemd_starts_reloads_and_stops_the_service_and_its_journal_has_the_finding"),
];

/// stressd has [`RUN_BY`], `./app` stands for the reader's program, `command -v` runs nothing, and
/// `.ci/run` is CI.
const NEED_NO_ROW: [&str; 4] = ["stressd", "./app", "command", ".ci/run"];

/// Code in the text is a command if it has several words or is a script. These start the exceptions.
const NO_COMMANDS: [&str; 6] = ["-", "{", "//", "H of N", "dtype=", "stressd_"];

/// Each test has its own settings, corpus and length.
const SET_BY_TESTS: [&str; 3] = ["--config", "--corpus", "--minutes"];

#[derive(Default)]
struct Page {
    links: Vec<String>,
    anchors: Vec<String>,
    shell: String,
    /// The commands in its text, one on each line. They may lack values, which the text supplies.
    inline: String,
}

impl Page {
    fn read(path: &std::path::Path) -> Page {
        let (mut page, text) = (Page::default(), fs::read_to_string(path).unwrap());
        let (mut heading, mut is_shell) = (None, false);
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => heading = Some(String::new()),
                Event::End(TagEnd::Heading(_)) => {
                    page.anchors.extend(heading.take().as_deref().map(anchor_of));
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                    is_shell = !["cpp", "json", "rust", "text", "toml"].contains(&&*language);
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)) => is_shell = true,
                Event::End(TagEnd::CodeBlock) => is_shell = false,
                Event::Text(text) if is_shell => page.shell.push_str(&text),
                Event::Code(code) if heading.is_none() => page.inline.extend(as_a_command(&code)),
                Event::Text(text) | Event::Code(text) => {
                    heading.iter_mut().for_each(|heading| heading.push_str(&text));
                }
                _ => {}
            }
        }
        page
    }
}

fn as_a_command(code: &str) -> Option<String> {
    let (first, _) = code.split_once(' ').unwrap_or((code, ""));
    let is_executable = |it: fs::Metadata| it.is_file() && it.permissions().mode() & 0o100 != 0;
    let is_a_script =
        !code.starts_with('/') && repository(code).metadata().is_ok_and(is_executable);
    let is_a_subcommand = RUN_BY.iter().any(|(form, ..)| form.split(' ').next() == Some(first));
    let program = if is_a_subcommand { "stressd " } else { "" };
    ((first != code || is_a_script) && !NO_COMMANDS.iter().any(|it| code.starts_with(it)))
        .then(|| format!("{program}{code}\n"))
}

/// As GitHub makes it.
fn anchor_of(heading: &str) -> String {
    let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
    String::from_iter(kept).to_lowercase().replace(' ', "-")
}

fn pages() -> Vec<(String, Page)> {
    let docs = names_in(&repository("docs")).into_iter().filter(|name| name.ends_with(".md"));
    let names = docs.map(|name| format!("docs/{name}")).chain(["README.md".into()]);
    names.map(|name| (name.clone(), Page::read(&repository(&name)))).collect()
}

/// The arguments of each call of stressd, also of one in `$(...)` or in a variable's value.
fn commands_in(shell: &str) -> Vec<Vec<String>> {
    // After an option it names a user, a unit or an image.
    let is_a_name = Regex::new(r"( -\w| --now) stressd\b").unwrap();
    let call = Regex::new(r#"(?:^|[ ("])(?:scripts/)?stressd +([^ &|;)"][^&|;)"]*)"#).unwrap();
    let joined = shell.replace("\\\n", " ");
    let lines = joined.lines().map(|line| line.split('#').next().unwrap());
    let calls = |line| {
        let line = is_a_name.replace_all(line, "");
        Vec::from_iter(call.captures_iter(&line).map(|found| shlex::split(&found[1]).unwrap()))
    };
    lines.flat_map(calls).collect()
}

/// With the page that has each.
fn commands() -> Vec<(String, Vec<String>)> {
    let of_page = |(name, page): (String, Page)| {
        commands_in(&page.shell).into_iter().map(move |words| (name.clone(), words))
    };
    pages().into_iter().flat_map(of_page).collect()
}

/// The first word of each command, also in a pipe, a list or `$(...)`, and after `sudo` or `--`.
fn programs_in(shell: &str) -> Vec<String> {
    let comment = Regex::new(r"(?m)(^|\s)#.*").unwrap();
    let start = Regex::new(r"(?m)^|[;&|(`]| -- ").unwrap();
    let first = r#"^\s*(?:\w+=(?:"[^"]*"|\S*) +)*(?:(sudo)(?: -u \S+)? +)?([^\s;&|()`]+)"#;
    let first = Regex::new(first).unwrap();
    let text = comment.replace_all(shell, "").replace("\\\n", " ");
    let rests = start.find_iter(&text).filter_map(|it| text[it.end()..].lines().next());
    let found = rests.filter_map(|rest| first.captures(rest));
    let words = found.flat_map(|it| [it.get(1), it.get(2)]).flatten();
    words.map(|word| word.as_str().into()).collect()
}

fn without(words: &[String], options: &[&str]) -> Vec<String> {
    let is_dropped = |at: usize| {
        words[at.saturating_sub(1)..=at].iter().any(|word| options.contains(&word.as_str()))
    };
    (0..words.len()).filter(|&at| !is_dropped(at)).map(|at| words[at].clone()).collect()
}

/// The subcommand and its flags, with no values but that of `--only`, and `--` if a command follows.
fn form(words: &[String]) -> String {
    let words = without(words, &SET_BY_TESTS);
    let (name, rest) = match words[0].as_str() {
        "nvcc" => return "nvcc".into(),
        "corpus" => words.split_at(2),
        _ => words.split_at(1),
    };
    let own = rest.split_inclusive(|word| word == "--").next().unwrap_or_default();
    let group = own.iter().skip_while(|word| *word != "--only").nth(1);
    let flags = own.iter().filter(|word| word.starts_with('-')).chain(group);
    Vec::from_iter(name.iter().chain(flags).map(String::as_str)).join(" ")
}

/// The text of a test, and of the functions and constants of its file that it names.
fn source_of(file: &str, test: &str) -> String {
    let source = fs::read_to_string(repository("tests").join(file)).unwrap();
    let is_a_test = Regex::new(&format!(r"#\[test\]\n(#\[.*\n)*fn {test}\(")).unwrap();
    assert!(is_a_test.is_match(&source), "tests/{file} has no test {test}");
    let item =
        Regex::new(r"(?ms)^fn (\w+).*?^\}|^const (\w+).*?;$|^    fn (\w+).*?^    \}").unwrap();
    let items = Vec::from_iter(item.captures_iter(&source).map(|found| {
        (found.iter().skip(1).flatten().next().unwrap().as_str(), found.get(0).unwrap().as_str())
    }));
    let (_, body) = items.iter().find(|(name, _)| *name == test).unwrap();
    items.iter().filter(|(name, _)| body.contains(name)).map(|(_, text)| *text).collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut broken, mut count) = (Vec::new(), 0);
    for (name, page) in pages() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let here = repository(&name);
            let target = if file.is_empty() { here } else { here.with_file_name(file) };
            let has_anchor = || Page::read(&target).anchors.iter().any(|it| it == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{name}: {link}"));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty() && count > 50, "of {count} links, these are broken: {broken:#?}");
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = Page::read(&repository("README.md"));
    for (name, _) in pages().iter().filter(|(name, _)| name != "README.md") {
        assert!(readme.links.contains(name), "the README has no link to {name}");
    }
}

#[test]
fn every_command_is_accepted_by_the_parser() {
    let sandbox = Sandbox::new();
    // The config is read right after the arguments, so one that is missing stops any work.
    let is_accepted = |words: &[String]| {
        let mut stressd = sandbox.bare_command();
        let ran = Ran::of(stressd.args(["--config", "gone"]).args(without(words, &["--config"])));
        ran.stderr.contains("cannot read gone")
    };
    for (page, words) in commands() {
        assert!(is_accepted(&words), "{page}: stressd {}", words.join(" "));
    }
    for wrong in ["run --minuets 1", "exec", "exec --tolerance 0 -- app", "run --workload gem"] {
        assert!(!is_accepted(&shlex::split(wrong).unwrap()), "{wrong}");
    }
}

#[test]
fn every_command_has_a_test_that_runs_it() {
    let listed = BTreeSet::from_iter(RUN_BY.iter().map(|(form, ..)| form.to_string()));
    let mut shown = BTreeSet::from_iter(commands().iter().map(|(_, words)| form(words)));
    for words in pages().iter().flat_map(|(_, page)| commands_in(&page.inline)) {
        // A subcommand alone is its name, and any row of it will do.
        let with_flags = format!("{} -", words.join(" "));
        if words.last().is_some_and(|it| it.starts_with('-'))
            || !listed.iter().any(|row| row.starts_with(&with_flags))
        {
            shown.insert(form(&words));
        }
    }
    let unmatched = Vec::from_iter(shown.symmetric_difference(&listed));
    assert!(unmatched.is_empty(), "only the manual or only RUN_BY has {unmatched:#?}");
    let mut untested = Vec::new();
    for (form, file, test) in RUN_BY {
        let source = source_of(file, test);
        let words = Vec::from_iter(source.split(|it: char| !it.is_alphanumeric() && it != '-'));
        // `exec/machine.rs` adds those two words for its tests.
        let has_helpers = file.starts_with("exec/") && form.starts_with("exec ");
        let has = |word| words.contains(&word) || has_helpers && ["exec", "--"].contains(&word);
        if !form.split(' ').all(has) {
            untested.push(format!("{test} in tests/{file} does not run `{form}`"));
        }
    }
    assert!(untested.is_empty(), "{untested:#?}");
}

#[test]
fn commands_are_found_wherever_a_shell_would_run_them() {
    let shell = "sudo -u stressd stressd --config a.toml corpus list  # stressd no\n\
                 eval \"$(stressd watch --variables)\"\n\
                 make NVCC=\"stressd nvcc\" all\n\
                 A=1 scripts/stressd exec --minutes 5 \\\n --junit a.xml -- pytest -n 4 &\n\
                 podman build -t stressd .\n\
                 systemctl reload stressd   # after editing\n";
    let forms = Vec::from_iter(commands_in(shell).iter().map(|words| form(words)));
    assert_eq!(forms, ["corpus list", "watch --variables", "nvcc", "exec --junit --"]);
}

#[test]
fn every_other_program_has_a_test_or_a_step_of_ci_that_runs_it() {
    let mut shown = BTreeSet::from_iter(
        pages().iter().flat_map(|(_, it)| programs_in(&format!("{}{}", it.shell, it.inline))),
    );
    shown.retain(|program| !NEED_NO_ROW.contains(&program.as_str()));
    let listed = BTreeSet::from_iter(PROGRAMS_RUN_BY.iter().map(|(name, ..)| name.to_string()));
    let unmatched = Vec::from_iter(shown.symmetric_difference(&listed));
    assert!(unmatched.is_empty(), "only the manual or only PROGRAMS_RUN_BY has {unmatched:#?}");
    let has_line = |script: &str, start: &str| {
        fs::read_to_string(repository(script)).unwrap().lines().any(|it| it.starts_with(start))
    };
    for &(program, file, place) in PROGRAMS_RUN_BY {
        let runs_it = if file.starts_with(".ci/") {
            let is_part_of_ci = file == ".ci/run" || has_line(".ci/run", file);
            let command = place.trim_start_matches("needs_a_gpu ");
            is_part_of_ci && has_line(file, place) && command.starts_with(program)
        } else {
            source_of(file, place).contains(program)
        };
        assert!(runs_it, "`{place}` in {file} does not run {program}");
    }
}

#[test]
fn programs_are_found_wherever_a_shell_would_run_them() {
    let shell = "A=\"x y\" B=1 a --flag \\\n value  # no; nor this\n\
                 sudo -u user b | c && d; e &\n\
                 f \"$(g -v)\" -- ./h file\n";
    assert_eq!(programs_in(shell), ["a", "sudo", "b", "c", "d", "e", "f", "g", "./h"]);
}
