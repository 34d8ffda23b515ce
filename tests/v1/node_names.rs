//! Tests that both clients warn about a node that the cluster does not have.

use std::path::Path;
use std::process::Command;

use harness::{Etcd, Process, V1, eventually, tool};

use crate::support::*;

#[tokio::test]
async fn a_node_without_pods_is_looked_up() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    store.put(&format!("{V1}status/pods-by-node/complete"), "{}").await;
    store.put(&format!("{V1}pods-by-node/busy/shop/web"), r#"{"metadata": {"name": "web"}}"#).await;
    let expect = async |node: &str, warning: Option<&str>| {
        for program in [Path::new(KSR).with_file_name("examples/agent"), tool("go-agent")] {
            let agent = Process::spawn(Command::new(program).args([&etcd.endpoint(), node]));
            // This comes with the first state, which follows the warning.
            eventually("it has a state", async || agent.log().contains("no reflector is following")).await;
            let log = agent.log();
            let found = log.lines().find(|line| line.contains("check the node's name"));
            assert_eq!(found.is_some(), warning.is_some(), "{log}");
            assert!(found.zip(warning).is_none_or(|(line, text)| line.contains(text) && line.contains(node)), "{log}");
        }
    };
    expect("busy", None).await;
    expect("idle", Some("nodes cannot be read")).await;
    store.put(&format!("{V1}status/nodes/complete"), "{}").await;
    store.put(&format!("{V1}nodes/idle"), r#"{"metadata": {"name": "idle"}}"#).await;
    expect("idle", None).await;
    expect("idel", Some("has no node")).await;
}

/// `go/node_names_test.go` has the same test.
#[tokio::test]
async fn the_firewall_of_an_unknown_node_gets_a_warning() {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    for kind in ["firewall", "nodes"] {
        store.put(&format!("{V1}status/{kind}/complete"), "{}").await;
    }
    store.put(&format!("{V1}firewall/nodes/n1/shop/db"), r#"{"pod": {"name": "shop/db"}}"#).await;
    let program = Path::new(KSR).with_file_name("examples/fleet");
    let agents = Process::spawn(Command::new(program).args([&etcd.endpoint(), "n1", "n2"]));
    eventually("both have a state", async || agents.log().matches("no reflector").count() == 2).await;
    assert!(agents.log().contains(r#"has no node "n2""#) && !agents.log().contains(r#"node "n1""#), "{}", agents.log());
}
