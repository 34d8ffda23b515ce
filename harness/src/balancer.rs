//! Runs the example load balancers, which tests also use as agents that have a state file and metrics.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, eventually, free_port, tool};

/// This has what outlives a load balancer's process: its settings, its socket and its state folder.
pub struct Balancer {
    pub language: &'static str,
    pub port: u16,
    pub metrics_port: u16,
    program: PathBuf,
    settings: Vec<(String, String)>,
    socket: TcpListener,
    folder: TempDir,
}

impl Balancer {
    /// Returns the examples in Rust and in Go, for the service `default/web`. `ksr` is the path of the ksr program.
    pub fn both(ksr: &str, settings: &[(&str, &str)]) -> [Self; 2] {
        let programs =
            [("Rust", Path::new(ksr).with_file_name("examples/load_balancer")), ("Go", tool("go-load-balancer"))];
        programs.map(|(language, program)| {
            let socket = TcpListener::bind("127.0.0.1:0").unwrap();
            let port = socket.local_addr().unwrap().port();
            let settings = settings.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
            Self {
                language,
                port,
                metrics_port: free_port(),
                program,
                settings,
                socket,
                folder: TempDir::new().unwrap(),
            }
        })
    }

    pub fn start(&self) -> Process {
        Process::spawn_with(&mut self.command(), OwnedFd::from(self.socket.try_clone().unwrap()).into(), None)
    }

    /// Starts a process that opens this port itself.
    pub fn start_on(&self, port: u16) -> Process {
        Process::spawn(self.command().env("LISTEN", format!("127.0.0.1:{port}")))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("SERVICE", "default/web").env("STATE_FOLDER", self.folder());
        command.env("METRICS", format!("127.0.0.1:{}", self.metrics_port)).envs(self.settings.clone());
        command
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn state_file(&self, cluster: &str) -> PathBuf {
        self.folder().join(format!("{cluster}.state"))
    }

    /// Waits until the cluster's state file has this text in a key or a value.
    pub async fn wait_until_saved(&self, cluster: &str, text: &str) {
        let has_it = async || {
            String::from_utf8_lossy(&std::fs::read(self.state_file(cluster)).unwrap_or_default()).contains(text)
        };
        eventually(&format!("{} has saved {text:?}", self.language), has_it).await;
    }

    /// Returns the page of metrics, which is empty while the process does not answer.
    pub async fn metrics(&self) -> String {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.get(format!("http://127.0.0.1:{}/metrics", self.metrics_port));
        async { request.send().await?.text().await }.await.unwrap_or_default()
    }

    /// Waits until the cluster's view is stale for this reason, or with `None` until it is current.
    pub async fn wait_for_staleness(&self, cluster: &str, reason: Option<&str>) {
        let start = format!("ksr_client_stale{{view=\"{cluster}\",reason=\"");
        let holds = async || {
            let page = self.metrics().await;
            page.contains(&start)
                && page.lines().find_map(|line| line.strip_prefix(&start)?.strip_suffix("\"} 1")) == reason
        };
        eventually(&format!("in {}, the staleness of {cluster} is {reason:?}", self.language), holds).await;
    }
}
