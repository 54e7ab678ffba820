use serde_json::{Value, json};

use super::*;
use crate::report::examples::{self, HOSTILE, UUID};

fn reports(finding: &Finding, text: &str) -> [String; 2] {
    let recipe = examples::recipe();
    let context = Context {
        finding,
        recipe: Some(&recipe),
        attachments: &[text.into()],
        repro: Some(text),
        known_bug: Some(text),
    };
    [markdown(&context).unwrap(), html(&context).unwrap()]
}

/// The page is also well-formed XML, so that a test can list its elements.
fn elements(html: &str) -> Vec<String> {
    let page = roxmltree::Document::parse(html.trim_start_matches("<!doctype html>")).unwrap();
    page.descendants().map(|node| node.tag_name().name().to_owned()).collect()
}

#[test]
fn both_reports_hold_the_facts_and_no_full_uuid() {
    for report in reports(&examples::hang(), "// nvcc -arch=sm_90a repro.cu -o repro") {
        for fact in [
            "580.95.05",
            "CUDA_VISIBLE_DEVICES",
            "97 of 100 (95% interval 91.5-99.0%)",
            "nvcc -arch=sm_90a repro.cu -o repro\n./repro",
            "2 different cards",
            "GPU-1b2c3d4e",
            "known library bug",
        ] {
            assert!(report.contains(fact), "{fact} is not in {report}");
        }
        assert!(!report.contains(&UUID[13..]));
    }
}

#[test]
fn each_kind_of_evidence_gets_its_figure() {
    let figures = |finding| reports(&finding, "x")[1].matches("<figure").count();
    assert_eq!(
        [examples::hang(), examples::wrong_result(), examples::fault()].map(figures),
        [2, 1, 0]
    );
}

/// The finding with every value replaced for which it still loads.
fn altered(finding: &Finding, replace: impl Fn(&Value) -> Value) -> Finding {
    fn leaves(value: &Value, path: &str, found: &mut Vec<String>) {
        match value {
            Value::Object(map) => {
                map.iter().for_each(|(key, value)| leaves(value, &format!("{path}/{key}"), found))
            }
            Value::Array(all) => all
                .iter()
                .enumerate()
                .for_each(|(index, value)| leaves(value, &format!("{path}/{index}"), found)),
            _ => found.push(path.into()),
        }
    }
    let (mut json, mut paths) = (json!(finding), Vec::new());
    leaves(&json, "", &mut paths);
    for path in paths {
        let leaf = json.pointer_mut(&path).unwrap();
        let old = std::mem::replace(leaf, replace(leaf));
        if serde::Deserialize::deserialize(&json).map(|_: Finding| ()).is_err() {
            *json.pointer_mut(&path).unwrap() = old;
        }
    }
    serde_json::from_value(json).unwrap()
}

#[test]
fn hostile_text_stays_text() {
    for finding in [examples::hang(), examples::wrong_result(), examples::fault()] {
        let hostile = |leaf: &Value| if leaf.is_string() { json!(HOSTILE) } else { leaf.clone() };
        let finding = altered(&finding, hostile);
        let [markdown, html] = reports(&finding, HOSTILE);
        assert!(!elements(&html).iter().any(|name| name == "script" || name == "img"));
        // Only the listing of the reproducer, within its fence, has the text's own lines.
        assert_eq!(markdown.lines().filter(|line| line.starts_with("# evil")).count(), 1);
        assert!(!markdown.contains('\x1b'));
        assert!(!crate::report::explain(&finding, None).concat().contains(char::is_control));
    }
}

#[test]
fn extreme_numbers_still_give_a_sound_page() {
    let extremes = [0, u16::MAX.into(), u32::MAX.into(), i64::MAX, i64::MIN];
    let rng = std::cell::RefCell::new(fastrand::Rng::with_seed(1));
    for finding in [examples::hang(), examples::wrong_result(), examples::fault()] {
        for _ in 0..3 {
            let extreme = |leaf: &Value| match leaf.is_number() {
                true => json!(rng.borrow_mut().choice(extremes)),
                false => leaf.clone(),
            };
            let [_, html] = reports(&altered(&finding, extreme), "x");
            assert!(elements(&html).contains(&"h1".into()) && !html.contains("NaN\""));
        }
    }
}

#[test]
fn what_would_bury_the_facts_is_folded_or_cut() {
    let mut finding = examples::wrong_result();
    let rate = minimal_rate(&finding);
    let harmless = |index| Variation { change: format!("pad={index}"), rate, is_control: false };
    finding.experiments = (0..20).map(harmless).collect();
    finding.experiments.push(Variation {
        change: "splits=1".into(),
        rate: Rate { hits: 0, trials: 40 },
        is_control: false,
    });
    let variables = &mut finding.sightings[0].environment.variables;
    variables.insert("NVIDIA_REQUIRE_CUDA".into(), "brand=tesla ".repeat(100));
    let [markdown, _] = reports(&finding, "x");
    assert!(markdown.contains("| splits=1 | 0 of 40") && !markdown.contains("| pad=19"));
    assert!(markdown.contains(&format!("pad=19 ({} of {} each)", rate.hits, rate.trials)));
    assert!((1..10).contains(&markdown.matches("brand=tesla").count()));
}
