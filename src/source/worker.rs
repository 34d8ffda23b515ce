//! Converts JSON objects on a separate thread, because whoever creates an object controls what its conversion costs.
//! There is only one such thread, so only one conversion takes memory at a time.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::event::{Event, Json, Object};

/// A time slice ends after this much time or output. The engine then receives the events so far, and another resource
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

/// Takes events from the front of the queue for one time slice, and returns them with their objects converted.
pub async fn convert_some(converter: &Converter, events: &mut VecDeque<Event>) -> Vec<Event> {
    let converter = converter.clone();
    let mut waiting = std::mem::take(events);
    let (answer, answered) = oneshot::channel();
    let _ = JOBS.send(Box::new(move || {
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
        let _ = answer.send((done, waiting));
    }));
    let (done, waiting) = answered.await.expect("the thread that converts objects has panicked");
    *events = waiting;
    done
}
