//! The daemon from outside: metrics, the page, `stressd status` and the command for new findings.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::browser::Browser;
use crate::common::{Signal, manual_line};
use crate::fake_nvml::recorded;
use crate::service::{Service, finding_folders, nvml_for, sandbox};

const MARKUP: &str = "<img src=x id=injected>";

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs Chromium and promtool")]
fn a_finding_shows_in_the_metrics_the_page_and_the_terminal_until_it_is_muted() {
    let sandbox = sandbox("hang", "phase-lap");
    sandbox.set("daemon.on_finding", json!(["sh", "-c", "cat > ticket.new; mv ticket.new ticket"]));
    let nvml = nvml_for(&sandbox);
    nvml.play(0, &recorded("hang_one_cta"));
    nvml.raise_xid(0, 13);
    let mut service = Service::with_nvml(&sandbox, &nvml);
    service.running.wait_for("a ticket", |_| sandbox.path("ticket").exists());
    let ticket: Value = serde_json::from_str(&sandbox.read("ticket")).unwrap();
    let (id, folder) = (ticket["id"].as_str().unwrap(), &finding_folders(&sandbox)[0]);
    assert_eq!((&ticket["kind"], &ticket["path"]), (&json!("hang"), &json!(folder)));
    assert!(ticket["finding"]["minimal"]["case"].is_object());
    service.wait_for("coverage", |status| {
        let stalled = status["gpus"][0]["coverage"][0]["sites_stalled"].as_u64();
        stalled > Some(0) && status["findings"][0]["id"] == id
    });

    let metrics = File::open(sandbox.write("metrics", service.get("/metrics").1)).unwrap();
    let checked = Command::new("promtool").args(["check", "metrics"]).stdin(metrics).output();
    assert!(checked.as_ref().is_ok_and(|checked| checked.status.success()), "{checked:?}");
    assert_eq!(service.metric("stressd_findings", "kind=\"hang\""), 1.0);
    assert_eq!(service.metric("stressd_findings", "kind=\"fault\""), 0.0);
    assert_eq!(service.metric("stressd_gpu_temperature_celsius", ""), 40.0);
    assert!(service.metric("stressd_trials_total", &sandbox.gpu_uuids()[0]) > 100.0);
    assert!(service.metric("stressd_coverage_sites_stalled", "phase-lap") > 0.0);

    sandbox.set("daemon.gpus", json!(MARKUP));
    service.running.signal(Signal::SIGHUP);
    service.wait_for("the refusal", |status| status["reload_error"].is_string());
    let browser = Browser::start(&sandbox);
    browser.open(&service.address, "/");
    let page = browser.eval("document.body.innerHTML").as_str().unwrap().to_owned();
    let link = format!("findings/{id}");
    for shown in ["Fake H100", ">testing<", "class=\"busy\" d=\"M", "Xid 13", "&lt;img", &link] {
        assert!(page.contains(shown) && !page.contains("<img"), "{shown}\n{page}");
    }
    browser.open(&service.address, &format!("/{link}"));
    assert!(browser.texts("h1")[0].starts_with("Hang in phase-lap"));
    assert!(folder.join("dump.nvcudmp").exists());
    for route in ["/dump.nvcudmp", "%2Fdump.nvcudmp", "/../../stressd.toml"] {
        assert_eq!(service.get(&format!("/{link}{route}")).0, 404);
    }
    let posted = minreq::post(format!("http://{}/{link}", service.address)).send().unwrap();
    assert_eq!(posted.status_code, 405);

    let status = format!("status --listen {}", service.address);
    sandbox.run(&status).exits(1).prints("testing: searching").prints("Hang in phase-lap");
    sandbox.run(&format!("corpus mute {id}")).exits(0);
    service.wait_for("the muting", |status| status["findings"][0]["muted"] == true);
    assert_eq!(service.metric("stressd_failing_findings", "hang"), 0.0);
    assert_eq!(sandbox.run(&format!("{status} --json")).exits(0).json()["phase"], "running");
    service.stop().exits(0);
}

#[test]
fn a_command_that_fails_is_counted_and_tried_again_at_a_reload() {
    let sandbox = sandbox("wrong", "refill-race");
    sandbox.set("daemon.on_finding", json!(["sh", "-c", "cat > tickets/one"]));
    let mut service = Service::start(&sandbox);
    service.wait_for("the failure", |status| status["hook_failures"] == 1);
    service.wait_for_more_trials(0);
    fs::create_dir(sandbox.path("tickets")).unwrap();
    service.running.signal(Signal::SIGHUP);
    service.running.wait_for("the ticket", |_| sandbox.path("tickets/one").exists());
    service.stop().logs("`daemon.on_finding` failed");
    assert!(sandbox.read("tickets/one").contains("\"kind\":\"wrong-result\""));
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs jq and curl")]
fn the_manuals_command_posts_a_findings_title() {
    let sandbox = sandbox("wrong", "refill-race");
    let line = manual_line("service.md", "on_finding = ");
    sandbox.set("daemon.on_finding", line.split_once(" = ").unwrap().1);
    let chat = TcpListener::bind("127.0.0.1:0").unwrap();
    chat.set_nonblocking(true).unwrap();
    let mut daemon = sandbox.command("daemon");
    daemon.env("CHAT_WEBHOOK", chat.local_addr().unwrap().to_string()).env("no_proxy", "*");
    let (mut service, mut posted) = (Service::of(&mut daemon), None);
    service.running.wait_for("a message", |_| {
        posted = posted.take().or_else(|| chat.accept().ok());
        posted.is_some()
    });
    let mut lines = BufReader::new(posted.unwrap().0).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "POST / HTTP/1.1");
    let text = lines.find(|line| line.contains("\"text\"")).unwrap();
    assert!(text.contains("Wrong result in refill-race"), "{text}");
}

#[test]
fn a_taken_port_and_an_absent_daemon_are_named() {
    let sandbox = sandbox("none", "phase-lap");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    sandbox.run(&format!("daemon --listen {address}")).exits(3).logs("cannot listen on");
    sandbox.run(&format!("status --listen {address}")).exits(3).logs("no stressd daemon answers");
}
