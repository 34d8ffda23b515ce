//! Tests the files under `deploy/`, against the real Helm, API server, etcd and Prometheus.

mod access;
mod certificates;
mod chart;
mod monitoring;
mod pod;
mod releases;
mod values;

const KSR: &str = env!("CARGO_BIN_EXE_ksr");
