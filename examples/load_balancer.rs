//! This load balancer prints what it would program on one node.
//!
//!     cargo run --no-default-features --example load_balancer -- 127.0.0.1:2379 node-1

use ksr::client::{Backends, Client};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, endpoint, node] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: load_balancer ETCD-ENDPOINT NODE".into());
    };
    let mut view = Client::new([endpoint])?.view().backends(node).start()?;
    let mut backends = Backends::new(node);
    loop {
        let batch = view.next().await;
        if let Some(staleness) = batch.staleness() {
            eprintln!("may be out of date: {staleness}");
        }
        for change in backends.apply(&batch) {
            if let Some(frontend) = &change.new {
                println!("send {frontend} to {:?}", frontend.backends);
            } else if let Some(frontend) = &change.old {
                println!("remove {frontend}");
            }
        }
    }
}
