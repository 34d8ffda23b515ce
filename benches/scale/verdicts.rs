//! Measures a packet's verdict, and a snapshot after one change, in both clients. `go/internal/verdicts` is the Go half.

use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use harness::Launch;
use ksr::client::{Direction, View};
use ksr::testing::Store;
use ksr::v1::Protocol;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::outcome::{Outcome, text};
use crate::report::{Figure, KSR, Report, median};
use crate::step::Step;
use crate::trial::Program;
use crate::verdict_inputs::{Layout, NODE, Packet, objects, packets};

const PASSES: usize = 21;
const CHANGES: usize = 2001;
/// Resolving the rules is slow, so only this many verdicts are compared with theirs.
const COMPARED: usize = 2000;

/// The measurement writes these two values to the key in turn.
#[derive(Serialize)]
struct Change {
    name: &'static str,
    key: String,
    values: [String; 2],
}

#[derive(Deserialize)]
struct Timings {
    allowed: usize,
    /// This has the mean of each pass over the packets.
    verdict_nanos: Vec<f64>,
    /// This has all the times for each change.
    snapshot_micros: Vec<Vec<f64>>,
}

pub async fn measure(ksr: &Program, report: &mut Report) {
    for (layout, name) in [(Layout::Spread, "spread"), (Layout::Stacked, "stacked")] {
        eprintln!("{KSR}: {}, {name}", Step::Verdicts);
        report.record(KSR, Step::Verdicts, measure_layout(ksr, layout, name).await);
    }
}

/// The inputs stay in `target/tmp/`, so that another engine can be measured on them.
async fn measure_layout(ksr: &Program, layout: Layout, name: &str) -> Outcome<Vec<Figure>> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("verdicts-{name}"));
    let write = |file, contents: &str| std::fs::write(folder.join(file), contents).map_err(text);
    std::fs::create_dir_all(&folder).map_err(text)?;
    write("objects.json", &objects(layout).to_string())?;
    let launch = Launch::new(&ksr.path).args(&["preview", "--schema=v1", "--resources=firewall", "-o=json", "-f"]);
    let preview = launch.args(&[&folder.join("objects.json").to_string_lossy()]).run().await;
    if preview.code != 0 {
        return Err(format!("ksr preview failed: {}", preview.stderr));
    }
    let packets = packets();
    let changes = changes(&preview.json())?;
    write("preview.json", &preview.stdout)?;
    write(
        "work.json",
        &json!({"node": NODE, "packets": packets, "changes": changes, "passes": PASSES, "repeats": CHANGES})
            .to_string(),
    )?;

    let in_rust = time_rust(&preview.stdout, &packets, &changes).await?;
    let output = Command::new(ksr.path.with_file_name("examples/go-verdicts")).arg(&folder).output().map_err(text)?;
    let in_go: Timings =
        serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into_owned())?;
    if in_go.allowed != in_rust.allowed {
        return Err(format!("Rust allows {} packets, and Go {}", in_rust.allowed, in_go.allowed));
    }
    let mut figures = vec![Figure::count(format!("Policies {name}, packets allowed"), in_rust.allowed)];
    for (language, timings) in [("Rust", in_rust), ("Go", in_go)] {
        let label = format!("Policies {name}, {language}");
        figures.push(Figure::number(format!("{label}, a verdict"), median(timings.verdict_nanos), " ns"));
        for (change, mut micros) in changes.iter().zip(timings.snapshot_micros) {
            micros.sort_by(f64::total_cmp);
            for rank in [50, 99] {
                let label = format!("{label}, a snapshot after a change to {}, p{rank}", change.name);
                figures.push(Figure::number(label, micros[micros.len() * rank / 100], " µs"));
            }
        }
    }
    Ok(figures)
}

/// Returns a change to one of the node's pods, to a policy, and to a member of the set of all pods.
fn changes(preview: &Value) -> Outcome<Vec<Change>> {
    let items = preview["items"].as_array().ok_or("the preview has no items")?;
    let find = |part: &str| {
        let found = items.iter().find(|item| item["key"].as_str().is_some_and(|key| key.contains(part)));
        found.ok_or_else(|| format!("no key has {part}"))
    };
    let policy = find("/policy-0")?;
    let everyone = policy["value"]["policy"]["ingress"][0]["peers"][0]["set"].as_str().ok_or("no set")?;
    let change = |name, item: &Value, pointer, other: Value| {
        let mut changed = item["value"].clone();
        *changed.pointer_mut(pointer).ok_or_else(|| format!("{name} lacks {pointer}"))? = other;
        let key = item["key"].as_str().unwrap_or_default().to_owned();
        Ok(Change { name, key, values: [changed.to_string(), item["value"].to_string()] })
    };
    [
        change("a pod", find(&format!("/nodes/{NODE}/"))?, "/pod/ips/0", json!("10.200.0.1")),
        change("a policy", policy, "/policy/ingress/0/namedPorts/0/name", json!("other")),
        change("a member", find(&format!("/peers/{everyone}/team-"))?, "/member/ips/0", json!("10.200.0.2")),
    ]
    .into_iter()
    .collect()
}

async fn time_rust(preview: &str, packets: &[Packet], changes: &[Change]) -> Outcome<Timings> {
    let store = Store::new();
    store.load_preview(preview).map_err(text)?;
    let mut view = store.client().view().firewall(NODE).start().map_err(text)?;
    let next_snapshot = async |view: &mut View| {
        view.next().await;
        view.state().expect("the store is complete").snapshot()
    };
    let mut snapshot = next_snapshot(&mut view).await;

    let parse = |packet: &Packet| {
        let direction = if packet.is_egress { Direction::Egress } else { Direction::Ingress };
        let protocol = if packet.protocol == "TCP" { Protocol::Tcp } else { Protocol::Udp };
        (packet.local, direction, packet.peer, protocol, packet.port)
    };
    let packets = Vec::from_iter(packets.iter().map(parse));
    for &(local, direction, peer, protocol, port) in &packets[..COMPARED] {
        let firewall = snapshot.firewall();
        let pod = &firewall.pod_at(local).ok_or("a pod is missing")?.name;
        if firewall.allows_packet(local, direction, peer, protocol, port)
            != firewall.allows(pod, direction, peer, protocol, port)
        {
            return Err(format!("the verdict for {pod} and {peer} on port {port} is wrong"));
        }
    }
    let mut timings = Timings { allowed: 0, verdict_nanos: Vec::new(), snapshot_micros: Vec::new() };
    for _ in 0..PASSES {
        let started = Instant::now();
        timings.allowed = 0;
        for &(local, direction, peer, protocol, port) in black_box(&packets) {
            timings.allowed += usize::from(snapshot.firewall().allows_packet(local, direction, peer, protocol, port));
        }
        timings.verdict_nanos.push(started.elapsed().as_secs_f64() * 1e9 / packets.len() as f64);
    }
    for Change { key, values, .. } in changes {
        let mut micros = Vec::new();
        for value in values.iter().cycle().take(CHANGES) {
            store.set_key(key, Some(value.as_bytes()));
            // The last snapshot is still in use while the view applies the change.
            let started = Instant::now();
            snapshot = next_snapshot(&mut view).await;
            micros.push(started.elapsed().as_secs_f64() * 1e6);
        }
        timings.snapshot_micros.push(micros);
    }
    black_box(snapshot);
    Ok(timings)
}
