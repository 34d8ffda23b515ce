//! Runs etcd members, and provides a client with shorthands for tests.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, DeleteOptions, GetOptions, KeyValue};
use serde_json::Value;
use tempfile::TempDir;

use crate::throttle::Throttle;
use crate::{Process, Relay, eventually, eventually_eq, eventually_within, free_port, tool};

/// etcd 3.4 takes a socket's name only in the form of a host and a port.
const SOCKET: &str = "etcd.sock:0";

/// This is one etcd member. It keeps its ports and its data when it is stopped.
pub struct Etcd {
    pub port: u16,
    /// These extra flags apply at the next start.
    pub flags: Vec<String>,
    /// The harness connects with these options, which hold a login if etcd requires one.
    pub options: ConnectOptions,
    pub scheme: &'static str,
    /// This is the program's name in `.tools/bin`.
    pub program: &'static str,
    /// In a cluster, the other members reach this member through this relay.
    peer_relay: Option<Relay>,
    peer_port: u16,
    folder: TempDir,
    cores: Option<f64>,
    throttle: Option<Throttle>,
    process: Option<Process>,
}

impl Etcd {
    /// Prepares a member without starting it.
    pub fn new(flags: &[&str]) -> Self {
        let flags = flags.iter().map(|flag| (*flag).to_owned()).collect();
        let folder = TempDir::new().unwrap();
        let options = ConnectOptions::new();
        Self {
            port: free_port(),
            flags,
            options,
            scheme: "http",
            program: "etcd",
            peer_relay: None,
            peer_port: free_port(),
            folder,
            cores: None,
            throttle: None,
            process: None,
        }
    }

    pub async fn started(flags: &[&str]) -> Self {
        let mut etcd = Self::new(flags);
        etcd.start().await;
        etcd
    }

    /// Starts a member that also listens on [`Self::socket`].
    pub async fn with_socket(flags: &[&str]) -> Self {
        let mut etcd = Self::new(flags);
        etcd.flags.push(format!("--listen-client-urls=http://{},unix://{SOCKET}", etcd.endpoint()));
        etcd.start().await;
        etcd
    }

    pub async fn cluster(size: usize) -> Vec<Self> {
        Self::cluster_of((0..size).map(|_| Self::new(&[])).collect()).await
    }

    /// Starts three members, of which the last does not become the leader. Only such a member can be made to lag.
    pub async fn cluster_with_follower() -> [Self; 3] {
        let follower = Self::new(&["--election-timeout=50000", "--initial-election-tick-advance=false"]);
        Self::cluster_of(vec![Self::new(&[]), Self::new(&[]), follower]).await.try_into().ok().unwrap()
    }

    async fn cluster_of(mut members: Vec<Self>) -> Vec<Self> {
        for member in &mut members {
            member.peer_relay = Some(Relay::to(member.peer_port).await);
        }
        let peers: Vec<_> = members.iter().map(|member| format!("m{}={}", member.port, member.peer_url())).collect();
        for member in &mut members {
            member.flags.push(format!("--initial-cluster={}", peers.join(",")));
            member.spawn();
        }
        for member in &members {
            member.ready().await;
        }
        members
    }

    /// Partitions this member from the others, in both directions. Clients can still reach it.
    pub async fn cut_off(&self, others: &[&Self]) {
        let sender = self.sender_header().await;
        self.peer_relay.as_ref().unwrap().cut();
        others.iter().for_each(|other| other.peer_relay.as_ref().unwrap().ban(&sender));
    }

    /// Holds back the log entries for this member. It still gets the leader's heartbeats, so it seems healthy.
    pub async fn lag(&self, others: &[&Self]) {
        let sender = self.sender_header().await;
        others.iter().for_each(|other| other.peer_relay.as_ref().unwrap().trickle(&["/stream/msgapp/", &sender]));
    }

    /// Ends the faults of the connections from the other members to this one.
    pub fn repair(&self) {
        self.peer_relay.as_ref().unwrap().repair();
    }

    async fn sender_header(&self) -> String {
        format!("X-Server-From: {:x}", self.store().await.0.status().await.unwrap().header().unwrap().member_id())
    }

    pub fn endpoint(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn socket(&self) -> String {
        format!("unix://{}", self.folder.path().join(SOCKET).display())
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("etcd is stopped")
    }

    pub async fn start(&mut self) {
        self.spawn();
        self.ready().await;
    }

    /// Holds the member to this many cores, also after a restart.
    pub fn limit_cpu(&mut self, cores: Option<f64>) {
        self.cores = cores;
        self.throttle = cores.map(|cores| Throttle::new(self.process().id(), cores));
    }

    /// Kills the member.
    pub fn stop(&mut self) {
        self.throttle = None;
        self.process = None;
    }

    /// Stops the member and deletes its data.
    pub fn wipe(&mut self) {
        self.stop();
        std::fs::remove_dir_all(self.data()).unwrap();
    }

    /// Copies the member's current data while the member keeps running.
    pub fn back_up(&self) -> TempDir {
        let backup = TempDir::new().unwrap();
        self.process().pause();
        copy(&self.data(), &backup.path().join("data"));
        self.process().resume();
        backup
    }

    /// Stops the member and replaces its data with the backup.
    pub fn restore(&mut self, backup: &TempDir) {
        self.wipe();
        copy(&backup.path().join("data"), &self.data());
    }

    /// Opens a new connection.
    pub async fn store(&self) -> Store {
        self.connect().await.unwrap()
    }

    /// Returns how often a method such as `Range` has been called since the member started.
    pub async fn calls(&self, method: &str) -> u64 {
        self.metric(&format!("grpc_server_started_total{{grpc_method=\"{method}\"")).await as u64
    }

    /// Returns the value of the first line of `/metrics` that starts with `series`.
    pub async fn metric(&self, series: &str) -> f64 {
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let metrics =
            http.get(format!("http://{}/metrics", self.endpoint())).send().await.unwrap().text().await.unwrap();
        metrics.lines().find(|line| line.starts_with(series)).unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    async fn connect(&self) -> Result<Store, etcd_client::Error> {
        let url = format!("{}://{}", self.scheme, self.endpoint());
        Client::connect([url], Some(self.options.clone().with_timeout(Duration::from_secs(30)))).await.map(Store)
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn peer_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.peer_relay.as_ref().map_or(self.peer_port, |relay| relay.port))
    }

    fn spawn(&mut self) {
        let client = format!("{}://{}", self.scheme, self.endpoint());
        let peer = self.peer_url();
        let mut command = Command::new(tool(self.program));
        command.env_clear().current_dir(self.folder.path());
        command.args(["--name", &format!("m{}", self.port), "--data-dir"]).arg(self.data());
        command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
        command.args([
            "--listen-peer-urls",
            &format!("http://127.0.0.1:{}", self.peer_port),
            "--initial-advertise-peer-urls",
            &peer,
        ]);
        command.arg(format!("--initial-cluster=m{}={peer}", self.port)).args(&self.flags);
        self.process = Some(Process::spawn(&mut command));
        self.limit_cpu(self.cores);
    }

    async fn ready(&self) {
        let read = async || self.connect().await?.0.get("health", None).await;
        let answers = async || read().await.map_err(|error| error.to_string());
        eventually_within(Duration::from_secs(120), "etcd answers", answers).await;
    }
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

/// This wraps a stock etcd client with shorthands for tests.
#[derive(Clone)]
pub struct Store(pub Client);

impl Store {
    pub async fn put(&self, key: &str, value: impl Into<Vec<u8>>) {
        self.0.kv_client().put(key, value, None).await.unwrap();
    }

    pub async fn delete(&self, key: &str) {
        self.0.kv_client().delete(key, None).await.unwrap();
    }

    pub async fn delete_prefix(&self, prefix: &str) {
        self.0.kv_client().delete(prefix, Some(DeleteOptions::new().with_prefix())).await.unwrap();
    }

    pub async fn get(&self, key: &str) -> Option<KeyValue> {
        self.0.kv_client().get(key, None).await.unwrap().take_kvs().pop()
    }

    /// Returns null if the key is missing or its value is not JSON.
    pub async fn json(&self, key: &str) -> Value {
        self.get(key).await.and_then(|kv| serde_json::from_slice(kv.value()).ok()).unwrap_or_default()
    }

    pub async fn all(&self, prefix: &str) -> BTreeMap<String, KeyValue> {
        let mut client = self.0.kv_client().max_decoding_message_size(usize::MAX);
        let keys = client.get(prefix, Some(GetOptions::new().with_prefix())).await.unwrap().take_kvs();
        keys.into_iter().map(|kv| (String::from_utf8_lossy(kv.key()).into_owned(), kv)).collect()
    }

    /// Returns the keys under a prefix, with the prefix removed.
    pub async fn keys(&self, prefix: &str) -> Vec<String> {
        self.all(prefix).await.into_keys().map(|key| key[prefix.len()..].to_owned()).collect()
    }

    /// Returns the revision at which each key under a prefix was last written.
    pub async fn revisions(&self, prefix: &str) -> BTreeMap<String, i64> {
        self.all(prefix).await.into_iter().map(|(key, kv)| (key, kv.mod_revision())).collect()
    }

    /// Returns every value that a key has had, with `None` for a delete.
    pub async fn history(&self, key: &str) -> Vec<Option<Value>> {
        let end = format!("/end-of-history/{}", fastrand::u64(..));
        self.put(&end, "").await;
        let options = etcd_client::WatchOptions::new().with_prefix().with_start_revision(1);
        let mut watch = self.0.watch_client().watch("/", Some(options)).await.unwrap();
        let mut values = Vec::new();
        loop {
            for event in watch.message().await.unwrap().unwrap().events() {
                let kv = event.kv().unwrap();
                let is_put = event.event_type() == etcd_client::EventType::Put;
                if kv.key() == end.as_bytes() {
                    return values;
                } else if kv.key() == key.as_bytes() {
                    values.push(is_put.then(|| serde_json::from_slice(kv.value()).unwrap_or_default()));
                }
            }
        }
    }

    pub async fn count(&self, prefix: &str) -> usize {
        let options = GetOptions::new().with_prefix().with_count_only();
        self.0.kv_client().get(prefix, Some(options)).await.unwrap().count() as usize
    }

    pub async fn revision(&self) -> i64 {
        self.0.kv_client().get("health", None).await.unwrap().header().unwrap().revision()
    }

    pub async fn wait_for(&self, key: &str) {
        eventually(&format!("{key} is there"), async || self.get(key).await.is_some()).await;
    }

    pub async fn wait_until_gone(&self, key: &str) {
        eventually(&format!("{key} is gone"), async || self.get(key).await.is_none()).await;
    }

    /// Waits until the key's JSON value has `expected` at a JSON pointer such as `/labels/app`.
    pub async fn wait_for_field<T: Debug>(&self, key: &str, pointer: &str, expected: T)
    where
        Value: PartialEq<T>,
    {
        let field = async || self.json(key).await.pointer(pointer).cloned().unwrap_or_default();
        eventually_eq(&format!("{key} has the right {pointer}"), field, expected).await;
    }
}
