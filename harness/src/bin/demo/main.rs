//! `scripts/demo` runs this program, which starts two local servers, a sample application, and ksr between them.

mod changes;
mod hints;

use std::convert::Infallible;

use changes::Changes;
use harness::World;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [mut interrupt, mut terminate, mut hang_up] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(|kind| signal(kind).unwrap());
    // Dropping the `demo` future at any point kills its servers and removes their folders.
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hang_up.recv() => return,
        never = demo() => match never {},
    }
    println!("\nStopped the servers and removed their data.");
}

async fn demo() -> Infallible {
    let program = std::env::current_exe().unwrap().with_file_name("ksr").display().to_string();
    println!("Starting a Kubernetes API server and an etcd on loopback...");
    let world = World::start(&program).await;

    let application: Vec<Value> = serde_json::from_str(include_str!("shop.json")).unwrap();
    println!("Loading a sample application of {} objects...", application.len());
    for object in &application {
        world.kube.create(object).await;
    }

    println!("Starting ksr --schema v1 --encoding json, with the firewall on. Its keys arrive:\n");
    let mut changes = Changes::watch(&world.store).await;
    let ksr =
        world.ksr().config("resources: {firewall: true}").args(&["--schema", "v1", "--encoding", "json"]).ready().await;
    ksr.wait_until_leading().await;
    changes.show_keys_so_far(&world.store).await;
    for command in ["reach shop/web-0 shop/db-0", "backends --node worker-1 shop/web"] {
        let ran = world.ksr().args(&command.split(' ').collect::<Vec<_>>()).run().await;
        print!("\n$ ksr {command}\n{}{}", ran.stdout, ran.stderr);
    }
    hints::print(&world, &program, &ksr.url);
    changes.show_for_ever().await
}
