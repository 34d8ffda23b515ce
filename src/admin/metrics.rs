//! Renders a status snapshot as Prometheus metrics.
//!
//! Labels come from the configuration, except the names of the few objects over a limit that the snapshot lists.

use std::sync::atomic::Ordering::Relaxed;

use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, Result, TextEncoder};

use super::state::Admin;
use crate::gateway::{GatewayState, Refusal};
use crate::reflector::contiv_stats;
use crate::status::{Counters, ReflectorStatus, State, Status};

type Reading = fn(&ReflectorStatus) -> f64;

const GAUGES: &[(&str, &str, Reading)] = &[
    ("ksr_objects", "Objects of the cluster that the reflector follows.", |each| each.summary.objects as f64),
    ("ksr_pending_keys", "Keys that wait to be written.", |each| each.summary.pending_keys as f64),
    ("ksr_lag_seconds", "How long the oldest unwritten change has waited.", |each| each.summary.lag_seconds),
    ("ksr_objects_not_stored", "Objects that cannot be converted or are too large.", |each| {
        each.summary.not_stored as f64
    }),
    ("ksr_objects_lossy", "Objects that the contiv schema cannot fully represent.", |each| each.lossy_objects as f64),
    ("ksr_objects_over_limit", "Objects that are refused because of a limit.", |each| each.objects_over_limit as f64),
    ("ksr_key_conflicts", "Keys that are given different values.", |each| each.key_conflicts as f64),
    ("ksr_disputed_keys", "Keys that another writer keeps changing.", |each| each.disputed_keys as f64),
];
const COUNTERS: &[(&str, &str, Reading)] = &[
    ("ksr_resyncs_total", "Complete reads of the reflector's prefix.", |each| each.counters.resyncs as f64),
    ("ksr_drift_total", "Changes by others that ksr had to repair.", |each| each.counters.drift as f64),
];

pub fn commit_seconds() -> Result<HistogramVec> {
    let options =
        HistogramOpts::new("ksr_event_to_commit_seconds", "Time from learning of a change until etcd has it.");
    let buckets = vec![0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];
    HistogramVec::new(options.buckets(buckets), &["reflector"])
}

pub fn all(admin: &Admin) -> Result<String> {
    let status = admin.status();
    let page = Page::default();
    page.0.register(Box::new(admin.commit_seconds.clone()))?;
    #[cfg(target_os = "linux")]
    page.0.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
    page.gauge("ksr_build_info", "Always 1.", &["version"])?.with_label_values(&[status.version]).set(1.0);
    for (name, help, value) in [
        ("ksr_ready", "1 when /readyz passes.", status.ready),
        ("ksr_leader", "1 on the instance that writes.", status.is_leader),
        ("ksr_etcd_up", "1 while etcd answers and takes writes.", status.etcd.connected),
        ("ksr_api_server_up", "1 while the API server answers.", status.api_server.connected),
    ] {
        page.gauge(name, help, &[])?.with_label_values::<&str>(&[]).set(value.into());
    }
    let dropped =
        page.counter("ksr_log_lines_dropped_total", "Log lines dropped because the output was not read in time.", &[])?;
    dropped.with_label_values::<&str>(&[]).inc_by(admin.logging.dropped_lines() as f64);
    let reflectors = || status.reflectors.iter().map(|each| (each.summary.name.as_str(), each));
    for (name, help, read) in GAUGES {
        let gauge = page.gauge(name, help, &["reflector"])?;
        reflectors().for_each(|(label, each)| gauge.with_label_values(&[label]).set(read(each)));
    }
    for (name, help, read) in COUNTERS {
        let counter = page.counter(name, help, &["reflector"])?;
        reflectors().for_each(|(label, each)| counter.with_label_values(&[label]).inc_by(read(each)));
    }
    let states =
        page.gauge("ksr_reflector_state", "1 for the state that the reflector is in.", &["reflector", "state"])?;
    let writes = page.counter("ksr_writes_total", "Keys written.", &["reflector", "operation"])?;
    let errors = page.counter("ksr_errors_total", "Failures, by the stage that failed.", &["reflector", "stage"])?;
    let over_limit = ["reflector", "object", "setting"];
    let costs = page.gauge("ksr_over_limit_cost", "The cost that puts an object over a limit.", &over_limit)?;
    let limits = page.gauge("ksr_over_limit_allowed", "The limit that the object is over.", &over_limit)?;
    for (name, each) in reflectors() {
        for (object, excess) in each.problems.iter().filter_map(|problem| Some((&*problem.object, problem.excess?))) {
            costs.with_label_values(&[name, object, excess.limit.setting]).set(excess.cost as f64);
            limits.with_label_values(&[name, object, excess.limit.setting]).set(excess.allowed as f64);
        }
        for state in State::ALL {
            states.with_label_values(&[name, state.name()]).set((state == each.summary.state).into());
        }
        let Counters { writes: done, write_errors: failed, source_errors, convert_errors, read_errors, .. } =
            each.counters;
        for (operation, count) in [("add", done.add), ("update", done.update), ("delete", done.delete)] {
            writes.with_label_values(&[name, operation]).inc_by(count as f64);
        }
        let write_errors = failed.add + failed.update + failed.delete;
        for (stage, count) in
            [("source", source_errors), ("convert", convert_errors), ("read", read_errors), ("write", write_errors)]
        {
            errors.with_label_values(&[name, stage]).inc_by(count as f64);
        }
    }
    if let Some(gateway) = &admin.gateway {
        add_gateway(&page, gateway)?;
    }
    page.text()
}

fn add_gateway(page: &Page, gateway: &GatewayState) -> Result<()> {
    let ready = page.gauge("ksr_gateway_ready", "1 when /readyz/gateway passes.", &[])?;
    ready.with_label_values::<&str>(&[]).set(gateway.not_ready().is_none().into());
    let connections = page.gauge("ksr_gateway_connections", "Connections of clients with a certificate.", &[])?;
    connections.with_label_values::<&str>(&[]).set(gateway.connections.load(Relaxed) as f64);
    let refusals =
        page.counter("ksr_gateway_refusals_total", "Connections and calls that were refused.", &["reason"])?;
    for refusal in Refusal::ALL {
        refusals.with_label_values(&[refusal.name()]).inc_by(gateway.refusals(refusal) as f64);
    }
    let help = "When the first certificate in the file expires.";
    let expiries = page.gauge("ksr_gateway_certificate_expiry_timestamp_seconds", help, &["file"])?;
    for (file, time) in gateway.expiries.borrow().iter() {
        expiries.with_label_values(&[file.to_string_lossy()]).set(*time as f64);
    }
    Ok(())
}

/// Renders the metrics that contiv-ksr serves at `/stats`.
pub fn contiv_stats(status: &Status) -> Result<String> {
    let page = Page::default();
    for (name, _, read) in contiv_stats::COUNTERS {
        let gauge =
            page.gauge(name, &format!("The reflector's {name} since it started."), &["node", "reflectorType"])?;
        for (kind, _, counters) in contiv_stats::reflectors(status) {
            gauge.with_label_values(&["contiv-ksr", kind]).set(read(counters) as f64);
        }
    }
    page.text()
}

#[derive(Default)]
struct Page(Registry);

impl Page {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        let counter = CounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }

    fn text(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.0.gather())
    }
}
