//! Watches all of etcd with a stock client: no key may go backwards, and no live key may vanish.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use harness::etcd_client::{Client, Error, Event, EventType, WatchOptions};
use tokio::task::JoinHandle;

use crate::kinds::{KINDS, stamp_in};

/// The soak itself spoils and deletes this object's keys.
pub const VICTIM: &str = "victim";

/// This holds, for each key, the stamps at which the deletion of its object was requested.
#[derive(Clone, Default)]
pub struct Deletes(Arc<Mutex<HashMap<String, Vec<u64>>>>);

impl Deletes {
    pub fn announce(&self, keys: Vec<String>, stamp: u64) {
        let mut deletes = self.0.lock().unwrap();
        keys.into_iter().for_each(|key| deletes.entry(key).or_default().push(stamp));
    }

    pub fn first_since(&self, key: &str, stamp: u64) -> Option<u64> {
        self.0.lock().unwrap().get(key)?.iter().copied().find(|at| *at >= stamp)
    }
}

#[derive(Default)]
struct Findings {
    events: usize,
    violations: Vec<String>,
}

pub struct Observer {
    endpoint: String,
    deletes: Deletes,
    findings: Arc<Mutex<Findings>>,
    task: Option<JoinHandle<()>>,
}

impl Observer {
    pub fn new(endpoint: String) -> Self {
        Self { endpoint, deletes: Deletes::default(), findings: Arc::default(), task: None }
    }

    pub fn deletes(&self) -> Deletes {
        self.deletes.clone()
    }

    /// Forgets everything and watches from the first revision. This happens at the start, and after each wipe.
    pub fn watch_afresh(&mut self) {
        let prefixes = KINDS.iter().flat_map(|kind| kind.prefixes()).collect();
        let deletes = self.deletes();
        let findings = self.findings.clone();
        let endpoint = self.endpoint.clone();
        let mut history = History { prefixes, stamps: HashMap::new(), revision: 0, deletes, findings };
        let task = tokio::spawn(async move {
            loop {
                // The watch fails while etcd is down, and then resumes where it stopped.
                let _ = history.follow(&endpoint).await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        self.task.replace(task).inspect(JoinHandle::abort);
    }

    /// Returns the number of events checked, and the violations.
    pub fn finish(&self) -> (usize, Vec<String>) {
        let mut findings = self.findings.lock().unwrap();
        if findings.events == 0 || self.task.as_ref().is_none_or(JoinHandle::is_finished) {
            findings.violations.push("the observer was not watching".to_owned());
        }
        (findings.events, findings.violations.clone())
    }
}

struct History {
    prefixes: Vec<String>,
    stamps: HashMap<String, u64>,
    revision: i64,
    deletes: Deletes,
    findings: Arc<Mutex<Findings>>,
}

impl History {
    async fn follow(&mut self, endpoint: &str) -> Result<(), Error> {
        let client = Client::connect([endpoint], None).await?;
        let options = WatchOptions::new().with_prefix().with_start_revision(self.revision + 1);
        let mut watch = client.watch_client().max_decoding_message_size(usize::MAX).watch("/", Some(options)).await?;
        while let Some(reply) = watch.message().await? {
            reply.events().iter().for_each(|event| self.check(event));
        }
        Ok(())
    }

    fn check(&mut self, event: &Event) {
        let kv = event.kv().unwrap();
        let key = String::from_utf8_lossy(kv.key()).into_owned();
        self.revision = kv.mod_revision();
        if key.contains(VICTIM) || !self.prefixes.iter().any(|prefix| key.starts_with(prefix)) {
            return;
        }
        let before = self.stamps.get(&key).copied().unwrap_or(0);
        let after = match event.event_type() {
            EventType::Put => Some(stamp_in(kv.value())).filter(|after| *after >= before).ok_or("went backwards"),
            EventType::Delete => self.deletes.first_since(&key, before).ok_or("vanished while its object lived"),
        };
        let mut findings = self.findings.lock().unwrap();
        findings.events += 1;
        match after {
            Ok(after) => drop(self.stamps.insert(key, after)),
            Err(how) => {
                findings.violations.push(format!("{key} {how}, from stamp {before}, at revision {}", self.revision))
            }
        }
    }
}
