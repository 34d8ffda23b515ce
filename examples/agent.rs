//! This tiny agent prints the pods of one node, and then each change.
//!
//!     cargo run --no-default-features --example agent -- 127.0.0.1:2379 node-1

use ksr::client::{Client, Event};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, endpoint, node] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: agent ETCD-ENDPOINT NODE".into());
    };
    let mut pods = Client::dial(endpoint, "")?.watch_node(node);
    loop {
        match pods.next().await {
            Event::Snapshot(all) => all.iter().for_each(|(key, pod)| println!("have {key:?} at {:?}", pod.ips)),
            Event::Put { key, object } => println!("put {key:?} at {:?}", object.ips),
            Event::Delete { key, .. } => println!("delete {key:?}"),
            other => println!("{other:?}"),
        }
    }
}
