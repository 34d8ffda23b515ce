//! Parses the command line and runs the command. Every command loads the same settings, and so sees the same
//! reflectors.

mod absent_owners;
mod answer;
mod backends;
mod check;
mod columns;
mod diff;
mod dry_run;
mod explain;
mod fields;
mod freshness;
mod gateway;
mod get;
mod grant;
mod ignored_policies;
mod impact;
mod manifest;
mod naming;
mod output;
mod permissions;
mod preview;
mod purge;
mod reach;
mod run;
mod signals;
mod status;
mod store;
mod stored_addresses;
mod survey;
mod trace;
mod view;
mod watch;
mod whois;
mod withdraw;

use std::process::ExitCode;

use answer::Answer;
use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use output::Output;

use crate::config::{Flags, Settings, with_double_dashes, without_empty_variables};
use crate::reflector;
use crate::text::printable;

const EXIT_CODES: &str = "\
Exit codes:
  0  done, and all is well
  1  the answer is no: a check failed, keys differ, no key, nothing matched, not synced, not allowed, traffic would change, or not purged
  2  an error: bad usage or settings, or a server that is needed cannot be reached";

/// Keeps an etcd key space equal to a Kubernetes cluster, for data-plane agents.
#[derive(Parser)]
#[command(name = "ksr", version, after_help = EXIT_CODES, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Reflect the cluster until stopped (the default)
    Run,
    /// Validate the settings, reach both servers, and try every permission
    Check(Output),
    /// List the keys that differ from the cluster, and write nothing
    Diff(diff::Request),
    /// Show the keys of one object and whether etcd has them, or why it has none
    Explain(explain::Request),
    /// Show the keys and values that the settings give, for a file or the cluster, and write nothing
    Preview(preview::Request),
    /// Show decoded values from etcd
    Get(view::Query),
    /// Show decoded values from etcd, and then each change
    Watch(view::Query),
    /// Show where one node sends the traffic of each service
    Backends(backends::Request),
    /// Show the pod, service or node that has an address, or add names to lines from a pipe
    Whois(whois::Request),
    /// Show which ports one pod or address may reach on another, and by which policies
    Reach(reach::Request),
    /// List the traffic that applying or deleting a file would open and close, and write nothing
    Impact(impact::Request),
    /// Show the leader, and each reflector's state, count and lag
    Status(Output),
    /// Remove what ksr owns in etcd
    Purge(purge::Request),
    /// Create the least etcd user and role for ksr, for a reader, or for one node's agent
    Grant(grant::Request),
    /// Let agents read an etcd on a Unix socket, without reflecting anything
    Gateway,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let matches = without_empty_variables(Cli::command()).get_matches_from(with_double_dashes(std::env::args_os()));
    match execute(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())) {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::from(1),
        Err(error) => {
            output::note(&format!("ksr: {error:#}"));
            ExitCode::from(2)
        }
    }
}

fn execute(cli: Cli) -> Result<Answer> {
    let command = cli.command.unwrap_or(Command::Run);
    if let Command::Completions { shell } = command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "ksr", &mut script);
        output::print(&String::from_utf8_lossy(&script))?;
        return Ok(Answer::Yes);
    }
    let settings = Settings::load(cli.flags)?;
    let reflectors = reflector::reflectors(&settings)?;
    if !matches!(command, Command::Run) {
        settings.warnings.iter().for_each(|warning| output::note(&format!("warning: {}", printable(warning))));
    }
    // With a `LocalSet`, each wake-up between its tasks and the connection tasks would cost two system calls.
    let runtime = tokio::runtime::LocalRuntime::new()?;
    // The command runs as a spawned task, not directly in `block_on`, to avoid the same cost.
    let command = runtime.spawn_local(async move {
        match command {
            Command::Check(output) => check::check(&settings, &reflectors, output).await,
            Command::Diff(request) => diff::diff(&settings, &reflectors, request).await,
            Command::Explain(request) => explain::explain(&settings, &reflectors, request).await,
            Command::Preview(request) => preview::preview(&settings, &reflectors, request).await,
            Command::Get(query) => get::get(&settings, &reflectors, query).await,
            Command::Watch(query) => watch::watch(&settings, &reflectors, query).await,
            Command::Backends(request) => backends::backends(&settings, request).await,
            Command::Whois(request) => whois::whois(&settings, request).await,
            Command::Reach(request) => reach::reach(settings, request).await,
            Command::Impact(request) => impact::impact(settings, request).await,
            Command::Status(output) => status::status(&settings, &reflectors, output).await,
            Command::Purge(request) => purge::purge(&settings, &reflectors, request).await,
            Command::Grant(request) => grant::grant(&settings, &reflectors, request).await,
            Command::Gateway => gateway::gateway(&settings).await,
            Command::Run | Command::Completions { .. } => run::run(&settings, &reflectors).await,
        }
    });
    let answer = runtime.block_on(command).unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    answer
}
