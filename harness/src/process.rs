//! Runs child processes, finds the installed tools, and reserves ports.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::NamedTempFile;

use crate::eventually_within;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Returns the path of a program that `scripts/tools` has installed.
pub fn tool(name: &str) -> PathBuf {
    let path = repository().join(".tools/bin").join(name);
    assert!(path.exists(), "{} is missing; scripts/test installs it", path.display());
    path
}

/// Returns a port that stays reserved for this process, even while its server is down. The port is below the range that
/// the kernel uses for outgoing connections. This process holds a neighbouring port, which tells other test processes
/// that the port is taken.
pub fn free_port() -> u16 {
    static RESERVED: Mutex<Vec<TcpListener>> = Mutex::new(Vec::new());
    loop {
        let port = fastrand::u16(6_000..16_000) * 2;
        if let (Ok(marker), Ok(_)) =
            (TcpListener::bind(("127.0.0.1", port + 1)), TcpListener::bind(("127.0.0.1", port)))
        {
            RESERVED.lock().unwrap().push(marker);
            return port;
        }
    }
}

/// This is a child process whose output goes to a file. If a test fails, the end of that file is shown.
pub struct Process {
    child: Child,
    name: String,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_stderr(command, None)
    }

    pub fn spawn_with_stderr(command: &mut Command, stderr: Option<Stdio>) -> Self {
        Self::spawn_with(command, Stdio::null(), stderr)
    }

    pub fn spawn_with(command: &mut Command, stdin: Stdio, stderr: Option<Stdio>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || Stdio::from(File::options().append(true).open(log.path()).unwrap());
        let name = Path::new(command.get_program()).file_name().unwrap().display().to_string();
        let child = command.stdin(stdin).stdout(output()).stderr(stderr.unwrap_or_else(output)).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")), name, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn has_exited(&self) -> bool {
        std::fs::read_to_string(format!("/proc/{}/stat", self.id())).map_or(true, |stat| stat.contains(") Z "))
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub async fn terminate(&mut self) -> ExitStatus {
        self.ask_to_terminate();
        self.exit().await
    }

    pub fn ask_to_terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn hang_up(&self) {
        self.signal(Signal::HUP);
    }

    pub async fn interrupt(&mut self) -> ExitStatus {
        self.signal(Signal::INT);
        self.exit().await
    }

    /// Waits for the process to exit, for up to Kubernetes' default grace period.
    pub async fn exit(&mut self) -> ExitStatus {
        let exited = async || self.child.try_wait().unwrap().ok_or_else(|| "still running".to_owned());
        eventually_within(Duration::from_secs(30), "the process exits", exited).await
    }

    pub fn limit_descriptors(&self, limit: u64) {
        let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
        prlimit(Some(Pid::from_child(&self.child)), Resource::Nofile, limit).unwrap();
    }

    /// Runs `work` in the process's network namespace. A socket stays in the namespace where it was made.
    pub fn in_its_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.id())).unwrap();
        let enter_and_work = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    /// Returns the user and system time that the process has used.
    pub fn cpu(&self) -> Duration {
        cpu_of(self.id())
    }

    pub fn resident_mib(&self) -> f64 {
        self.memory_mib("VmRSS:")
    }

    pub fn peak_mib(&self) -> f64 {
        self.memory_mib("VmHWM:")
    }

    fn memory_mib(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix(field)).expect("the process has exited");
        kib.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().map(|line| &line[..line.floor_char_boundary(400)]).collect();
            let shown = if self.name == "ksr" { 25 } else { 3 };
            eprintln!("---- the end of {}'s log\n{}", self.name, lines[lines.len().saturating_sub(shown)..].join("\n"));
        }
    }
}

pub(crate) fn cpu_of(id: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
    let ticks: u64 =
        stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2).map(|n| n.parse::<u64>().unwrap()).sum();
    Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
