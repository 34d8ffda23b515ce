//! Tests `ksr grant`: each program works with its role, and can do no more.

use std::process::Command;

use harness::etcd_client::{Client, ConnectOptions, GetOptions, Permission};
use harness::objects::{namespaced, node, pod, with};
use harness::{Etcd, Fleet, Launch, Ran, V1, World, tool};
use serde_json::json;

use crate::support::KSR;

const SETTINGS: &str = "schemas: [v1]
resources: {firewall: true, pods-by-node: true}
custom: [{name: flags, resource: configmaps, prefix: /flags/, label-selector: flag}]";

async fn with_auth() -> Etcd {
    let mut etcd = Etcd::started(&["--bcrypt-cost=4"]).await;
    let client = &mut etcd.store().await.0;
    client.user_add("root", "password", None).await.unwrap();
    client.role_add("root").await.unwrap();
    client.user_grant_role("root", "root").await.unwrap();
    client.auth_enable().await.unwrap();
    etcd.options = ConnectOptions::new().with_user("root", "password");
    etcd
}

fn as_user(launch: Launch, user: &str) -> Launch {
    launch.config(SETTINGS).env("KSR_ETCD_USER", user).env("KSR_ETCD_PASSWORD", "password")
}

async fn grant(etcd: &Etcd, user: &str, arguments: &str) -> Ran {
    let launch = as_user(Launch::new(KSR), user).env("KSR_ETCD_ENDPOINTS", etcd.endpoint());
    launch.file("secret", "password\r\n").args(&["grant"]).args(&Vec::from_iter(arguments.split(' '))).run().await
}

async fn log_in(etcd: &Etcd, user: &str) -> Client {
    Client::connect([etcd.endpoint()], Some(ConnectOptions::new().with_user(user, "password"))).await.unwrap()
}

/// Returns those of the prefixes that the user can read. The user must not be able to write any.
async fn readable<'a>(etcd: &Etcd, user: &str, prefixes: &[&'a str]) -> Vec<&'a str> {
    let mut client = log_in(etcd, user).await;
    let mut found = Vec::new();
    for prefix in prefixes {
        let key = if prefix.starts_with('/') { (*prefix).to_owned() } else { format!("{V1}{prefix}") };
        let options = key.ends_with('/').then(|| GetOptions::new().with_prefix());
        found.extend(client.get(key.clone(), options).await.ok().map(|_| *prefix));
        assert!(client.put(key, "", None).await.is_err(), "{user} can write {prefix}");
    }
    found
}

#[tokio::test]
async fn ksr_and_its_agents_work_with_their_roles_and_can_do_no_more() {
    let world = World::with_etcd(KSR, with_auth()).await;
    let etcd = &world.etcd;
    for program in ["reflector", "node n1", "node n2 svc,endpointslices nodes", "reader pods flags --user dns"] {
        let ran = grant(etcd, "root", &format!("{program} --user-password-file secret")).await;
        assert_eq!((ran.code, &*ran.stderr), (0, ""), "{program}");
    }
    assert_eq!(as_user(world.ksr(), "ksr").args(&["check"]).run().await.code, 0);
    let ksr = as_user(world.ksr(), "ksr").ready().await;
    assert!(log_in(etcd, "ksr").await.put("/ksr/v1/other/pods/default/web", "", None).await.is_err());
    world.kube.create(&node("n2")).await;
    world.kube.create(&with(pod("default", "web"), json!({"spec": {"nodeName": "n1"}}))).await;
    world
        .kube
        .create(&namespaced("v1", "ConfigMap", "default", "a", json!({"metadata": {"labels": {"flag": ""}}})))
        .await;

    for program in [std::path::Path::new(KSR).with_file_name("examples/fleet"), tool("go-fleet")] {
        let fleet = Fleet::start(&program, &[etcd.endpoint()], "n1:password", &["n1".to_owned()]);
        fleet.until("have their pod", |agent| agent.is_current() && agent.contents.pods.len() == 1).await;
    }
    let client = |user| ksr::client::Client::new([etcd.endpoint()]).unwrap().with_user(user, "password").view();
    let views = [
        client("n1").pods_on_node("n1"),
        client("n2").backends("n2"),
        client("dns").all::<ksr::v1::Pod>().custom("flags", "/flags/"),
    ];
    for view in views {
        let mut view = view.start().unwrap();
        // Only a role that covers the heartbeats gives a view its time.
        let has_time = async {
            while view.state().is_none_or(|state| state.current_until().is_none()) {
                let _ = tokio::time::timeout(std::time::Duration::from_millis(100), view.next()).await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(90), has_time).await.unwrap();
    }

    let all = ["firewall/nodes/n1/", "firewall/nodes/n10/", "pods-by-node/n1/", "pods-by-node/n10/", "pods/"];
    let all = [&all[..], &["nodes/n2", "nodes/n20", "services/", "election/", "/flags/"]].concat();
    assert_eq!(readable(etcd, "n1", &all).await, ["firewall/nodes/n1/", "pods-by-node/n1/"]);
    assert_eq!(readable(etcd, "n2", &all).await, ["nodes/n2", "services/"]);
    assert_eq!(readable(etcd, "dns", &all).await, ["pods/", "/flags/"]);
    assert!(!ksr.log().contains("denie"), "{}", ksr.log());
    assert!(grant(etcd, "ksr", "node n3").await.stderr.contains("connect as a user with the role root"));
}

#[tokio::test]
async fn the_printed_commands_make_the_same_role_and_user() {
    let etcd = with_auth().await;
    let printed = grant(&etcd, "nobody", "node n1 flags firewall --user it's;$x --print").await;
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().env("PATH", tool("etcdctl").parent().unwrap()).env("ETCDCTL_USER", "root:password");
    assert!(
        shell
            .env("ETCDCTL_ENDPOINTS", etcd.endpoint())
            .args(["-ec", &printed.stdout])
            .output()
            .unwrap()
            .status
            .success()
    );
    let created = grant(&etcd, "root", "node n1 flags firewall -o json").await.json();

    let admin = &mut etcd.store().await.0;
    let permissions = admin.role_get("n1").await.unwrap().permissions();
    assert_eq!(admin.role_get("it's;$x").await.unwrap().permissions(), permissions);
    assert_eq!(created["permissions"].as_array().unwrap().len(), permissions.len());
    assert_eq!(admin.user_get("it's;$x").await.unwrap().roles(), ["it's;$x"]);
    assert!(admin.auth_client().authenticate("n1".to_owned(), String::new()).await.is_err());
}

#[tokio::test]
async fn a_second_grant_takes_nothing_away_and_names_what_is_more_than_needed() {
    let etcd = Etcd::started(&["--bcrypt-cost=4"]).await;
    let admin = &mut etcd.store().await.0;
    assert!(grant(&etcd, "root", "reader flags --user dns").await.stderr.contains("authentication is off"));
    admin.role_grant_permission("dns", Permission::read_write("/flags/").with_prefix()).await.unwrap();
    admin.role_add("other").await.unwrap();
    admin.user_grant_role("dns", "other").await.unwrap();
    let before = admin.role_get("dns").await.unwrap().permissions();

    let again = grant(&etcd, "root", "reader flags --user dns --user-password-file secret").await;
    for warning in ["allows more, at /flags/;", "keeps its password", "also has these roles: other"] {
        assert!(again.code == 0 && again.stderr.contains(warning), "{again:?}");
    }
    assert_eq!(admin.role_get("dns").await.unwrap().permissions(), before);

    for (arguments, message) in [
        ("reader pods", "--user"),
        ("node ksr", "--user"),
        ("reader podz --user a", "pods"),
        ("reader pods --user root", "administrator"),
        ("node n1/..", "no node can be called"),
        ("node n1 --user-password-file missing", "--user-password-file: cannot read missing"),
    ] {
        let ran = grant(&etcd, "root", arguments).await;
        assert!(ran.code == 2 && ran.stderr.contains(message), "{ran:?}");
    }
    assert_eq!(admin.role_list().await.unwrap().roles(), ["dns", "other"]);
}
