//! One program, running against an etcd of its own.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use harness::{Ksr, Launch, Process, free_port};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::landings::Landings;
use crate::outcome::Outcome;
use crate::report::Figure;
use crate::target::{Expected, Target};
use crate::wait::while_running;

const QUIET: Duration = Duration::from_secs(2);
const SAMPLE_PERIOD: Duration = Duration::from_millis(20);
const SAMPLES_IN_WINDOW: usize = 10;
/// In one window. More than one tick, which a process at rest uses now and then.
const BUSY: Duration = Duration::from_millis(30);

pub struct Program {
    pub name: String,
    pub path: PathBuf,
    pub is_peer: bool,
}

impl Program {
    /// With contiv-ksr's command line. `config` is ksr's own file, for what that cannot say.
    pub fn spawn(&self, cluster: &Cluster, target: &Target, config: Option<&str>) -> Ksr {
        let (port, kubeconfig) = (free_port(), cluster.api.kubeconfig().display().to_string());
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

/// What a cold sync took.
pub struct Cost {
    pub wall: Duration,
    pub own_cpu: Duration,
    pub api_server_cpu: Duration,
    pub etcd_cpu: Option<Duration>,
}

impl Cost {
    /// The memory is that of `process` up to now.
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
        let (api_server_before, etcd_before) = (cluster.api.process().cpu(), target.etcd.process().cpu());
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

    /// Waits until for two seconds it has written no object and used under 15% of a core. Gives when
    /// that calm began, or the time of the call if it already had.
    pub async fn settled(&self, landings: &Landings) -> Instant {
        let (mut window, mut active) = (VecDeque::from([self.process.cpu()]), Instant::now());
        while active.elapsed() < QUIET {
            sleep(SAMPLE_PERIOD).await;
            let cpu = self.process.cpu();
            if window.back() != Some(&cpu) && cpu - window[0] >= BUSY {
                active = Instant::now();
            }
            active = active.max(landings.last_write().unwrap_or(active));
            window.push_back(cpu);
            if window.len() > SAMPLES_IN_WINDOW {
                window.pop_front();
            }
        }
        active
    }

    /// Lets the step before die down, so that it does not count toward the next.
    pub async fn rest(&self) -> Outcome<Landings> {
        self.run(async {
            self.settled(&Landings::watch(&self.target).await?).await;
            Landings::watch(&self.target).await
        })
        .await
    }
}
