//! Logs to standard error, as text or JSON. A thread of its own does the writing, so that a reader
//! that has stopped costs log lines and nothing else.

use std::io::{IsTerminal, Write};

use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::config::{LogFormat, LogLevel};
use crate::text::printable_json;

/// Lines that may wait to be written. Later ones are dropped.
const BACKLOG: usize = 4096;
const FLUSH_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);

pub struct Logging {
    filter: reload::Handle<Targets, Registry>,
    dropped: ErrorCounter,
}

/// Writes the waiting lines when it is dropped.
pub struct Flush(Option<WorkerGuard>);

impl Drop for Flush {
    fn drop(&mut self) {
        // A guard that gives up says so on standard output, which may be the same full pipe.
        let (guard, (done, wait)) = (self.0.take(), std::sync::mpsc::channel::<()>());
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
        // It fails only once the subscriber is gone.
        let _ = self.filter.reload(only_ksr(level));
    }
}

/// Each write is one whole line.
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
