//! Runs one program against an etcd of its own.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use harness::{Ksr, Launch, Process, free_port};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::commits::Commits;
use crate::outcome::Outcome;
use crate::report::Figure;
use crate::target::{Expected, Target};
use crate::wait::while_running;

const QUIET: Duration = Duration::from_secs(2);
const SAMPLE_PERIOD: Duration = Duration::from_millis(20);
const SAMPLES_IN_WINDOW: usize = 10;
/// A process is busy if it uses this much CPU in one window. It is more than one tick, which an idle process uses now
/// and then.
const BUSY: Duration = Duration::from_millis(30);

pub struct Program {
    pub name: String,
    pub path: PathBuf,
    pub is_peer: bool,
}

impl Program {
    /// Starts the program with contiv-ksr's command line. `config` is ksr's configuration file, for settings that this
    /// command line lacks.
    pub fn spawn(&self, cluster: &Cluster, target: &Target, config: Option<&str>) -> Ksr {
        let port = free_port();
        let kubeconfig = cluster.api.kubeconfig().display().to_string();
        let mut launch = Launch::new(&self.path)
            .file("etcd.conf", format!("endpoints: [\"{}\"]\ninsecure-transport: true\n", target.etcd.endpoint()))
            .file("http.conf", format!("endpoint: \"127.0.0.1:{port}\"\n"))
            .args(&["-etcd-config=etcd.conf", "-http-config=http.conf", &format!("-kube-config={kubeconfig}")]);
        if !self.is_peer {
            launch = launch.env("KSR_DEBUG_ROUTES", "true");
        }
        if let Some(config) = config {
            launch = launch.config(config);
        }
        launch.spawn_as_is(port, None)
    }
}

pub struct Trial {
    pub process: Ksr,
    pub target: Target,
    pub expected: Expected,
}

/// This is the cost of a cold sync.
pub struct Cost {
    pub wall: Duration,
    pub own_cpu: Duration,
    pub api_server_cpu: Duration,
    pub etcd_cpu: Option<Duration>,
}

impl Cost {
    /// The memory figure is the peak of `process` so far.
    pub fn figures(&self, label: &str, process: &Process) -> Vec<Figure> {
        let mut figures = vec![
            Figure::seconds(label, self.wall),
            Figure::seconds(format!("{label}, its own CPU"), self.own_cpu),
            Figure::mib(format!("{label}, peak memory"), process.peak_mib()),
        ];
        figures.extend(servers_cpu(label, self.api_server_cpu, self.etcd_cpu));
        figures
    }
}

pub fn servers_cpu(label: &str, api_server: Duration, etcd: Option<Duration>) -> Vec<Figure> {
    let mut figures = vec![Figure::seconds(format!("{label}, CPU of the API server"), api_server)];
    figures.extend(etcd.map(|cpu| Figure::seconds(format!("{label}, CPU of etcd"), cpu)));
    figures
}

impl Trial {
    /// Starts the program on an empty etcd, and waits for all the keys.
    pub async fn sync(
        cluster: &Cluster,
        program: &Program,
        config: Option<&str>,
        expected: Expected,
    ) -> Outcome<(Self, Cost)> {
        let target = Target::empty().await;
        let api_server_before = cluster.api.process().cpu();
        let etcd_before = target.etcd.process().cpu();
        let started = Instant::now();
        let process = program.spawn(cluster, &target, config);
        while_running(&process, target.filled(&expected)).await?;
        let cost = Cost {
            wall: started.elapsed(),
            own_cpu: process.cpu(),
            api_server_cpu: cluster.api.process().cpu() - api_server_before,
            etcd_cpu: Some(target.etcd.process().cpu() - etcd_before),
        };
        let trial = Self { process, target, expected };
        trial.verify().await?;
        Ok((trial, cost))
    }

    pub async fn verify(&self) -> Outcome<()> {
        self.run(self.target.verify(&self.expected)).await
    }

    pub async fn run<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        while_running(&self.process, work).await
    }

    /// Waits until the program has written no object and used under 15% of a core for two seconds. Returns when that
    /// quiet period began, or the time of the call if it began earlier.
    pub async fn settled(&self, commits: &Commits) -> Instant {
        let mut window = VecDeque::from([self.process.cpu()]);
        let mut active = Instant::now();
        while active.elapsed() < QUIET {
            sleep(SAMPLE_PERIOD).await;
            let cpu = self.process.cpu();
            if window.back() != Some(&cpu) && cpu - window[0] >= BUSY {
                active = Instant::now();
            }
            active = active.max(commits.last_write().unwrap_or(active));
            window.push_back(cpu);
            if window.len() > SAMPLES_IN_WINDOW {
                window.pop_front();
            }
        }
        active
    }

    /// Waits for the previous step's work to end, so that it does not count toward the next step.
    pub async fn rest(&self) -> Outcome<Commits> {
        self.run(async {
            self.settled(&Commits::watch(&self.target).await?).await;
            Commits::watch(&self.target).await
        })
        .await
    }
}
