//! Runs real servers on loopback for ksr's tests, benchmark, soak test and demo. Every failure here panics, so a test
//! whose server is missing fails. Dropping a server kills it.

mod apiserver;
mod balancer;
pub mod cases;
mod distance;
mod etcd;
mod fleet;
mod gateway;
mod helm;
pub mod histories;
mod ksr;
pub mod objects;
mod pki;
mod process;
mod proxy;
mod relay;
mod throttle;
mod wait;
mod world;

pub use apiserver::{ApiServer, Kube};
pub use balancer::Balancer;
pub use distance::Distance;
pub use etcd::{Etcd, Store};
pub use etcd_client;
pub use fleet::{Agent, Contents, Fleet};
pub use gateway::{Certificates, INTRUDER_KEY, tls_client, try_changes};
pub use helm::helm;
pub use ksr::{Ksr, Launch, Ran};
pub use pki::Authority;
pub use process::{Process, free_port, repository, tool};
pub use proxy::GrpcProxy;
pub use relay::Relay;
pub use reqwest;
pub use wait::{eventually, eventually_eq, eventually_within};
pub use world::{CONTIV, Tenant, V1, World};
