//! Runs etcd's gRPC proxy.

use std::process::Command;

use crate::{Etcd, Process, eventually, free_port, tool};

/// This is etcd's gRPC proxy, in front of one member.
pub struct GrpcProxy {
    pub port: u16,
    pub process: Process,
    _folder: tempfile::TempDir,
}

impl GrpcProxy {
    pub async fn to(etcd: &Etcd) -> Self {
        let port = free_port();
        let folder = tempfile::TempDir::new().unwrap();
        let mut command = Command::new(tool(etcd.program));
        command.env_clear().current_dir(folder.path()).args(["grpc-proxy", "start", "--endpoints", &etcd.endpoint()]);
        for flag in ["--listen-addr", "--advertise-client-url"] {
            command.args([flag, &format!("127.0.0.1:{port}")]);
        }
        let proxy = Self { port, process: Process::spawn(&mut command), _folder: folder };
        eventually("the proxy listens", async || tokio::net::TcpStream::connect(proxy.endpoint()).await.is_ok()).await;
        proxy
    }

    pub fn endpoint(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }
}
