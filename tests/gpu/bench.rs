//! `stressd bench`, on a GPU that nothing else uses.

use super::*;

#[test]
#[ignore = "needs a Hopper GPU"]
fn calibration_is_plausible_and_gives_the_same_limits_each_time() {
    let bench = Bench::new();
    for _ in 0..3 {
        let measured = bench.run("bench --gpu 0 --only calibration").exits(0).json();
        let value = |figure: &Value| figure["value"].as_f64().unwrap();
        let figures = |part: &'static str| {
            let named = move |figure: &&Value| figure["name"].as_str().unwrap().contains(part);
            items(&measured["figures"]).iter().filter(named)
        };
        for (part, range) in [
            ("launch to end", 1.0..=200.0),
            ("spread of CTA starts", 0.0..=50_000.0),
            ("step of", 1.0..=1100.0),
            ("one read", 1.0..=1000.0),
            ("power at rest", 40.0..=200.0),
            ("power beside a spin", 40.0..=350.0),
            ("lag of NVML", 50.0..=700.0),
            ("shortest stall", 100.0..=100.0),
            ("beat of a fuse", 1000.0..=1000.0),
        ] {
            let values: Vec<f64> = figures(part).map(value).collect();
            let plausible = !values.is_empty() && values.iter().all(|it| range.contains(it));
            assert!(plausible, "{part}: {measured:#}");
        }
        println!("watts: {:?}", Vec::from_iter(figures("power").chain(figures("lag")).map(value)));
        assert!(figures("nanosleep").count() > 0);
        for sleep in figures("nanosleep") {
            let asked = value(&sleep["baselines"][0]);
            assert!((asked / 4.0..=2.0 * asked + 200.0).contains(&value(sleep)), "{measured:#}");
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn sites_and_checks_cost_little() {
    let groups = "launch-rate,replay-rate,library-rate,rewriting,patching,tma-speed,recovery";
    let measured = Bench::new().run(&format!("bench --gpu 0 --seed 2 --only {groups}"));
    let measured = measured.exits(0).json();
    let figures = items(&measured["figures"]);
    figures.iter().for_each(|figure| println!("{figure}"));
    let ratio = |figure: &Value| {
        figure["value"].as_f64().unwrap() / figure["baselines"][0]["value"].as_f64().unwrap()
    };
    for (part, count, range) in [
        ("with an empty plan", 2, 0.4..1.0),
        ("with no stall", 4, 0.95..1.1),
        ("best tma variant", 2, 0.9..1.2),
    ] {
        let named = figures.iter().filter(|figure| figure["name"].to_string().contains(part));
        assert_eq!(named.map(ratio).filter(|it| range.contains(it)).count(), count, "{part}");
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_second_process_on_the_gpu_causes_no_false_alarm() {
    let measured = Bench::new().run("bench --gpu 0 --seed 1 --only shared-gpu").exits(0).json();
    let [alarms] = items(&measured["figures"]) else { panic!("{measured:#}") };
    println!("{alarms}");
    assert_eq!(alarms["value"], 0.0);
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn a_default_search_keeps_the_gpu_busy_in_little_memory() {
    let bench = Bench::new();
    fs::write(bench.path("stressd.toml"), "corpus = 'corpus'\n").unwrap();
    let running = bench.start("bench --gpu 0 --seed 1 --only default-run");
    // It takes five minutes, which is more than a test waits for a command.
    thread::sleep(Duration::from_secs(120));
    let measured = running.finish().exits(0).json();
    let [memory, busy] = items(&measured["figures"]) else { panic!("{measured:#}") };
    println!("{memory}\n{busy}");
    assert!(memory["value"].as_f64().unwrap() < 100.0);
    assert!(busy["notes"].to_string().contains("cublaslt was searched to the end"));
    // The share depends on the host's CPUs too. One worker alone stays below this with any.
    assert!(busy["value"].as_f64() >= Some(80.0));
}
