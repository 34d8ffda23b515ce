//! Runs the ksr program, and reads its admin port.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, eventually, eventually_eq, free_port};

/// This builds a command line for ksr, which runs with an empty environment in a folder of its own.
pub struct Launch {
    pub command: Command,
    pub folder: TempDir,
}

/// This is the result of a command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

impl Launch {
    pub fn new(program: impl AsRef<Path>) -> Self {
        let mut command = Command::new(program.as_ref());
        let folder = TempDir::new().unwrap();
        command.env_clear().env("HOME", folder.path()).current_dir(folder.path());
        // This unused address is set with the lowest precedence, so that a mistake in a test never reaches ksr's
        // default addresses.
        static NOWHERE: LazyLock<String> = LazyLock::new(|| format!("127.0.0.1:{}", free_port()));
        Self { command, folder }.env("ETCDV3_ENDPOINTS", &*NOWHERE).file("http.conf", "endpoint: 127.0.0.1:0")
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Writes a file into the folder that ksr runs in.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.folder.path().join(name), contents).unwrap();
        self
    }

    /// Sets ksr's configuration file. Flags and variables override the file.
    pub fn config(self, yaml: &str) -> Self {
        self.file("ksr.yaml", yaml).env("KSR_CONFIG", "ksr.yaml")
    }

    /// Runs ksr until it exits.
    pub async fn run(self) -> Ran {
        let output = tokio::process::Command::from(self.command).stdin(Stdio::null()).kill_on_drop(true).output();
        let output =
            tokio::time::timeout(std::time::Duration::from_secs(90), output).await.expect("it did not end").unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ran { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Starts ksr with its admin port on loopback.
    pub fn spawn(self) -> Ksr {
        let port = free_port();
        self.env("KSR_LISTEN", format!("127.0.0.1:{port}")).spawn_as_is(port, None)
    }

    /// Starts ksr with settings that already put the admin port at `port`.
    pub fn spawn_as_is(mut self, port: u16, stderr: Option<Stdio>) -> Ksr {
        let process = Process::spawn_with_stderr(&mut self.command, stderr);
        Ksr { process, url: format!("http://127.0.0.1:{port}"), _folder: self.folder }
    }

    /// Starts ksr, and waits until `/readyz` passes.
    pub async fn ready(self) -> Ksr {
        let ksr = self.spawn();
        ksr.wait_until_ready().await;
        ksr
    }
}

/// This is a running ksr. Dropping it kills the process with SIGKILL.
pub struct Ksr {
    process: Process,
    pub url: String,
    _folder: TempDir,
}

impl Ksr {
    /// Returns the status code and the body. The code is 0 if ksr does not answer.
    pub async fn get(&self, path: &str) -> (u16, String) {
        self.request(reqwest::Method::GET, path).await
    }

    pub async fn request(&self, method: reqwest::Method, path: &str) -> (u16, String) {
        // The client has no connection pool, because each test has its own runtime.
        static HTTP: LazyLock<reqwest::Client> =
            LazyLock::new(|| reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap());
        match HTTP
            .request(method, format!("{}{path}", self.url))
            .timeout(std::time::Duration::from_secs(30))
            .send()
            .await
        {
            Ok(reply) => (reply.status().as_u16(), reply.text().await.unwrap_or_default()),
            Err(error) => {
                assert!(!self.has_exited(), "ksr has exited");
                (0, error.to_string())
            }
        }
    }

    /// Returns the body of `/status`, or null if there is none.
    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status").await.1).unwrap_or_default()
    }

    /// Returns the entry in `/status` of a reflector such as `v1/pods`, or null if there is none.
    pub async fn reflector(&self, name: &str) -> Value {
        let status = self.status().await;
        status["reflectors"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|each| each["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    /// Returns the sum of the lines of `/metrics` that start with `series`.
    pub async fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").await.1;
        let values: Vec<f64> = text
            .lines()
            .filter(|line| line.starts_with(series))
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "no metric is called {series}");
        values.iter().sum()
    }

    /// A standby is ready too.
    pub async fn wait_until_ready(&self) {
        eventually_eq("ksr is ready", async || self.get("/readyz").await, (200, "ok\n".to_owned())).await;
    }

    pub async fn wait_until_leading(&self) {
        eventually("ksr leads and is in sync", async || {
            let status = self.status().await;
            status["is_leader"] == true && status["ready"] == true
        })
        .await;
    }

    pub async fn wait_for_state(&self, reflector: &str, state: &str) {
        eventually_eq(
            &format!("{reflector} is {state}"),
            async || self.reflector(reflector).await["state"].clone(),
            state,
        )
        .await;
    }

    pub async fn wait_for_log(&self, text: &str) {
        eventually(&format!("ksr logs {text:?}"), async || self.log().contains(text)).await;
    }
}

impl Deref for Ksr {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Ksr {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
