use super::*;

fn differs(controls: &[&str], got: &str) -> bool {
    SameOutput::learn(controls, TOLERANCE).difference(got).is_some()
}

#[test]
fn times_are_never_compared_though_the_controls_agree_on_them() {
    for (control, slower) in [
        ("step 1 loss 7.1300 (5.4 ms)", "step 1 loss 7.1300 (1.2 s)"),
        ("loss=2.5 step_time=0.1", "loss=2.5 step_time=0.9"),
        ("2026-12-26 23:59:58,120 loss 2.5", "2026-12-27 00:00:03,007 loss 2.5"),
        ("loss 2.5, 9000 tokens/s", "loss 2.5, 1200 tokens/s"),
        ("loss 2.5 [00:01<00:00, 3.1it/s]", "loss 2.5 [00:09<00:00, 1.2s/it]"),
        ("loss 2.5 tokens/s: 9000", "loss 2.5 tokens/s: 1200"),
        (
            "{'train_runtime': 9.1, 'steps_per_second': 3.3, 'loss': 2.5}",
            "{'train_runtime': 12.0, 'steps_per_second': 1.1, 'loss': 2.5}",
        ),
        ("checked in 12 ms: 2.5 off", "checked in 90 ms: 2.5 off"),
        ("\r|█ | 1/2\r|██| 2/2 loss 2.5", "\r|  | 0/2\r|█ | 1/2\r|██| 2/2 loss 2.5"),
        ("===== 2 passed in 9.10s =====", "=== 2 passed in 65.20s (0:01:05) ==="),
    ] {
        assert!(!differs(&[control, control], slower), "{slower}");
        let wrong = slower.replace("2.5", "2.6").replace("7.1", "7.2").replace("2 p", "1 p");
        assert!(differs(&[control, control], &wrong), "{wrong}");
    }
}

#[test]
fn decimals_have_a_tolerance_and_counts_and_checksums_none() {
    for (control, got, expected) in [
        ("loss 7.1301", "loss 7.1300", false),
        ("loss 7.1301", "loss 7.1500", true),
        ("loss 0.03", "loss 0.04", false),
        ("loss 0.03", "loss 0.05", true),
        ("acc 91.2", "acc 91.3", false),
        ("✓ softmax (12 ms)", "✗ softmax (12 ms)", true),
        ("block 0 ok\nblock 1 ok", "block 1 ok\nblock 0 ok", false),
        ("block 0 ok\nblock 1 ok", "block 1 ok\nblock 1 ok", true),
        ("1 2\n3 4", "3 4\n1 2", true),
        ("wrong 0.0", "wrong 0.1", true),
        ("error 1e-07", "error 3e-07", false),
        ("error 1e-07", "error 0.5", true),
        ("x -0.0000", "x 0.0000", false),
        ("sum 1", "sum 0.99999", false),
        ("sum 123456789", "sum 123456788", true),
        ("checksum 12e45678", "checksum 12e45679", true),
        ("checksum 00ab34", "checksum f0ab34", true),
        ("loss 7.1301", "loss nan", true),
        ("result ✓", "result ✗", true),
        ("sum  7\r\n\r\n", "sum 7\n", false),
    ] {
        assert_eq!(differs(&[control, control], got), expected, "{control} and {got}");
    }
    let exact = SameOutput::learn(&["loss 7.1301"; 2], 0.0);
    assert!(exact.difference("loss 7.1300").is_some());
    assert!(SameOutput::learn(&["loss 7.1"; 2], 0.05).difference("loss 7.3").is_none());
}

#[test]
fn the_controls_show_what_varies_and_by_how_much() {
    let controls = [
        "pid 41 at 0x7f10 loss 2.0000\nin /tmp/tmpabc\nPASS",
        "compiling\npid 97 at 0x7f88 loss 2.0040\nin /tmp/tmpxyz\nPASS",
    ];
    let learnt = SameOutput::learn(&controls, TOLERANCE);
    assert_eq!(learnt.varying_fields(), ["at", "pid"].into());
    assert!(learnt.has_varying_lines());
    assert!(!differs(&controls, "PASS\npid 5 at 0x7fff loss 2.0300\nin /tmp/tmpqrs"));
    assert!(differs(&controls, "pid 5 at 0x7fff loss 2.1000\nin /tmp/tmpqrs\nPASS"));
    assert!(differs(&controls, "pid 5 at 0x7fff loss 2.0000\nin /tmp/tmpqrs\nFAIL"));
    assert!(differs(&controls, "pid 5 at 0x7f loss 2.0000\nin /tmp/tmpqrs\nERROR: bad\nPASS"));
    assert!(!differs(&["abc", "xyz"], "qrs") && differs(&["abc", "xyz"], "qrs\nERROR"));
}

#[test]
fn lines_that_the_controls_print_in_different_orders_are_still_compared() {
    let controls = ["rank 0 sum 5\nrank 1 sum 7", "rank 1 sum 7\nrank 0 sum 5"];
    assert!(!differs(&controls, controls[1]) && differs(&controls, "rank 1 sum 7\nrank 0 sum 6"));
}

#[test]
fn trainings_that_drift_apart_are_compared_in_their_first_steps() {
    let log = |losses: [f64; 5]| losses.map(|loss| format!("loss {loss:.4}\n")).concat();
    let controls = [log([7.0, 6.0, 5.0, 4.0, 3.0]), log([7.0, 6.0, 5.0, 4.001, 3.1])];
    let controls = controls.each_ref().map(String::as_str);
    assert!(!differs(&controls, &log([7.0, 6.01, 5.2, 4.5, 2.0])));
    assert!(differs(&controls, &log([99.0, 6.0, 5.0, 4.0, 3.0])));
    assert_eq!(SameOutput::learn(&controls, TOLERANCE).varying_fields(), ["loss"].into());
}

#[test]
fn the_first_line_that_differs_is_quoted() {
    let learnt = SameOutput::learn(&["a\nsum 7\nsum 8\n"; 2], TOLERANCE);
    for (got, number, was, control) in [
        ("a\nsum 7\nsum 9\n", 3, "sum 9", "sum 8"),
        ("a\n", 2, "(nothing)", "sum 7"),
        ("a\nsum 7\nsum 8\nsum 8", 4, "sum 8", "(nothing)"),
        ("b\nsum 6\nsum 8", 1, "b", "a"),
    ] {
        let expected = format!("line {number} was:  {was}\nthe control's: {control}");
        assert_eq!(learnt.difference(got), Some(expected));
    }
    assert_eq!((learnt.compared_lines(), learnt.compared_fields()), (3, 2));
}
