//! Imitates a long network path.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// This TCP relay on loopback delays every reply by the same time, however many are on their way.
pub struct Distance {
    pub endpoint: String,
    _task: JoinSet<()>,
}

impl Distance {
    pub async fn to(target: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = listener.local_addr().unwrap().to_string();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(carry(client, target, round_trip));
            }
        });
        Self { endpoint, _task: task }
    }
}

async fn carry(mut client: TcpStream, target: u16, delay: Duration) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let (sender, mut on_the_way) = unbounded_channel();
    let receive = async move {
        loop {
            let mut chunk = Vec::with_capacity(16 * 1024);
            if from_server.read_buf(&mut chunk).await? == 0 || sender.send((Instant::now() + delay, chunk)).is_err() {
                return Ok(());
            }
        }
    };
    let deliver = async {
        while let Some((due, chunk)) = on_the_way.recv().await {
            sleep_until(due).await;
            to_client.write_all(&chunk).await?;
        }
        Ok(())
    };
    tokio::select! {
        outcome = receive => outcome,
        outcome = deliver => outcome,
        outcome = tokio::io::copy(&mut from_client, &mut to_server) => outcome.map(drop),
    }
}
