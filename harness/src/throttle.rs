//! Holds a process to a share of one core, by stopping it whenever it has used more, as a CPU limit in Kubernetes does.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::cpu_of;

const STEP: Duration = Duration::from_millis(10);
/// Unused time is kept for this long, which is the kernel's usual period.
const PERIOD: Duration = Duration::from_millis(100);

/// Dropping this ends the limit. Drop it before the process.
pub struct Throttle {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Throttle {
    pub fn new(id: u32, cores: f64) -> Self {
        let (stop, stopped) = channel();
        let signal = move |signal| kill_process(Pid::from_raw(id as i32).unwrap(), signal).unwrap();
        let thread = std::thread::spawn(move || {
            let mut before = (Instant::now(), cpu_of(id));
            let mut credit = 0.0;
            while stopped.recv_timeout(STEP) == Err(RecvTimeoutError::Timeout) {
                let now = (Instant::now(), cpu_of(id));
                credit += cores * (now.0 - before.0).as_secs_f64() - (now.1 - before.1).as_secs_f64();
                credit = credit.min(cores * PERIOD.as_secs_f64());
                before = now;
                signal(if credit < 0.0 { Signal::STOP } else { Signal::CONT });
            }
            signal(Signal::CONT);
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        self.thread.take().map(JoinHandle::join);
    }
}
