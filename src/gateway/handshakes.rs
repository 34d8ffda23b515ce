//! Makes the TLS handshakes, on a thread of their own. A crowd of new agents then does not delay the connected ones, which
//! would take the delay for a failure, and join the crowd.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_openssl::SslStream;

use crate::tls::Acceptor;

/// Further handshakes wait. This bounds the memory that strangers can take, and the time that one handshake takes.
const MAX_HANDSHAKES: usize = 256;
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// In a crowd, a handshake that was given up for being slow would only come again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Handshakes {
    runtime: Handle,
    turns: Semaphore,
}

impl Handshakes {
    pub fn start() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().build()?;
        let handshakes = Self { runtime: runtime.handle().clone(), turns: Semaphore::new(MAX_HANDSHAKES) };
        let run = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("handshakes".to_owned()).spawn(run).map(|_| handshakes)
    }

    /// Returns `None` for a client that has left already, as a probe does, or one that has tired of waiting.
    pub async fn accept(&self, stream: TcpStream, acceptor: Acceptor) -> io::Result<Option<SslStream<TcpStream>>> {
        stream.set_nodelay(true)?;
        // A silent client takes nobody's turn.
        timeout(FIRST_BYTE_TIMEOUT, stream.readable()).await??;
        let _turn = self.turns.acquire().await;
        if stream.ready(Interest::READABLE).await?.is_read_closed() {
            return Ok(None);
        }
        let handshake = async move {
            let mut stream = acceptor.accept(stream).await?;
            // The pings that find a dead client begin only once the client has spoken.
            Ok(Pin::new(&mut stream).peek(&mut [0]).await.ok().map(|_| stream))
        };
        self.runtime.spawn(timeout(HANDSHAKE_TIMEOUT, handshake)).await??
    }
}
