//! Logs to standard error, as text or JSON. A separate thread does the writing, so if the log's reader stops, ksr drops
//! log lines and keeps working.

use std::io::{IsTerminal, Write};

use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::config::{LogFormat, LogLevel};
use crate::text::printable_json;

/// This many lines may wait to be written. Further lines are dropped.
const BACKLOG: usize = 4096;
const FLUSH_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);

pub struct Logging {
    filter: reload::Handle<Targets, Registry>,
    dropped: ErrorCounter,
}

/// Dropping this guard writes the lines that are still waiting.
pub struct Flush(Option<WorkerGuard>);

impl Drop for Flush {
    fn drop(&mut self) {
        // The worker's guard is dropped on another thread. If its flush times out, it prints a message to standard
        // output, which may be the same full pipe and would block.
        let guard = self.0.take();
        let (done, wait) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || drop((guard, done)));
        let _ = wait.recv_timeout(FLUSH_TIMEOUT);
    }
}

impl Logging {
    pub fn start(level: LogLevel, format: LogFormat) -> (Self, Flush) {
        let (filter, handle) = reload::Layer::new(only_ksr(level));
        let queue = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).thread_name("log");
        let (writer, guard) = match format {
            LogFormat::Text => queue.finish(std::io::stderr()),
            LogFormat::Json => queue.finish(JsonLines),
        };
        let dropped = writer.error_counter();
        let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
        let lines = match format {
            LogFormat::Text => {
                lines.with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed()
            }
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).init();
        (Self { filter: handle, dropped }, Flush(Some(guard)))
    }

    pub fn dropped_lines(&self) -> usize {
        self.dropped.dropped_lines()
    }

    pub fn set_level(&self, level: LogLevel) {
        // The reload fails only once the subscriber is gone.
        let _ = self.filter.reload(only_ksr(level));
    }
}

/// Writes JSON log lines to standard error. Each write is one whole line.
struct JsonLines;

impl Write for JsonLines {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        std::io::stderr().write_all(printable_json(&String::from_utf8_lossy(line)).as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The libraries stay silent at every level, because they can log headers and bodies.
fn only_ksr(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    Targets::new().with_target("ksr", level)
}
