//! Writes the metrics of an agent's views in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::applied::Applied;
use super::follower::{Mailbox, Status};
use super::staleness::Stale;
use crate::text::unix_millis;

const REASONS: [&str; 6] = ["behind", "disconnected", "incomplete", "no_reflector", "saved", "unknown_cluster"];

/// This has the metrics of the views that were given it with [`ViewBuilder::metrics`](super::ViewBuilder::metrics).
///
/// `to_string` returns them in Prometheus's text format. Serve that text, or append it to your own metrics. Clones
/// share their views.
#[derive(Clone, Debug, Default)]
pub struct Metrics(Arc<Mutex<BTreeMap<String, Weak<Instruments>>>>);

/// A view owns its instruments, so its metrics end when it is dropped.
#[derive(Debug)]
pub struct Instruments {
    pub mailbox: Arc<Mailbox>,
    pub applied: Applied,
}

struct Reading {
    label: String,
    status: Status,
    applied_until_ms: i64,
}

impl Metrics {
    pub(super) fn register(&self, name: &str, instruments: &Arc<Instruments>) -> Result<(), String> {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:".contains(&byte)) {
            return Err(format!("{name:?} cannot name a view's metrics; use letters, digits and any of - _ . / :"));
        }
        let mut views = self.lock();
        views.retain(|_, view| view.strong_count() > 0);
        if views.contains_key(name) {
            return Err(format!("the metrics already have a view called {name:?}; give each view its own name"));
        }
        views.insert(name.to_owned(), Arc::downgrade(instruments));
        Ok(())
    }

    fn read(&self) -> Vec<Reading> {
        let read = |(name, view): (&String, &Weak<Instruments>)| {
            let view = view.upgrade()?;
            let applied_until_ms = view.applied.until().map_or(0, unix_millis);
            Some(Reading { label: format!("view=\"{name}\""), status: view.mailbox.status(), applied_until_ms })
        };
        self.lock().iter().filter_map(read).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Weak<Instruments>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let views = self.read();
        let name = "ksr_client_applied_until_timestamp_seconds";
        describe(out, name, "gauge", "The agent has applied every change that ksr had received by this time.")?;
        for Reading { label, applied_until_ms, .. } in &views {
            writeln!(out, "{name}{{{label}}} {}.{:03}", applied_until_ms / 1000, applied_until_ms % 1000)?;
        }
        let name = "ksr_client_stale";
        describe(out, name, "gauge", "Whether the view is stale for this reason.")?;
        for Reading { label, status, .. } in &views {
            for reason in REASONS {
                let applies = status.stale.as_ref().is_some_and(|stale| reason_label(stale) == reason);
                writeln!(out, "{name}{{{label},reason=\"{reason}\"}} {}", u8::from(applies))?;
            }
        }
        let name = "ksr_client_reconnects_total";
        describe(out, name, "counter", "The view's connections to etcd after its first.")?;
        for Reading { label, status, .. } in &views {
            writeln!(out, "{name}{{{label}}} {}", status.reconnects)?;
        }
        let name = "ksr_client_full_reads_total";
        describe(out, name, "counter", "How often the view has begun to read all its keys.")?;
        for Reading { label, status, .. } in &views {
            writeln!(out, "{name}{{{label}}} {}", status.full_reads)?;
        }
        Ok(())
    }
}

fn describe(out: &mut fmt::Formatter, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")
}

fn reason_label(stale: &Stale) -> &'static str {
    match stale {
        Stale::Behind => "behind",
        Stale::Disconnected(_) => "disconnected",
        Stale::Incomplete => "incomplete",
        Stale::NoReflector => "no_reflector",
        Stale::Saved { .. } => "saved",
        Stale::UnknownCluster { .. } => "unknown_cluster",
    }
}
