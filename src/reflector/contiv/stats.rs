//! Reports the counters under the names that contiv-ksr uses, in `/stats` and in the key `status/gauges`.

use serde_json::{Map, Value};

use crate::keyspace::contiv::GAUGES;
use crate::reflector::hooks::StatusReport;
use crate::status::{Counters, Status};

pub const REPORT: StatusReport = StatusReport { key: GAUGES, value: gauges };

/// Each row has a reflector, its `reflectorType` in `/stats`, and its field in `status/gauges`.
const REFLECTORS: [(&str, &str, &str); 7] = [
    ("contiv/endpoints", "Endpoints", "endpointsStats"),
    ("contiv/namespaces", "Namespace", "namespaceStats"),
    ("contiv/networkpolicies", "NetworkPolicy", "policyStats"),
    ("contiv/nodes", "Node", "nodeStats"),
    ("contiv/pods", "Pod", "podStats"),
    ("contiv/services", "Service", "serviceStats"),
    ("contiv/sfc-pods", "SfcPod", "sfcPodStats"),
];

type Counter = (&'static str, &'static str, fn(&Counters) -> u64);

/// Each row has a counter's name in `/stats`, its field in `status/gauges`, and how to read it.
pub const COUNTERS: [Counter; 9] = [
    ("adds", "Adds", |counters| counters.writes.add),
    ("updates", "Updates", |counters| counters.writes.update),
    ("deletes", "Deletes", |counters| counters.writes.delete),
    ("resyncs", "Resyncs", |counters| counters.resyncs),
    ("addErrors", "AddErrors", |counters| counters.write_errors.add),
    ("updateErrors", "UpdErrors", |counters| counters.write_errors.update),
    ("deleteErrors", "DelErrors", |counters| counters.write_errors.delete),
    ("argErrors", "ArgErrors", |counters| counters.convert_errors),
    ("resyncErrors", "ResErrors", |counters| counters.read_errors + counters.source_errors),
];

/// Returns the counters of each running contiv reflector, with its `reflectorType` and its field.
pub fn reflectors(status: &Status) -> impl Iterator<Item = (&'static str, &'static str, &Counters)> {
    REFLECTORS.into_iter().filter_map(|(name, kind, field)| {
        Some((kind, field, &status.reflectors.iter().find(|each| each.summary.name == name)?.counters))
    })
}

/// Encodes `contiv.Stats` as proto3 JSON, which writes 64-bit numbers as strings and leaves out zeros.
fn gauges(status: &Status) -> Vec<u8> {
    let mut gauges = Map::new();
    for (_, field, counters) in reflectors(status) {
        let values = COUNTERS.into_iter().map(|(_, name, read)| (name, read(counters))).filter(|(_, value)| *value > 0);
        gauges.insert(field.to_owned(), values.map(|(name, value)| (name, value.to_string())).collect());
    }
    Value::Object(gauges).to_string().into()
}
