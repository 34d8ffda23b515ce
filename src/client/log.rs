//! Logs what an agent's operator should know.

use tracing::subscriber::NoSubscriber;

use crate::text::printable;

/// This says how much a reader logs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Log {
    /// ksr's own commands say these things in their own words.
    #[default]
    Nothing,
    /// The reader logs only what its batches do not report.
    Warnings,
    Everything,
}

impl Log {
    pub fn warn(self, text: &str) {
        if self != Self::Nothing {
            tracing::warn!("ksr: {}", printable(text));
            print_unless_traced(text);
        }
    }

    /// Logs a problem that a batch reports too.
    pub fn problem(self, text: &str) {
        if self == Self::Everything {
            self.warn(text);
        }
    }

    pub fn recovery(self, text: &str) {
        if self == Self::Everything {
            tracing::info!("ksr: {text}");
            print_unless_traced(text);
        }
    }
}

/// A program without a `tracing` subscriber would otherwise lose the warning.
fn print_unless_traced(text: &str) {
    use std::io::Write;
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        let _ = writeln!(std::io::stderr(), "ksr: {}", printable(text));
    }
}
