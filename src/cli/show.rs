//! One stored finding as the terminal shows it.

use anyhow::Result;
use serde_json::json;

use super::App;
use crate::corpus::Stored;
use crate::finding::Finding;
use crate::known;
use crate::report::{self, one_line};
use crate::workload::recipe_for;

pub fn marked_title(finding: &Finding) -> String {
    let known = known::library_bug(finding).map(|_| " [known library bug]");
    let muted = finding.muted.as_ref().map(|_| " [muted]");
    one_line(&finding.title()) + known.unwrap_or_default() + muted.unwrap_or_default()
}

pub fn heading(Stored { folder, finding }: &Stored) -> serde_json::Value {
    json!({
        "id": finding.id(),
        "kind": finding.signature.kind,
        "title": finding.title(),
        "path": folder,
        "hits": finding.hits(),
        "rate": finding.minimal.as_ref().map(|minimal| minimal.rate),
        "muted": finding.muted.is_some(),
        "known_library_bug": known::library_bug(finding).is_some(),
    })
}

pub fn show(app: &App, stored: &Stored) -> Result<()> {
    let Stored { folder, finding } = stored;
    let case = finding.case();
    let explanation = report::explain(finding, recipe_for(case, &finding.device).ok().as_ref());
    let mut lines = vec![marked_title(finding) + "\n"];
    let mut row =
        |name: &str, value: String| lines.push(format!("  {name:<12}{}", one_line(&value)));
    row("folder", folder.display().to_string());
    match &finding.program {
        Some(program) => row("command", program.to_string()),
        None => row("case", format!("{}; {}", report::parameters(case), case.conditions)),
    }
    case.plan.stalls.iter().take(4).for_each(|stall| row("stall", stall.to_string()));
    row(
        "rate",
        finding.minimal.as_ref().map_or("not measured".into(), |minimal| minimal.rate.to_string()),
    );
    row("reproducer", finding.reproducer.as_ref().map_or("none".into(), ToString::to_string));
    for sighting in &finding.sightings {
        let on = &sighting.environment;
        row(
            "seen on",
            format!("{} ({}), driver {}; hits: {}", on.gpu, on.uuid, on.driver, sighting.hits),
        );
    }
    lines.extend(explanation.iter().map(|paragraph| format!("\n{paragraph}")));
    let mut result = heading(stored);
    result["explanation"] = json!(explanation);
    result["finding"] = serde_json::to_value(finding)?;
    app.terminal.print(&result, &lines.join("\n"))
}
