//! Tests etcd's logins, on a release that checks the token of nearly every call.

use std::time::Duration;

use harness::etcd_client::{ConnectOptions, Permission};
use harness::objects::pod;
use harness::{Authority, Etcd, Launch, Tenant, V1, eventually, free_port};
use ksr::client::{Client, Event, Stale};
use tempfile::TempDir;

use crate::support::*;

/// Starts an etcd with users, whose authentication is still off. Tokens last for `seconds`.
async fn with_users(folder: &TempDir, seconds: u32) -> Tenant {
    let key = folder.path().join("signing-key");
    std::fs::write(&key, "only for this test").unwrap();
    let tokens = format!("--auth-token=jwt,priv-key={},sign-method=HS256,ttl={seconds}s", key.display());
    with_users_on(Etcd::new(&[&tokens, "--bcrypt-cost=4"])).await
}

async fn with_users_on(mut etcd: Etcd) -> Tenant {
    etcd.program = "etcd-strict";
    etcd.start().await;
    let mut tenant = Tenant::with_etcd(KSR, async { etcd }).await;
    let client = &mut tenant.store.0;
    for name in ["root", "ksr"] {
        client.user_add(name, "password", None).await.unwrap();
        client.role_add(name).await.unwrap();
        client.user_grant_role(name, name).await.unwrap();
    }
    client.role_grant_permission("ksr", Permission::read_write(V1).with_prefix()).await.unwrap();
    tenant
}

async fn turn_auth_on(tenant: &mut Tenant) {
    tenant.store.0.auth_enable().await.unwrap();
    tenant.etcd.options = ConnectOptions::new().with_user("root", "password");
}

fn as_ksr(launch: Launch) -> Launch {
    launch.env("KSR_ETCD_USER", "ksr").env("KSR_ETCD_PASSWORD", "password").args(&["--schema=v1", "--resources=pods"])
}

#[tokio::test]
async fn ksr_and_an_agent_go_through_a_roll_out_expiry_and_new_roles_with_no_new_term_or_read() {
    let folder = TempDir::new().unwrap();
    let mut tenant = with_users(&folder, 3).await;
    let ksr = as_ksr(tenant.ksr_with("etcd: {operation-timeout: 30s}")).ready().await;
    let mut agent = Client::new([tenant.etcd.endpoint()]).unwrap().with_user("ksr", "password").watch::<ksr::v1::Pod>();
    while agent.next().await != Event::Fresh {}
    let kube = tenant.kube.clone();
    let web = pod(&tenant.namespace, "web");
    let mut a_pod_comes_and_goes = async || {
        let mut next = async || loop {
            match tokio::time::timeout(Duration::from_secs(90), agent.next()).await.unwrap() {
                // A busy machine can delay a change by more than a second.
                Event::Stale(Stale::Behind) | Event::Fresh => {}
                other => break other,
            }
        };
        kube.create(&web).await;
        let first = next().await;
        assert!(matches!(first, Event::Put { .. }), "{first:?}");
        kube.delete(&web).await;
        loop {
            match next().await {
                // The pod is marked as terminating first.
                Event::Put { .. } => {}
                other => break assert!(matches!(other, Event::Delete { .. }), "{other:?}"),
            }
        }
    };

    turn_auth_on(&mut tenant).await;
    a_pod_comes_and_goes().await;

    // The test waits for two tokens to expire in turn, which takes longer than the lease.
    for _ in 0..2 {
        let mut later_login = tenant.etcd.store().await.0;
        eventually("a younger token has expired", async || {
            later_login.get("health", None).await.is_err_and(|error| error.to_string().contains("auth token"))
        })
        .await;
    }
    a_pod_comes_and_goes().await;

    eventually("the roles change", async || tenant.etcd.store().await.0.role_add("another").await.is_ok()).await;
    a_pod_comes_and_goes().await;
    assert_eq!((ksr.log().matches("leading").count(), ksr.metric("ksr_resyncs_total").await), (1, 1.0));
}

#[tokio::test]
async fn a_roll_out_also_works_with_a_client_certificate_and_etcds_default_tokens() {
    let folder = TempDir::new().unwrap();
    let port = free_port();
    let authority = Authority::new(&folder.path().join("ca.crt"));
    let file = |name| folder.path().join(name);
    ["server", "nobody"].iter().for_each(|name| authority.issue(folder.path(), name));
    let mut etcd = Etcd::new(&["--client-cert-auth", "--bcrypt-cost=4"]);
    etcd.flags.push(format!("--listen-client-urls=http://{},https://127.0.0.1:{port}", etcd.endpoint()));
    let files = [("cert", "server.crt"), ("key", "server.key"), ("trusted-ca", "ca.crt")];
    etcd.flags.extend(files.map(|(flag, name)| format!("--{flag}-file={}", file(name).display())));
    let mut tenant = with_users_on(etcd).await;
    let mut launch = as_ksr(tenant.ksr_with("etcd: {operation-timeout: 30s}"))
        .env("KSR_ETCD_ENDPOINTS", format!("127.0.0.1:{port}"));
    for (what, name) in [("CA", "ca.crt"), ("CERT", "nobody.crt"), ("KEY", "nobody.key")] {
        launch = launch.env(&format!("KSR_ETCD_{what}_FILE"), file(name));
    }
    let ksr = launch.ready().await;

    turn_auth_on(&mut tenant).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    tenant.etcd.store().await.wait_for(&format!("{V1}pods/{}/web", tenant.namespace)).await;
    assert_eq!((ksr.log().matches("leading").count(), ksr.metric("ksr_errors_total").await), (1, 0.0));
}

#[tokio::test]
async fn a_compaction_that_etcd_denies_is_named_by_the_log_and_by_check() {
    let folder = TempDir::new().unwrap();
    let mut tenant = with_users(&folder, 600).await;
    turn_auth_on(&mut tenant).await;
    let launch = || as_ksr(tenant.ksr_with("etcd: {auto-compact: 100ms}"));
    assert_eq!(launch().env("KSR_ETCD_USER", "root").args(&["check"]).run().await.code, 0);

    let etcdctl = |args| {
        run("etcdctl", folder.path(), &format!("--endpoints {} --user ksr:password {args}", tenant.etcd.endpoint()))
    };
    let control = etcdctl("compact 1");
    let check = launch().args(&["check"]).run().await;
    assert_eq!(check.stdout.contains("only root compact"), control.is_err(), "{check:?} {control:?}");
    let ksr = launch().ready().await;
    match control {
        Err(why) => {
            assert!(why.contains("permission denied"), "{why}");
            ksr.wait_for_log("only root compact").await
        }
        // Where no such release is available, the test runs on an earlier release.
        Ok(()) => {
            eventually("it has compacted", async || {
                etcdctl("get /ksr/v1/default/ --rev 1").is_err_and(|why| why.contains("compacted"))
            })
            .await
        }
    }
}

#[tokio::test]
async fn status_names_an_alarm_to_a_user_who_is_not_root() {
    use harness::etcd_client::{AlarmAction, AlarmOptions, AlarmType};
    let folder = TempDir::new().unwrap();
    let mut tenant = with_users(&folder, 600).await;
    let mut options = AlarmOptions::new();
    options.with_member(tenant.store.0.status().await.unwrap().header().unwrap().member_id());
    tenant.store.0.alarm(AlarmAction::Activate, AlarmType::Nospace, Some(options)).await.unwrap();
    turn_auth_on(&mut tenant).await;
    assert!(as_ksr(tenant.ksr()).args(&["status"]).run().await.stdout.contains("NOSPACE"));
}
