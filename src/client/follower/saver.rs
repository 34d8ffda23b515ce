//! Starts a mirror from a view's file, and saves each later state there at a limited rate.
//!
//! The file has the mirror's revision and markers too. To the follower, a restart is therefore a long disconnect: it
//! resumes on the same store, and trusts another only after ksr has vouched for it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use imbl::OrdMap;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::delta::Delta;
use super::markers::time_of;
use super::mirror::Mirror;
use super::state_file::StateFile;
use crate::client::log::Log;
use crate::etcd::{KeyRange, Record, Route};
use crate::messages::saved::{KeyValue, State};
use crate::text::unix_millis;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A large state is saved less often, which bounds the wear on the disk.
const PAUSE_PER_MIB: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// A state that does not change is saved this often, so that the file's age and revision stay recent.
const REFRESH_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Saver {
    file: StateFile,
    latest: watch::Sender<Latest>,
}

#[derive(Clone, Debug)]
struct Latest {
    /// This lacks the keys, which are in a map that is cheap to clone.
    state: State,
    keys: OrdMap<Arc<[u8]>, (Arc<[u8]>, i64)>,
    /// This is when the state last became worth saving.
    due: Option<Instant>,
    is_disconnected: bool,
}

/// This says how old the state from a file is.
pub struct Restored {
    pub last_current: SystemTime,
    pub current_until: Option<SystemTime>,
}

impl Saver {
    /// Also fills the mirror from the file, if the file has a state of the mirror's scopes.
    pub fn open(path: &Path, mirror: &mut Mirror, log: Log) -> Result<(Self, Option<Restored>), String> {
        let file = StateFile::open(path)?;
        let scope = describe_scope(mirror);
        let saved = file.read(&scope).unwrap_or_else(|why| {
            let kept = file.set_aside().map(|other| format!(", and is now {}", other.display())).unwrap_or_default();
            log.warn(&format!("the file {} is ignored because {why}{kept}", path.display()));
            None
        });
        let restored = saved.map(|state| restore(state, mirror));
        let state = State {
            scope,
            last_current_unix_ms: unix_millis(restored.as_ref().map_or_else(SystemTime::now, |each| each.last_current)),
            current_until_unix_ms: restored.as_ref().and_then(|each| each.current_until).map_or(0, unix_millis),
            ..State::default()
        };
        let mut latest = Latest { state, keys: OrdMap::new(), due: None, is_disconnected: false };
        latest.apply(&mirror.delta);
        Ok((Self { file, latest: watch::Sender::new(latest) }, restored))
    }

    /// Takes in the state that the mirror is about to deliver, with its difference from the last one.
    pub fn record(&self, delta: &Delta, mirror: &Mirror, is_current: bool, current_until: Option<SystemTime>) {
        self.latest.send_modify(|latest| {
            latest.apply(delta);
            let state = &mut latest.state;
            state.revision = mirror.revision;
            state.via_proxy = mirror.route == Route::Proxy;
            state.markers = mirror.markers.records().filter_map(to_saved).collect();
            state.current_until_unix_ms = current_until.map_or(state.current_until_unix_ms, unix_millis);
            if is_current {
                state.last_current_unix_ms = unix_millis(SystemTime::now());
            }
            if !delta.is_empty() || latest.due.is_none_or(|due| due.elapsed() >= REFRESH_EVERY) {
                latest.due = Some(Instant::now());
            }
            latest.is_disconnected = false;
        });
    }

    /// Shortens the pause before the next save, because the file matters most while etcd is gone.
    pub fn hurry(&self) {
        self.latest.send_modify(|latest| latest.is_disconnected = true);
    }

    pub async fn run(&self, log: Log) -> Infallible {
        let mut changes = self.latest.subscribe();
        let mut saved = None;
        let mut has_failed = false;
        loop {
            drop(changes.wait_for(|latest| latest.due != saved).await);
            let latest = changes.borrow().clone();
            let due = latest.due;
            let file = self.file.clone();
            let outcome = tokio::task::spawn_blocking(move || file.write(&latest.into_state())).await;
            match outcome.map_err(std::io::Error::other).flatten() {
                Ok(bytes) => {
                    saved = due;
                    has_failed = false;
                    sleep(SHORTEST_PAUSE).await;
                    let rest = PAUSE_PER_MIB.mul_f64(bytes as f64 / f64::from(1 << 20));
                    let disconnect = changes.wait_for(|latest| latest.is_disconnected);
                    drop(timeout(rest.min(LONGEST_PAUSE - SHORTEST_PAUSE), disconnect).await);
                }
                Err(error) => {
                    if !std::mem::replace(&mut has_failed, true) {
                        log.warn(&format!("cannot save the state in {}: {error}", self.file.path.display()));
                    }
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }
}

impl Latest {
    fn apply(&mut self, delta: &Delta) {
        for (key, put) in delta.iter() {
            match put {
                Some((value, revision)) => self.keys.insert(key.into(), (value.into(), revision)),
                None => self.keys.remove(key),
            };
        }
    }

    fn into_state(self) -> State {
        let mut state = self.state;
        for (key, (value, revision)) in &self.keys {
            state.keys.push(KeyValue { key: key.to_vec(), value: value.to_vec(), mod_revision: *revision, lease: 0 });
        }
        state
    }
}

fn describe_scope(mirror: &Mirror) -> Vec<String> {
    let key_ranges = mirror.scopes.iter().map(|scope| match &scope.key_range {
        KeyRange::Key(key) => key.clone(),
        KeyRange::Prefix(prefix) => format!("{prefix}*"),
    });
    let mut scope = Vec::from_iter(key_ranges.chain(mirror.writers.iter().map(|each| format!("{}*", each.status))));
    scope.sort();
    scope
}

fn restore(state: State, mirror: &mut Mirror) -> Restored {
    let records = BTreeMap::from_iter(state.keys.into_iter().map(|saved| (saved.key.clone(), from_saved(saved))));
    mirror.read_from(&records, mirror.key_ranges.iter().cloned().collect());
    mirror.markers.apply(state.markers.into_iter().map(from_saved));
    mirror.revision = state.revision;
    mirror.route = if state.via_proxy { Route::Proxy } else { Route::Direct };
    Restored {
        // The clock may have been set back since the save.
        last_current: time_of(state.last_current_unix_ms).unwrap_or(SystemTime::UNIX_EPOCH).min(SystemTime::now()),
        current_until: time_of(state.current_until_unix_ms),
    }
}

fn to_saved(record: &Record) -> Option<KeyValue> {
    let value = record.value.clone()?;
    Some(KeyValue { key: record.key.clone(), value, mod_revision: record.revision, lease: record.lease })
}

fn from_saved(saved: KeyValue) -> Record {
    Record { key: saved.key, value: Some(saved.value), revision: saved.mod_revision, lease: saved.lease }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::scope::Scope;

    /// The clock is paused, so each sleep ends only once the saver has nothing more to do by then.
    #[tokio::test(start_paused = true)]
    async fn saves_come_at_a_limited_rate_and_go_on_after_a_failure() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("state");
        let mut mirror = Mirror::new(vec![Scope::new(KeyRange::Prefix("/a/".to_owned()), [])]);
        let (saver, _) = Saver::open(&path, &mut mirror, Log::Nothing).unwrap();
        let scope = describe_scope(&mirror);
        let mut record = |revision, bytes: Option<usize>| {
            let mut delta = Delta::default();
            bytes.into_iter().for_each(|bytes| delta.put(b"/a/key".to_vec(), vec![0; bytes], revision, false));
            mirror.revision = revision;
            saver.record(&delta, &mirror, true, None);
        };
        let saved_after = async |millis| {
            sleep(Duration::from_millis(millis)).await;
            saver.file.read(&scope).unwrap().map(|state| state.revision)
        };
        let steps = async {
            record(1, Some(1));
            assert_eq!(saved_after(10).await, Some(1));
            record(2, Some(1 << 20));
            assert_eq!([saved_after(900).await, saved_after(200).await], [Some(1), Some(2)]);
            record(3, Some(1 << 20));
            assert_eq!([saved_after(4800).await, saved_after(200).await], [Some(2), Some(3)]);
            record(4, Some(1));
            saver.hurry();
            assert_eq!([saved_after(700).await, saved_after(300).await], [Some(3), Some(4)]);
            record(5, None);
            assert_eq!(saved_after(60_000).await, Some(4));
            record(6, None);
            assert_eq!(saved_after(2000).await, Some(6));
            std::fs::remove_dir_all(folder.path()).unwrap();
            record(7, Some(1));
            assert_eq!(saved_after(10).await, None);
            std::fs::create_dir(folder.path()).unwrap();
            assert_eq!(saved_after(5000).await, Some(7));
        };
        tokio::select! {
            never = saver.run(Log::Nothing) => match never {},
            () = steps => {}
        }
    }
}
