//! Defines the benchmark's command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

use crate::fleet::{Language, Route};
use crate::outcome::text;
use crate::report::{KSR, SERVERS};
use crate::step::Step;
use crate::trial::Program;

/// Measures ksr at scale, on a real API server and etcd
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
pub struct Options {
    /// The size of the cluster
    #[arg(long, default_value_t = 15_000, value_name = "N", value_parser = value_parser!(u32).range(1..=500_000))]
    pub pods: u32,
    /// A program with contiv-ksr's command line to compare with; can be repeated
    #[arg(long, value_name = "PATH", value_parser = existing)]
    peer: Vec<PathBuf>,
    /// Another build of ksr to compare with; can be repeated
    #[arg(long, value_name = "PATH", value_parser = existing)]
    baseline: Vec<PathBuf>,
    /// The ksr to measure [default: the one just built]
    #[arg(long, value_name = "PATH", value_parser = existing)]
    ksr: Option<PathBuf>,
    /// Only these steps, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    steps: Vec<Step>,
    /// Take the median of this many runs of each cold sync, list, period of churn and the hostile step
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,
    /// The sizes of the fleet, separated by commas
    #[arg(long, default_value = "50,500,5000", value_delimiter = ',', value_name = "LIST")]
    pub agents: Vec<NonZeroUsize>,
    /// How the fleet reaches etcd, separated by commas
    #[arg(long, default_value = "direct,proxy", value_delimiter = ',', value_name = "LIST")]
    pub routes: Vec<Route>,
    /// The clients that the fleet uses, separated by commas
    #[arg(long, default_value = "rust", value_delimiter = ',', value_name = "LIST")]
    pub clients: Vec<Language>,
    /// Hold the fleet's etcd to this many cores, such as 0.5, and leave out the runs of churn
    #[arg(long, value_name = "CORES")]
    pub etcd_cores: Option<f64>,
    /// How many agents with informers to compare the fleet with; each holds the whole cluster in memory
    #[arg(long, default_value_t = 50, value_name = "N")]
    pub informers: usize,
    /// Makes this process one firewall agent, so that its memory can be measured.
    #[arg(long, hide = true, num_args = 2, value_names = ["ENDPOINT", "NODE"])]
    pub be_agent: Vec<String>,
    /// Cargo passes this flag.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    /// Returns the programs to measure, with ksr first.
    pub fn programs(&self) -> Vec<Program> {
        let path = self.ksr.clone().unwrap_or_else(|| env!("CARGO_BIN_EXE_ksr").into());
        let mut programs = vec![Program { name: KSR.to_owned(), path, is_peer: false }];
        let baselines = self.baseline.iter().map(|path| (path, false));
        for (path, is_peer) in baselines.chain(self.peer.iter().map(|path| (path, true))) {
            let mut name = path.file_name().unwrap_or_default().display().to_string();
            if name == SERVERS || programs.iter().any(|program| program.name == name) {
                name = format!("{name} #{}", programs.len() + 1);
            }
            programs.push(Program { name, path: path.clone(), is_peer });
        }
        programs
    }

    pub fn wants(&self, step: Step) -> bool {
        self.steps.is_empty() || self.steps.contains(&step)
    }

    /// Returns the steps that each program goes through separately, on the one large cluster.
    pub fn steps_for(&self, program: &Program) -> Vec<Step> {
        let applies = |step| match step {
            Step::Idle | Step::Loaded | Step::Burst | Step::Restart | Step::Refill => true,
            Step::Relist | Step::Lists | Step::Custom | Step::Hostile | Step::Tenants | Step::ClusterPolicies => {
                !program.is_peer
            }
            Step::Cold
            | Step::Agent
            | Step::Addresses
            | Step::Fleet
            | Step::Replicas
            | Step::Firewall
            | Step::Verdicts => false,
        };
        Step::value_variants().iter().copied().filter(|&step| self.wants(step) && applies(step)).collect()
    }
}

/// Returns an absolute path, because each program runs in a folder of its own.
fn existing(path: &str) -> Result<PathBuf, String> {
    let path = std::path::absolute(path).map_err(text)?;
    if path.is_file() { Ok(path) } else { Err(format!("there is no file at {}", path.display())) }
}
