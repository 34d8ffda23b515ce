//! Runs the follower through the seeded histories, and checks each state that it delivers. `go/histories_test.go` makes
//! the same checks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::model::{History, Model, START_UNIX_MS};
use super::{Mailbox, Mirror, Update, follow};
use crate::client::log::Log;
use crate::client::scope::{Links, Scope};
use crate::etcd::KeyRange;
use crate::keyspace::ClusterPrefix;
use crate::text::unix_millis;

/// This is what an agent holds.
struct Agent<'a> {
    history: &'a History,
    values: BTreeMap<String, String>,
    /// For each key, this is the index of the latest of its versions in the cluster that the agent has been shown.
    shown: BTreeMap<String, usize>,
    is_current: bool,
    updated: i64,
    stale_since: i64,
    current_until: i64,
}

fn named_set(value: &str) -> Option<&str> {
    Some(value.split_once(' ')?.1)
}

impl Agent<'_> {
    fn follows(&self, key: &str) -> bool {
        key.starts_with("/o/")
            || self.values.values().filter_map(|value| named_set(value)).any(|set| key.starts_with(set))
    }

    /// Returns the time of the first change in the cluster that the agent lacks.
    fn first_missed(&self, now: i64) -> i64 {
        let first_missed = |(key, versions): (&String, &Vec<(i64, Option<String>)>)| {
            let held = versions.iter().rposition(|(at, value)| *at <= now && value.as_ref() == self.values.get(key));
            versions.get(held.unwrap() + 1).map_or(i64::MAX, |(at, _)| *at)
        };
        self.history.cluster.iter().filter(|(key, _)| self.follows(key)).map(first_missed).min().unwrap_or(i64::MAX)
    }

    fn check_age(&self, now: i64) {
        // Behind the proxy, a poll can overtake the events of a member that has just caught up.
        if self.history.proxy && now < self.updated + 1500 {
            return;
        }
        let age = now - self.first_missed(now).min(now);
        assert!(!self.is_current || age <= self.history.oldest_current, "at {now}, a state {age} ms old is current");
    }

    fn apply(&mut self, update: Update, now: i64) {
        self.check_age(now);
        if self.is_current {
            self.stale_since = now;
        }
        let missed = self.history.recoveries.iter().find(|(from, by)| self.stale_since < *from && *by < now);
        assert!(missed.is_none(), "it was not current within {missed:?}");
        let is_steady = self.history.steady.iter().any(|(from, until)| (*from..*until).contains(&now));
        assert!(!is_steady || update.staleness.is_none(), "at {now}, it is needlessly stale");
        let mut deleted = Vec::new();
        for (key, value) in update.delta.into_edits() {
            let key = String::from_utf8(key).unwrap();
            let Some(value) = value.map(|value| String::from_utf8(value).unwrap()) else {
                deleted.extend(self.values.remove(&key).map(|_| key));
                continue;
            };
            let index = self.history.cluster[&key].iter().position(|(_, each)| each.as_ref() == Some(&value)).unwrap();
            assert!(self.shown.insert(key.clone(), index) <= Some(index), "at {now}, {key} went back to {value}");
            self.values.insert(key, value);
        }
        for key in deleted {
            if self.follows(&key) {
                let mut versions = self.history.cluster[&key].iter().enumerate().skip(self.shown[&key]);
                let delete = versions.find(|(_, (at, value))| *at <= now && value.is_none());
                self.shown
                    .insert(key.clone(), delete.unwrap_or_else(|| panic!("at {now}, {key} was falsely deleted")).0);
            }
        }
        assert!(self.values.keys().all(|key| self.follows(key)), "at {now}, a set is left over");
        self.is_current = update.staleness.is_none();
        self.updated = now;
        self.check_age(now);
        if let (Some(time), Some(offset)) = (update.current_until, self.history.clock_offset) {
            self.current_until = unix_millis(time) - START_UNIX_MS - offset;
        }
        if self.is_current && !self.history.proxy {
            assert!(self.current_until < self.first_missed(now), "at {now}, it is not current until the time it says");
            assert!(self.equals_a_store(update.revision.unwrap()), "at {now}, the state is not that of its revision");
        }
    }

    fn equals_a_store(&self, revision: i64) -> bool {
        self.history.stores.iter().any(|store| {
            let text = |bytes| String::from_utf8(bytes).unwrap();
            let stored = store.changes(b"/o/", b"/t", 0, revision).into_iter();
            let stored = stored.filter_map(|record| Some((text(record.key), text(record.value?))));
            stored.filter(|(key, _)| self.follows(key)).eq(self.values.clone())
        })
    }
}

async fn run_reader(model: Model<'_>, seed: u64) {
    let history = model.history;
    let cluster_prefix = ClusterPrefix::v1("/ksr", "default").unwrap();
    let find = |_: &str, _: &[u8], value: &[u8]| {
        Vec::from_iter(named_set(str::from_utf8(value).unwrap()).map(|set| KeyRange::Prefix(set.to_owned())))
    };
    let scope = Scope::new(KeyRange::Prefix("/o/".to_owned()), [(cluster_prefix.clone(), "pods".to_owned())]);
    let scopes = vec![Scope { links: Some(Links { prefix: "/s/".to_owned(), find }), ..scope }];
    let mailbox = Mailbox::new(Log::Nothing, None);
    let mut agent = Agent {
        history,
        values: BTreeMap::new(),
        shown: BTreeMap::new(),
        is_current: false,
        updated: 0,
        stale_since: 0,
        current_until: 0,
    };
    let end = model.started + Duration::from_millis(history.end as u64);
    let read = async {
        while let Ok(update) = timeout_at(end, poll_fn(|context| mailbox.poll_update(context))).await {
            agent.apply(update, model.time());
        }
    };
    tokio::select! {
        biased;
        () = read => {}
        never = follow(&model, &cluster_prefix, Mirror::new(scopes), &mailbox, seed) => match never {},
    }
    assert!(agent.is_current && agent.first_missed(history.end) == i64::MAX, "it has not recovered");
    // The cluster has been idle for longer than this.
    assert!(history.clock_offset.is_none() || agent.current_until > history.end - 25_000, "its time has stopped");
}

#[tokio::test(start_paused = true)]
async fn no_history_shows_a_false_delete_an_older_value_or_an_old_state_as_current() {
    for (seed, history) in harness::histories::all().enumerate() {
        let history: History = serde_json::from_value(history).unwrap();
        // The output is shown only if the test fails, and its last line then names the history.
        println!("{}", history.name);
        let model = Model { history: &history, started: Instant::now(), requests: &RefCell::default() };
        join_all((0..history.readers).map(|reader| run_reader(model, seed as u64 + reader))).await;
        for budget in &history.budgets {
            let requests = model.requests.borrow();
            let times = requests.get(&*budget.kind).expect("no request is of the budget's kind");
            let sent = times.iter().filter(|time| (budget.from..budget.until).contains(time)).count();
            assert!(sent <= budget.most, "{sent} requests exceed {budget:?}");
        }
    }
}
