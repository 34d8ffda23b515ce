//! Saves each state of a mirror in the view's file, at a limited rate.

use std::convert::Infallible;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use imbl::OrdMap;
use tokio::sync::watch;
use tokio::task::JoinError;
use tokio::time::{Instant, sleep, timeout};

use super::delta::Delta;
use super::mirror::Mirror;
use super::restore::{Restored, describe_scope, restore, to_saved};
use super::state_file::StateFile;
use crate::client::log::Log;
use crate::etcd::Route;
use crate::messages::saved::{KeyValue, State};
use crate::text::unix_millis;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A large state is saved less often, which bounds the wear on the disk.
const PAUSE_PER_MIB: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// A state that does not change is saved this often, so that the file's age and revision stay recent.
const REFRESH_EVERY: Duration = Duration::from_secs(60);

type SharedBytes = Arc<[u8]>;

#[derive(Debug)]
pub struct Saver {
    file: StateFile,
    latest: watch::Sender<Latest>,
}

#[derive(Clone, Debug)]
struct Latest {
    /// This lacks the keys, which are in a map that is cheap to clone.
    state: State,
    keys: OrdMap<SharedBytes, (SharedBytes, i64)>,
    /// This is when the state last became worth saving.
    due: Option<Instant>,
    is_disconnected: bool,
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
        let Restored { last_current, current_until } = restored.unwrap_or_default();
        let state = State {
            scope,
            last_current_unix_ms: last_current.map_or(0, unix_millis),
            current_until_unix_ms: current_until.map_or(0, unix_millis),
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
            let gains_an_age = is_current && state.last_current_unix_ms == 0;
            if is_current {
                state.last_current_unix_ms = unix_millis(SystemTime::now());
            }
            if !delta.is_empty() || gains_an_age || latest.due.is_none_or(|due| due.elapsed() >= REFRESH_EVERY) {
                latest.due = Some(Instant::now());
            }
            latest.is_disconnected = false;
        });
    }

    /// Takes in a page of the first read, which is saved with the first state.
    pub fn record_page(&self, page: &Delta) {
        self.latest.send_modify(|latest| latest.apply(page));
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
            if outcome.as_ref().is_err_and(JoinError::is_cancelled) {
                // The program is exiting, which is no reason for a warning.
                return pending().await;
            }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::scope::Scope;
    use crate::etcd::KeyRange;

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
