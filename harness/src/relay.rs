//! Injects network faults between a client and a server.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;

use crate::free_port;

/// This TCP relay on loopback can cut connections, or hold their bytes back without a reset.
pub struct Relay {
    pub port: u16,
    rules: watch::Sender<Rules>,
    counts: Arc<Counts>,
    task: JoinHandle<()>,
}

/// Connections are numbered in order of arrival. A rule applies to the connections below the rule's number.
#[derive(Clone, Default)]
struct Rules {
    cut: usize,
    requests_held: usize,
    replies_held: usize,
    /// Each connection is cut after this many bytes from the server.
    reply_limit: Option<usize>,
    /// Each connection goes silent for good after this many bytes from the server.
    stall_limit: Option<usize>,
    /// A connection whose first request has all these texts gets its replies a byte at a time.
    trickled: Option<Vec<String>>,
    /// A connection is cut when its client sends this text.
    banned: Option<String>,
}

#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    held_request_bytes: AtomicUsize,
    reply_bytes: AtomicUsize,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let rules = watch::Sender::new(Rules::default());
        let counts = Arc::new(Counts::default());
        let receiver = rules.subscribe();
        let shared = counts.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let number = shared.accepted.fetch_add(1, SeqCst);
                connections.spawn(carry(
                    client,
                    target,
                    Link { number, rules: receiver.clone(), counts: shared.clone(), first_request: Arc::default() },
                ));
            }
        });
        Self { port, rules, counts, task }
    }

    pub fn endpoint(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn connections(&self) -> usize {
        self.counts.accepted.load(SeqCst)
    }

    /// Returns how many bytes from clients are being held back.
    pub fn held_request_bytes(&self) -> usize {
        self.counts.held_request_bytes.load(SeqCst)
    }

    /// Returns how many bytes the server has sent.
    pub fn reply_bytes(&self) -> usize {
        self.counts.reply_bytes.load(SeqCst)
    }

    /// Closes the open connections, and closes new connections until [`Self::repair`] is called.
    pub fn cut(&self) {
        self.rules.send_modify(|rules| rules.cut = usize::MAX);
    }

    /// Closes the open connections. New connections work.
    pub fn reset(&self) {
        self.rules.send_modify(|rules| rules.cut = self.connections());
    }

    /// Holds back all bytes on the open connections until [`Self::repair`] is called. New connections work.
    pub fn silence(&self) {
        self.rules
            .send_modify(|rules| (rules.requests_held, rules.replies_held) = (self.connections(), self.connections()));
    }

    /// Works like [`Self::silence`], but requests still reach the server.
    pub fn silence_replies(&self) {
        self.rules.send_modify(|rules| rules.replies_held = self.connections());
    }

    /// Closes the open connections, and any new connection whose client sends `text`.
    pub fn ban(&self, text: &str) {
        self.rules.send_modify(|rules| rules.banned = Some(text.to_owned()));
        self.reset();
    }

    pub fn cut_each_after(&self, reply_bytes: usize) {
        self.rules.send_modify(|rules| rules.reply_limit = Some(reply_bytes));
    }

    /// `None` lets later replies through, and leaves the stalled connections stalled.
    pub fn stall_each_after(&self, reply_bytes: Option<usize>) {
        self.rules.send_modify(|rules| rules.stall_limit = reply_bytes);
    }

    /// Keeps the connections whose first request has all these texts alive, but lets almost nothing reach their clients.
    pub fn trickle(&self, texts: &[&str]) {
        self.rules.send_modify(|rules| rules.trickled = Some(texts.iter().map(|text| (*text).to_owned()).collect()));
    }

    /// Ends the fault. Bytes that were held back are delivered now, however late.
    pub fn repair(&self) {
        self.rules.send_modify(|rules| *rules = Rules { cut: rules.cut.min(self.connections()), ..Rules::default() });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Clone)]
struct Link {
    number: usize,
    rules: watch::Receiver<Rules>,
    counts: Arc<Counts>,
    first_request: Arc<OnceLock<String>>,
}

async fn carry(client: TcpStream, target: u16, mut link: Link) -> Option<()> {
    let number = link.number;
    (number >= link.rules.borrow().cut).then_some(())?;
    let server = TcpStream::connect(("127.0.0.1", target)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let (from_client, to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    let requests = link.clone().pump(from_client, to_server, true);
    let replies = link.clone().pump(from_server, to_client, false);
    tokio::select! {
        _ = async { tokio::join!(requests, replies) } => None,
        _ = link.rules.wait_for(|rules| number < rules.cut) => None,
    }
}

impl Link {
    fn is_trickled(&self) -> bool {
        let is_in_request = |text: &String| self.first_request.get().is_some_and(|request| request.contains(text));
        self.rules.borrow().trickled.as_ref().is_some_and(|texts| texts.iter().all(is_in_request))
    }

    async fn pump(mut self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf, is_request: bool) -> Option<()> {
        let number = self.number;
        let is_held = move |rules: &Rules| number < if is_request { rules.requests_held } else { rules.replies_held };
        let mut passed = 0;
        let mut ended = false;
        while !ended {
            let mut chunks = vec![read(&mut from, &mut ended).await];
            let mut counted = 0;
            while is_held(&self.rules.borrow_and_update()) {
                let bytes = if is_request { chunks.iter().map(Vec::len).sum() } else { 0 };
                self.counts.held_request_bytes.fetch_add(bytes - std::mem::replace(&mut counted, bytes), SeqCst);
                tokio::select! {
                    chunk = read(&mut from, &mut ended), if !ended => chunks.push(chunk),
                    changed = self.rules.changed() => changed.ok()?,
                }
            }
            for chunk in chunks {
                passed += chunk.len();
                self.counts.reply_bytes.fetch_add(if is_request { 0 } else { chunk.len() }, SeqCst);
                let rules = self.rules.borrow().clone();
                if !is_request && rules.stall_limit.is_some_and(|limit| passed > limit) {
                    return std::future::pending().await;
                }
                let banned = rules.banned.is_some_and(|text| String::from_utf8_lossy(&chunk).contains(&text));
                if if is_request { banned } else { rules.reply_limit.is_some_and(|limit| passed > limit) } {
                    return None;
                }
                let mut rest = &chunk[..];
                if is_request {
                    self.first_request.get_or_init(|| String::from_utf8_lossy(rest).into_owned());
                }
                while !is_request && !rest.is_empty() && self.is_trickled() {
                    let _ = to.write_all(rest.split_off(..1)?).await;
                    sleep(Duration::from_millis(500)).await;
                }
                // The other side may have hung up, and the rest of the bytes must still be drained.
                let _ = to.write_all(rest).await;
                if counted > 0 {
                    // This imitates a slow network, where the server acts on a late request before it learns that the
                    // client gave up.
                    sleep(Duration::from_millis(100)).await;
                }
            }
            self.counts.held_request_bytes.fetch_sub(counted, SeqCst);
        }
        None
    }
}

async fn read(from: &mut OwnedReadHalf, ended: &mut bool) -> Vec<u8> {
    let mut chunk = Vec::with_capacity(16 * 1024);
    *ended = from.read_buf(&mut chunk).await.unwrap_or(0) == 0;
    chunk
}
