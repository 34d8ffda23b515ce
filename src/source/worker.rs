//! Converts objects that came as JSON on a thread of their own, because what that costs is up to
//! whoever created them. There is one such thread, so the memory of one conversion is all that it takes.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::event::{Event, Json, Object};

/// After this much time or output, the engine gets what there is, and another resource gets its turn.
const TURN: Duration = Duration::from_millis(10);
const TURN_BYTES: usize = 1 << 20;
/// Only the part that a deeply nested object or expression touches takes memory.
const STACK_BYTES: usize = 32 << 20;

/// Gives what stands for the object from then on, and about how many bytes that takes.
pub type Converter = Arc<dyn Fn(&Json) -> (Object, usize) + Send + Sync>;

type Job = Box<dyn FnOnce() + Send>;

static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().name("convert".to_owned()).stack_size(STACK_BYTES);
    thread.spawn(move || jobs.into_iter().for_each(|job| job())).expect("cannot start a thread");
    sender
});

/// Takes one turn's worth of events from the front, and gives them with their objects converted.
pub async fn convert_some(converter: &Converter, events: &mut VecDeque<Event>) -> Vec<Event> {
    let (converter, mut waiting) = (converter.clone(), std::mem::take(events));
    let (answer, answered) = oneshot::channel();
    let _ = JOBS.send(Box::new(move || {
        let (started, mut bytes, mut done) = (Instant::now(), 0, Vec::new());
        while let Some(mut event) = waiting.pop_front() {
            if let Event::InitApply(item) | Event::Apply(item) = &mut event
                && let Some(json) = item.object.get().ok().and_then(|object| object.downcast_ref())
            {
                let (object, size) = converter(json);
                (item.object, bytes) = (Ok(object).into(), bytes + size);
            }
            done.push(event);
            if bytes >= TURN_BYTES || started.elapsed() >= TURN {
                break;
            }
        }
        let _ = answer.send((done, waiting));
    }));
    let (done, waiting) = answered.await.expect("the thread that converts objects has panicked");
    *events = waiting;
    done
}
