//! Converts JSON objects on a separate thread, because whoever creates an object controls what its conversion costs.
//! There is only one such thread, so only one conversion takes memory at a time.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::sleep_until;

use super::event::{Event, Json, Object};

/// A time slice ends after this much time or output. The engine then receives the events so far, and another entry
/// can use the thread.
const TIME_SLICE: Duration = Duration::from_millis(10);
const SLICE_BYTES: usize = 1 << 20;
/// The thread counts as idle when it has had no job for this long. The pauses within a list are usually shorter.
const IDLE_AFTER: Duration = Duration::from_millis(30);
/// A large stack is cheap, because only the part that a deeply nested object or expression touches takes memory.
const STACK_BYTES: usize = 32 << 20;

/// A converter returns the value that replaces the object from then on, and the approximate size of that value in
/// bytes.
pub type Converter = Arc<dyn Fn(&Json) -> (Object, usize) + Send + Sync>;

type Job = Box<dyn FnOnce() + Send>;

static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().name("convert".to_owned()).stack_size(STACK_BYTES);
    thread.spawn(move || jobs.into_iter().for_each(|job| job())).expect("cannot start a thread");
    sender
});

/// These count the jobs that have been sent to the thread, and the jobs that it has finished.
static SENT: AtomicU64 = AtomicU64::new(0);
static FINISHED: AtomicU64 = AtomicU64::new(0);

/// This is one entry's share of the thread. Entries without expressions only decode JSON there, and have one share for
/// each resource.
///
/// Taking turns is not enough, because one entry's turn may be a costly object, while another entry gets through only a
/// few bytes of a long list in its turn. So after a turn, an entry waits as long again for each job that was queued
/// behind it. It stops waiting once the others no longer use the thread.
#[derive(Default)]
pub struct Share {
    next_turn: Option<Instant>,
}

impl Share {
    /// Takes events from the front of the queue for one time slice, and returns them with their objects converted.
    pub async fn convert_some(&mut self, converter: &Converter, events: &mut VecDeque<Event>) -> Vec<Event> {
        self.wait_for_turn().await;
        let converter = converter.clone();
        let mut waiting = std::mem::take(events);
        let earliest = self.next_turn;
        let (answer, answered) = oneshot::channel();
        SENT.fetch_add(1, SeqCst);
        let _ = JOBS.send(Box::new(move || {
            let started = Instant::now();
            let done = convert_for_one_slice(&converter, &mut waiting);
            // This counts the job itself, and the jobs that are queued behind it.
            let users = SENT.load(SeqCst) - FINISHED.fetch_add(1, SeqCst);
            let next_turn = earliest.unwrap_or(started).max(started) + started.elapsed() * users as u32;
            let _ = answer.send((done, waiting, next_turn));
        }));
        let (done, waiting, next_turn) = answered.await.expect("the thread that converts objects has panicked");
        *events = waiting;
        self.next_turn = Some(next_turn);
        done
    }

    async fn wait_for_turn(&mut self) {
        // Timers are too coarse for short waits, so those add up until they fill a time slice.
        while let Some(turn) = self.next_turn.filter(|&turn| turn > Instant::now() + TIME_SLICE) {
            let finished = FINISHED.load(SeqCst);
            sleep_until(turn.min(Instant::now() + IDLE_AFTER).into()).await;
            if SENT.load(SeqCst) == finished {
                self.next_turn = None;
            }
        }
    }
}

fn convert_for_one_slice(converter: &Converter, waiting: &mut VecDeque<Event>) -> Vec<Event> {
    let started = Instant::now();
    let mut bytes = 0;
    let mut done = Vec::new();
    while let Some(mut event) = waiting.pop_front() {
        if let Event::InitApply(item) | Event::Apply(item) = &mut event
            && let Some(json) = item.object.get().ok().and_then(|object| object.downcast_ref())
        {
            let (object, size) = converter(json);
            item.object = Ok(object).into();
            bytes += size;
        }
        done.push(event);
        if bytes >= SLICE_BYTES || started.elapsed() >= TIME_SLICE {
            break;
        }
    }
    done
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_entry_does_not_wait_for_its_turn_while_the_thread_is_idle() {
        let mut share = Share { next_turn: Some(Instant::now() + Duration::from_secs(3600)) };
        let waited = tokio::time::timeout(Duration::from_secs(90), share.wait_for_turn()).await;
        assert!(waited.is_ok(), "it still waits");
    }
}
