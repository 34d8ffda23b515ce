//! Copies standard input to standard output, and adds a name after each address that the view knows.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::scan;
use crate::cli::freshness::Freshness;
use crate::cli::{output, store};
use crate::client::{Addresses, Lookup, ViewBuilder};
use crate::config::Settings;
use crate::text::printable;

/// A longer line is taken in parts, so that input without line breaks cannot fill the memory.
const MAX_LINE_BYTES: u64 = 1 << 20;

pub async fn add_names(settings: &Settings) -> Result<()> {
    let mut view = ViewBuilder::new(store::source(settings)).addresses().start()?;
    let mut freshness = Freshness::default();
    let mut next_state = async || loop {
        freshness.notify_batch(&view.next().await);
        if let Some(state) = view.state() {
            return state.addresses().clone();
        }
    };
    let (sender, latest) = watch::channel(next_state().await);
    // The lines have a thread of their own, so that a reader that is slow does not hold up the view.
    let mut copying = tokio::task::spawn_blocking(move || copy_lines(&latest));
    loop {
        tokio::select! {
            outcome = &mut copying => return outcome?.context("cannot copy the lines"),
            addresses = next_state() => drop(sender.send_replace(addresses)),
        }
    }
}

fn copy_lines(latest: &watch::Receiver<Addresses>) -> io::Result<()> {
    let mut input = io::stdin().lock();
    let mut line = Vec::new();
    while output::has_reader() && input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        let named = with_names(&line, &latest.borrow());
        output::print_bytes(&named)?;
        line.clear();
    }
    Ok(())
}

fn with_names(line: &[u8], addresses: &Addresses) -> Vec<u8> {
    let mut named = Vec::new();
    let mut copied = 0;
    for (address, end) in scan::find(line) {
        let name = match addresses.get(address) {
            Lookup::Owner(owner) => printable(owner.to_string()),
            Lookup::Contested => "contested".to_owned(),
            Lookup::Nobody | Lookup::Unknown => continue,
        };
        named.extend_from_slice(&line[copied..end]);
        named.extend_from_slice(format!("[{name}]").as_bytes());
        copied = end;
    }
    named.extend_from_slice(&line[copied..]);
    named
}
