//! Prints tables for people, JSON for scripts, and progress for a terminal. All text from outside ksr is escaped.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::text::{printable, printable_json};

static READER_IS_GONE: AtomicBool = AtomicBool::new(false);

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.output == Format::Json
    }
}

/// Writes to standard output. A closed pipe is not an error, because `ksr diff | head` must still exit with the code
/// for its answer.
pub fn print(text: &str) -> io::Result<()> {
    print_bytes(text.as_bytes())
}

pub fn print_bytes(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => READER_IS_GONE.store(true, Ordering::Relaxed),
        outcome => outcome?,
    }
    Ok(())
}

pub fn has_reader() -> bool {
    !READER_IS_GONE.load(Ordering::Relaxed)
}

pub fn line(text: &str) -> io::Result<()> {
    print(&(printable(text) + "\n"))
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    print(&(printable_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

pub fn yaml(value: &impl Serialize) -> io::Result<()> {
    let text = serde_saphyr::to_string(value).map_err(io::Error::other)?;
    print(&text.split_terminator('\n').map(|line| printable(line) + "\n").collect::<String>())
}

pub fn json_line(value: &impl Serialize) -> io::Result<()> {
    print(&(printable_json(&serde_json::to_string(value)?) + "\n"))
}

/// Prints a line to standard error, so that the line stays out of pipes.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// A `Table` remembers its column widths and only widens them, so rows that are printed later line up if they fit.
#[derive(Default)]
pub struct Table {
    widths: Vec<usize>,
}

impl Table {
    pub fn print(&mut self, headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
        let headings = (!headings.is_empty()).then(|| headings.iter().map(|heading| (*heading).to_owned()).collect());
        let rows: Vec<Vec<_>> =
            headings.into_iter().chain(rows).map(|row| row.iter().map(printable).collect()).collect();
        for row in &rows {
            self.widths.resize(self.widths.len().max(row.len()), 0);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().min(120).max(*width);
            }
        }
        let mut text = String::new();
        for row in &rows {
            let cells: Vec<_> = row.iter().zip(&self.widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            text += cells.join("   ").trim_end();
            text.push('\n');
        }
        print(&text)
    }
}

/// `Progress` shows one line that is rewritten while long work runs. It prints only if standard error is a terminal.
pub struct Progress(Option<Instant>);

impl Progress {
    const EVERY: Duration = Duration::from_millis(200);

    pub fn new() -> Self {
        Self(io::stderr().is_terminal().then(Instant::now))
    }

    pub fn show(&mut self, text: impl FnOnce() -> String) {
        if let Some(shown) = self.0.as_mut().filter(|shown| shown.elapsed() >= Self::EVERY) {
            let _ = write!(io::stderr(), "\r\x1b[K{}", printable(text()));
            *shown = Instant::now();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
