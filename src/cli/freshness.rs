//! Tells on standard error when what a command follows may be out of date.

use super::output;
use crate::client::Staleness;

pub const UP_TO_DATE: &str = "up to date again";

#[derive(Default)]
pub struct Freshness(Option<String>);

impl Freshness {
    /// Says each new reason, and `recovery` after the last.
    pub fn notify(&mut self, staleness: Option<&Staleness>, recovery: &str) {
        let doubt = staleness.map(|staleness| format!("may be out of date: {staleness}"));
        if doubt != self.0 {
            output::note(doubt.as_deref().unwrap_or(recovery));
        }
        self.0 = doubt;
    }
}
