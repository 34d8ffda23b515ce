//! Converts JSON objects on a separate thread, because whoever creates an object controls what its conversion costs.
//! There is only one such thread, so only one conversion takes memory at a time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::sleep_until;

use super::event::{Event, Json, Object};

/// A time slice ends after this much time or output. The engine then receives the events so far, and another entry
/// can use the thread.
const TIME_SLICE: Duration = Duration::from_millis(10);
const SLICE_BYTES: usize = 1 << 20;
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

/// This counts the jobs that wait for the thread.
static QUEUED: AtomicU32 = AtomicU32::new(0);

/// One entry's share of the thread.
///
/// Taking turns is not enough, because one entry's turn may be a costly object, and another's a few bytes of a long list.
/// An entry that has kept others waiting therefore leaves each of them the same time before it goes on.
#[derive(Default)]
pub struct Share {
    next_turn: Option<Instant>,
}

impl Share {
    /// Takes events from the front of the queue for one time slice, and returns them with their objects converted.
    pub async fn convert_some(&mut self, converter: &Converter, events: &mut VecDeque<Event>) -> Vec<Event> {
        // Timers are too coarse for short waits, so those add up until they fill a time slice.
        if let Some(next_turn) = self.next_turn.filter(|&turn| turn > Instant::now() + TIME_SLICE) {
            sleep_until(next_turn.into()).await;
        }
        let converter = converter.clone();
        let mut waiting = std::mem::take(events);
        let earliest = self.next_turn;
        let (answer, answered) = oneshot::channel();
        QUEUED.fetch_add(1, Ordering::Relaxed);
        let _ = JOBS.send(Box::new(move || {
            QUEUED.fetch_sub(1, Ordering::Relaxed);
            let started = Instant::now();
            let done = convert_for_one_slice(&converter, &mut waiting);
            let users = 1 + QUEUED.load(Ordering::Relaxed);
            let next_turn = earliest.unwrap_or(started).max(started) + started.elapsed() * users;
            let _ = answer.send((done, waiting, next_turn));
        }));
        let (done, waiting, next_turn) = answered.await.expect("the thread that converts objects has panicked");
        *events = waiting;
        self.next_turn = Some(next_turn);
        done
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
