//! The command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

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
    /// Take the median of this many cold syncs and floors [default: 3, and 1 for a peer]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Cargo passes it.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    /// ksr comes first.
    pub fn programs(&self) -> Vec<Program> {
        let path = self.ksr.clone().unwrap_or_else(|| env!("CARGO_BIN_EXE_ksr").into());
        let mut programs = vec![Program { name: "ksr".to_owned(), path, is_peer: false }];
        let baselines = self.baseline.iter().map(|path| (path, false));
        for (path, is_peer) in baselines.chain(self.peer.iter().map(|path| (path, true))) {
            let mut name = path.file_name().unwrap_or_default().display().to_string();
            if name == crate::report::SERVERS || programs.iter().any(|program| program.name == name) {
                name = format!("{name} #{}", programs.len() + 1);
            }
            programs.push(Program { name, path: path.clone(), is_peer });
        }
        programs
    }

    pub fn wants(&self, step: Step) -> bool {
        self.steps.is_empty() || self.steps.contains(&step)
    }

    /// Those that run on the one large cluster.
    pub fn steps_for(&self, program: &Program) -> Vec<Step> {
        let is_shared = |step| {
            !matches!(step, Step::Floor | Step::Relist | Step::Lists | Step::Custom | Step::Hostile | Step::Agents)
        };
        let all = Step::value_variants().iter().copied();
        all.filter(|&step| step != Step::Firewall && self.wants(step) && (!program.is_peer || is_shared(step)))
            .collect()
    }

    pub fn runs(&self, program: &Program) -> u32 {
        self.runs.unwrap_or(if program.is_peer { 1 } else { 3 })
    }
}

/// Absolute, because each program runs in a folder of its own.
fn existing(path: &str) -> Result<PathBuf, String> {
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    if path.is_file() { Ok(path) } else { Err(format!("there is no file at {}", path.display())) }
}
