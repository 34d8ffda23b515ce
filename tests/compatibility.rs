//! Runs the released agents against this ksr, and this commit's clients against a released ksr on the released role.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::etcd_client::{ConnectOptions, Permission};
use harness::objects::{pod, with};
use harness::{Agent, Certificates, Etcd, Fleet, Process, V1, World, eventually, free_port, repository, tool};
use serde_json::json;

const KSR: &str = env!("CARGO_BIN_EXE_ksr");
const SETTINGS: &str = "resources: {firewall: true, pods-by-node: true}\netcd: {user: root, password: secret}";

fn released(commit: &str, program: &str) -> PathBuf {
    let path = repository().join("target/releases").join(commit).join(program);
    assert!(path.exists(), "{} is missing; scripts/compatibility builds it", path.display());
    path
}

/// Turns auth on, with the role that `3a7b71a` documents for a firewall agent.
async fn enable_auth(etcd: &mut Etcd) {
    let mut admin = etcd.store().await.0;
    for name in ["root", "agent"] {
        admin.user_add(name, "secret", None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    for prefix in ["firewall/nodes/n1/", "firewall/sets/", "status/firewall/", "status/behind/"] {
        admin.role_grant_permission("agent", Permission::read(format!("{V1}{prefix}")).with_prefix()).await.unwrap();
    }
    admin.auth_enable().await.unwrap();
    etcd.options = ConnectOptions::new().with_user("root", "secret");
}

/// Goes through ordinary changes, a hand-over, a restart, a restore and, without auth, a wipe. Each step creates one
/// pod and deletes one. `catch_up` must wait until the agents have the pods that exist, and have lost only the others.
async fn go_through_faults(mut world: World, has_auth: bool, catch_up: impl AsyncFn(&BTreeSet<String>, usize)) {
    let start = async |world: &World| world.ksr().config(SETTINGS).args(&["--schema", "v1"]).ready().await;
    let namespace = "default";
    let on_n1 = |number: usize| with(pod(namespace, &format!("p{number}")), json!({"spec": {"nodeName": "n1"}}));
    let pods = |numbers: [usize; 2]| BTreeSet::from(numbers.map(|number| format!("{namespace}/p{number}")));
    for number in [0, 1] {
        world.kube.create(&on_n1(number)).await;
    }
    let mut ksr = start(&world).await;
    catch_up(&pods([0, 1]), 0).await;
    let mut backup = None;
    let steps = ["change", "hand-over", "restart", "restore", "change", "wipe"];
    for (number, step) in steps.into_iter().enumerate().filter(|(_, step)| *step != "wipe" || !has_auth) {
        println!("{step}");
        match step {
            "hand-over" => _ = ksr.terminate().await,
            "restart" => world.etcd.stop(),
            "restore" => world.etcd.restore(backup.as_ref().unwrap()),
            "wipe" => world.etcd.wipe(),
            _ => backup = Some(world.etcd.back_up()),
        }
        world.kube.delete(&on_n1(number)).await;
        world.kube.create(&on_n1(number + 2)).await;
        match step {
            "change" => {}
            "hand-over" => ksr = start(&world).await,
            _ => world.etcd.start().await,
        }
        catch_up(&pods([number + 1, number + 2]), number + 1).await;
    }
}

async fn fleets_get_through_faults(ksr: &Path, programs: &[PathBuf], has_auth: bool) {
    let mut world = World::with_etcd(ksr.to_str().unwrap(), Etcd::started(&["--bcrypt-cost=4"])).await;
    if has_auth {
        enable_auth(&mut world.etcd).await;
    }
    let login = if has_auth { "agent:secret" } else { "" };
    let start = |program: &PathBuf| Fleet::start(program, &[world.etcd.endpoint()], login, &["n1".to_owned()]);
    let fleets = Vec::from_iter(programs.iter().map(start));
    let catch_up = async |pods: &BTreeSet<String>, deleted: usize| {
        for (fleet, program) in fleets.iter().zip(programs) {
            let is_equal = |agent: &Agent| agent.is_current() && agent.contents.pods.keys().eq(pods);
            fleet.until(&format!("of {} equal the cluster", program.display()), is_equal).await;
            assert_eq!(fleet.each(|agent| agent.removed_pods().count()), [deleted]);
        }
    };
    go_through_faults(world, has_auth, catch_up).await;
}

#[tokio::test]
async fn the_second_release_s_agents_follow_this_ksr() {
    let programs = ["examples/fleet", "examples/go-fleet"].map(|program| released("3a7b71a", program));
    fleets_get_through_faults(Path::new(KSR), &programs, false).await;
    // That release's Go client never logs in again after a restore, whichever ksr writes the store.
    fleets_get_through_faults(Path::new(KSR), &programs[..1], true).await;
}

#[tokio::test]
async fn the_second_release_s_agents_read_through_the_gateway() {
    let world = World::with_etcd(KSR, Etcd::with_socket(&[])).await;
    let certificates = Certificates::issue();
    let port = free_port();
    let launch =
        world.ksr().config(&certificates.gateway_settings(port)).env("KSR_ETCD_ENDPOINTS", world.etcd.socket());
    let _ksr = launch.args(&["--schema", "v1", "--resources", "firewall"]).ready().await;
    let start = |program| {
        let endpoint = format!("127.0.0.1:{port}");
        Fleet::with_tls(&released("3a7b71a", program), &endpoint, certificates.folder(), &["n1".to_owned()])
    };
    let fleets = ["examples/fleet", "examples/go-fleet"].map(start);
    for count in [1, 2] {
        world.kube.create(&with(pod("default", &format!("p{count}")), json!({"spec": {"nodeName": "n1"}}))).await;
        for fleet in &fleets {
            fleet.until("have the pod", |agent| agent.is_current() && agent.contents.pods.len() == count).await;
        }
    }
}

#[tokio::test]
async fn these_clients_follow_the_second_release_and_work_on_its_role() {
    let programs = [Path::new(KSR).with_file_name("examples/fleet"), tool("go-fleet")];
    let old = released("3a7b71a", "ksr-3a7b71a");
    fleets_get_through_faults(&old, &programs, false).await;
    fleets_get_through_faults(&old, &programs, true).await;
    fleets_get_through_faults(Path::new(KSR), &programs, true).await;
}

#[tokio::test]
async fn the_first_release_s_agent_follows_this_ksr() {
    let world = World::start(KSR).await;
    let agent =
        Process::spawn(Command::new(released("66ab0a5", "examples/agent")).args([&world.etcd.endpoint(), "n1"]));
    let catch_up = async |pods: &BTreeSet<String>, deleted: usize| {
        let has_them = async || {
            let log = agent.log();
            pods.iter().all(|pod| log.contains(pod)) && log.matches("delete").count() >= deleted
        };
        eventually("the agent equals the cluster", has_them).await;
        assert_eq!(agent.log().matches("delete").count(), deleted, "{}", agent.log());
    };
    go_through_faults(world, false, catch_up).await;
}
