//! Runs a host in a network namespace behind a veth pair. The host answers on a few TCP and UDP ports.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;
use std::time::Duration;

use harness::{Process, eventually};
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::timeout;

use crate::network::run;

pub const PORTS: [u16; 2] = [80, 81];
/// Only a dropped packet takes this long.
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Host {
    pub addresses: [IpAddr; 2],
    pub process: Process,
}

impl Host {
    /// `interface` names the veth pair's end in the test's namespace, which routes between the hosts.
    pub async fn start(interface: &str, number: u8) -> Self {
        let process = Process::spawn(Command::new("unshare").args(["--net", "sleep", "infinity"]));
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        let id = process.id().to_string();
        eventually("it has a namespace", async || namespace(&id) != namespace("self")).await;
        let four = format!("10.50.{number}.");
        let six = format!("fd00:50:{number}::");
        let set_up = |interface: &str, last: u8| {
            format!(
                "ip address add {four}{last}/24 dev {interface}; ip address add {six}{last}/64 dev {interface} nodad; ip link set {interface} up"
            )
        };
        run(&format!("ip link add {interface} type veth peer name eth0 netns {id}; {}", set_up(interface, 1)));
        let routes = format!("ip route add default via {four}1; ip route add default via {six}1");
        process.in_its_network(|| run(&format!("ip link set lo up; {}; {routes}", set_up("eth0", 2))));

        let host = Self { addresses: [four, six].map(|stem| format!("{stem}2").parse().unwrap()), process };
        for address in host.addresses.iter().flat_map(|address| PORTS.map(|port| SocketAddr::new(*address, port))) {
            let listener = host.process.in_its_network(|| std::net::TcpListener::bind(address).unwrap());
            listener.set_nonblocking(true).unwrap();
            let listener = TcpListener::from_std(listener).unwrap();
            let echo = host.udp(address);
            tokio::spawn(async move { while listener.accept().await.is_ok() {} });
            tokio::spawn(async move {
                while let Ok((_, sender)) = echo.recv_from(&mut [0]).await {
                    echo.send_to(b"!", sender).await.unwrap();
                }
            });
        }
        host
    }

    pub async fn reaches(&self, protocol: &str, destination: SocketAddr) -> bool {
        if protocol == "TCP" {
            let socket =
                self.process.in_its_network(if destination.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 });
            return matches!(timeout(TIMEOUT, socket.unwrap().connect(destination)).await, Ok(Ok(_)));
        }
        let socket = self.udp(SocketAddr::new(self.addresses[usize::from(destination.is_ipv6())], 0));
        socket.send_to(b"?", destination).await.unwrap();
        matches!(timeout(TIMEOUT, socket.recv(&mut [0])).await, Ok(Ok(_)))
    }

    fn udp(&self, address: SocketAddr) -> tokio::net::UdpSocket {
        let socket = self.process.in_its_network(|| UdpSocket::bind(address).unwrap());
        socket.set_nonblocking(true).unwrap();
        tokio::net::UdpSocket::from_std(socket).unwrap()
    }
}
