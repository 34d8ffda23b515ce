//! Renders the HTML status page. The page has no script and loads nothing else, and maud escapes every value in it.

use std::time::{Duration, SystemTime};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::status::{Incident, Link, ProblemKind, ReflectorStatus, State, Status};
use crate::text::{printable, unix_millis};

pub fn render(status: &Status) -> String {
    let not_stored: usize = status.reflectors.iter().map(|each| each.summary.not_stored).sum();
    let (tone, verdict) = match (status.not_ready.is_empty(), status.is_leader) {
        (false, _) => ("bad", "not ready".to_owned()),
        (true, false) => ("good", "standing by".to_owned()),
        (true, true) if not_stored > 0 => ("busy", format!("in sync, {not_stored} not stored")),
        (true, true) => ("good", "in sync".to_owned()),
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="5";
                title { "ksr: " (verdict) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "ksr" }
                    (badge(tone, &verdict))
                    span.dim { (status.identity) " · version " (status.version) " · up " (age(status.started_unix_ms)) }
                    nav { a href="status" { "JSON" } a href="metrics" { "Metrics" } }
                }
                @if !status.not_ready.is_empty() {
                    ul { @for line in &status.not_ready { li.long { (printable(line)) } } }
                }
                h2 { "Connections" }
                table.links {
                    (link("API server", &status.api_server))
                    (link("etcd", &status.etcd))
                    tr { th { "Leader" } td { (leader(status)) } }
                }
                h2 { "Reflectors" }
                div.scroll { (reflectors(&status.reflectors)) }
                h2 { "Objects that need attention" }
                (problems(&status.reflectors))
                h2 { "Recent errors" }
                (incidents(&status.recent_errors))
                h2 { "Repaired drift" }
                (incidents(&status.recent_drift))
            }
        }
    };
    page.into_string()
}

fn badge(tone: &str, text: &str) -> Markup {
    html! { span.badge.(tone) { (text) } }
}

fn leader(status: &Status) -> String {
    match &status.leader {
        _ if status.is_leader => "this instance".to_owned(),
        Some(leader) => printable(leader),
        None => "not known".to_owned(),
    }
}

fn link(name: &str, link: &Link) -> Markup {
    html! {
        tr {
            th { (name) }
            td.long {
                @if link.connected { (badge("good", "connected")) } @else { (badge("bad", "not connected")) }
                " " (link.address)
                @if let Some(error) = &link.error { div { (printable(error)) } }
            }
        }
    }
}

fn reflectors(reflectors: &[ReflectorStatus]) -> Markup {
    html! {
        table {
            thead { tr {
                th { "Name" } th { "State" } th { "Prefix" }
                @for heading in ["Objects", "Pending", "Lag", "Writes", "Drift"] { th.number { (heading) } }
            } }
            @for each in reflectors {
                @let summary = &each.summary;
                @let writes = each.counters.writes;
                @let tone = match summary.state {
                    State::Synced | State::Listed => "good",
                    State::Failed => "bad",
                    _ => "busy",
                };
                tr {
                    td.short { (summary.name) }
                    td { (badge(tone, summary.state.name())) }
                    td { span.dim { (each.prefix) } @if let Some(reason) = &summary.reason { div { (printable(reason)) } } }
                    td.number { (summary.objects) }
                    td.number { (summary.pending_keys) }
                    td.number.short { (format!("{:.1} s", summary.lag_seconds)) }
                    td.number { (writes.add + writes.update + writes.delete) }
                    td.number { (each.counters.drift) }
                }
            }
        }
    }
}

fn problems(reflectors: &[ReflectorStatus]) -> Markup {
    let rows = reflectors.iter().flat_map(|each| {
        each.problems.iter().map(|problem| {
            let (tone, kind) = match problem.kind {
                ProblemKind::NotStored => ("bad", "not stored"),
                ProblemKind::OverLimit => ("bad", "over a limit"),
                ProblemKind::Conflict => ("busy", "conflict"),
                ProblemKind::Lossy => ("busy", "lossy"),
            };
            html! {
                td.short { (each.summary.name) }
                td { (badge(tone, kind)) }
                td { (printable(&problem.object)) }
                td.long { (printable(&problem.reason)) }
            }
        })
    });
    table(rows.collect())
}

fn incidents(incidents: &[Incident]) -> Markup {
    let row = |incident: &Incident| {
        html! {
            td.short.dim { (age(incident.unix_ms)) " ago" }
            td.short { (incident.source) }
            td.long { (printable(&incident.message)) }
        }
    };
    table(incidents.iter().map(row).collect())
}

fn table(rows: Vec<Markup>) -> Markup {
    html! { @if rows.is_empty() { p.dim { "None." } } @else { table { @for row in rows { tr { (row) } } } } }
}

fn age(unix_ms: i64) -> String {
    let seconds = (unix_millis(SystemTime::now()) - unix_ms).max(0) as u64 / 1000;
    let text = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
