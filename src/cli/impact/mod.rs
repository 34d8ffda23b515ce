//! `ksr impact` lists the traffic that a change would open and close.
//!
//! ```text
//! groups.rs ──▶ flows.rs ──▶ report.rs
//! ```

mod flows;
mod groups;
mod report;
#[cfg(test)]
mod tests;

use anyhow::Result;
use clap::Args;
use report::Report;

use super::answer::Answer;
use super::dry_run::{DryRun, Files};
use super::output::{self, Output};
use crate::client::Firewall;
use crate::config::Settings;

#[derive(Args)]
#[command(mut_arg("changes", |arg| arg.required(true).num_args(1..)), mut_arg("base", |arg| arg.num_args(1..)))]
pub struct Request {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    output: Output,
}

pub async fn impact(mut settings: Settings, request: Request) -> Result<Answer> {
    let (_, firewalls) = DryRun::new(&mut settings, &request.files).await?;
    let report = compare([&firewalls.before, &firewalls.after]);
    if request.output.is_json() {
        output::json(&report)?;
    } else {
        report.print()?;
    }
    Ok(report.is_empty().into())
}

fn compare(firewalls: [&Firewall; 2]) -> Report {
    let mut report = Report::default();
    for family in groups::Family::ALL {
        let groups = groups::groups(firewalls, family);
        report.add(family, &groups, flows::changes(firewalls, &groups));
    }
    report
}
