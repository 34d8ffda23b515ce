//! Runs one agent that knows who has every address. It is a program of its own, so that the benchmark's code does not
//! count toward its memory. It prints the owners of some addresses and then `ready`. It keeps following, and prints
//! `read again` once it is current after another full read.
//!
//!     address-agent ENDPOINT ADDRESS...

use std::time::SystemTime;

use ksr::client::{Client, Lookup};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let endpoint = arguments.next().ok_or("usage: address-agent ENDPOINT ADDRESS...")?;
    let mut view = Client::new([endpoint])?.view().addresses().start()?;
    while view.next().await.staleness().is_some() {}
    let state = view.state().ok_or("a current view has no state")?;
    for address in arguments {
        if let Lookup::Owner(owner) = state.addresses().lookup(address.parse()?, SystemTime::now()) {
            let names = [owner.namespace(), owner.name(), owner.uid(), owner.node(), owner.zone()].join(" ");
            println!("owner {address} {names} {} {}", owner.workload_name(), owner.service_account());
        }
    }
    println!("ready");
    let reads = view.full_reads();
    while view.next().await.staleness().is_some() || view.full_reads() == reads {}
    println!("read again");
    loop {
        view.next().await;
    }
}
