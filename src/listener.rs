//! Opens a port, and accepts its connections.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpStream;
use tokio::time::sleep;

/// Listens on `address`. The form `:port` means all IPv4 and IPv6 addresses, or all IPv4 addresses on a host without
/// IPv6.
pub fn bind(address: &str, backlog: i32) -> io::Result<TcpListener> {
    let listener = match address.strip_prefix(':').and_then(|port| port.parse().ok()) {
        Some(port) => bind_everywhere(port)?,
        None => TcpListener::bind(address)?,
    };
    SockRef::from(&listener).listen(backlog)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn bind_everywhere(port: u16) -> io::Result<TcpListener> {
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    };
    // Some hosts make IPv6 sockets IPv6-only by default.
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    Ok(socket.into())
}

pub async fn accept(listener: &tokio::net::TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            // The most likely cause is that the process has run out of file descriptors.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}
