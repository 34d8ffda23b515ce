//! Stands in for a Service: it passes each new connection to one of its ports, at random.

use harness::free_port;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// A whole fleet connects at once.
const BACKLOG: u32 = 4096;

pub struct Balancer {
    port: u16,
    targets: watch::Sender<Vec<u16>>,
    task: JoinHandle<()>,
}

impl Balancer {
    pub fn start() -> Self {
        let port = free_port();
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], port).into()).unwrap();
        let (targets, receiver) = watch::channel(Vec::new());
        Self { port, targets, task: tokio::spawn(serve(socket.listen(BACKLOG).unwrap(), receiver)) }
    }

    pub fn endpoint(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn send_to(&self, ports: &[u16]) {
        self.targets.send_replace(ports.to_vec());
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(listener: TcpListener, targets: watch::Receiver<Vec<u16>>) {
    loop {
        let (mut client, _) = listener.accept().await.unwrap();
        let Some(port) = fastrand::choice(targets.borrow().clone()) else { continue };
        tokio::spawn(async move {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}
