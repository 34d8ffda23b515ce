//! Logs errors and drift, and remembers the most recent of each for the status page.

use std::collections::VecDeque;
use std::time::SystemTime;

use crate::reflector::{ErrorPolicy, Reflector};
use crate::status::{Excess, Incident};
use crate::text::unix_millis;

const REMEMBERED: usize = 30;

/// Text from outside goes into log fields, which are quoted and escaped, and never into the message.
#[derive(Default)]
pub struct Journal {
    pub errors: VecDeque<Incident>,
    pub drift: VecDeque<Incident>,
    etcd_error: Option<String>,
}

impl Journal {
    pub fn failed(&mut self, reflector: &str, reason: &str) {
        tracing::warn!(reflector, reason, "a reflector is held up");
        remember(&mut self.errors, reflector, reason.to_owned());
    }

    pub fn not_stored(&mut self, reflector: &Reflector, object: &str, reason: &str) {
        let outcome = match reflector.storage.on_error {
            ErrorPolicy::KeepKeys => "keeps its last good value",
            ErrorPolicy::DeleteKeys => "loses its keys",
            ErrorPolicy::FailClosed => "the traffic that it concerns is denied",
        };
        let reflector = &reflector.name;
        tracing::warn!(reflector, object, reason, "an object cannot be stored, and {outcome}");
        remember(&mut self.errors, reflector, format!("{object}: {reason}"));
    }

    pub fn over_limit(&mut self, reflector: &str, object: &str, excess: Excess) {
        let reason = excess.to_string();
        tracing::warn!(reflector, object, reason, "an object is over a limit, and is refused");
        remember(&mut self.errors, reflector, format!("{object}: {reason}"));
    }

    pub fn conflict(&mut self, reflector: &str, reason: &str) {
        tracing::warn!(reflector, reason, "objects give the same key");
        remember(&mut self.errors, reflector, reason.to_owned());
    }

    pub fn drifted(&mut self, reflector: &str, keys: u64, latest: &str) {
        tracing::warn!(reflector, keys, latest, "repairing keys that something else changed");
        let more = if keys > 1 { format!(" and {} more", keys - 1) } else { String::new() };
        remember(&mut self.drift, reflector, format!("{latest}{more}"));
    }

    pub fn etcd_failed(&mut self, reason: &str) {
        if self.etcd_error.as_deref() != Some(reason) {
            tracing::warn!(reason, "not writing to etcd; retrying");
            remember(&mut self.errors, "etcd", reason.to_owned());
            self.etcd_error = Some(reason.to_owned());
        }
    }

    pub fn etcd_recovered(&mut self) {
        self.etcd_error = None;
    }
}

fn remember(incidents: &mut VecDeque<Incident>, source: &str, message: String) {
    incidents.truncate(REMEMBERED - 1);
    incidents.push_front(Incident { unix_ms: unix_millis(SystemTime::now()), source: source.to_owned(), message });
}
