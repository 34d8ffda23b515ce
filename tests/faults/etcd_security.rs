//! Tests the credentials for etcd, and their replacement.

use std::path::Path;

use harness::etcd_client::{Certificate, ConnectOptions, Identity, Permission, TlsOptions};
use harness::{Authority, Etcd, Relay, Tenant, eventually};
use tempfile::TempDir;

use crate::{KSR, Pods};

/// Starts an etcd whose tokens last for two seconds. The user `ksr` has the password `first-secret`.
async fn with_logins(folder: &Path) -> Tenant {
    std::fs::write(folder.join("signing-key"), "only for this test").unwrap();
    let tokens = format!("--auth-token=jwt,priv-key={},sign-method=HS256,ttl=2s", folder.join("signing-key").display());
    let mut tenant = Tenant::with_etcd(KSR, Etcd::started(&[&tokens, "--bcrypt-cost=4"])).await;
    let client = &mut tenant.store.0;
    for (name, password) in [("root", "root"), ("ksr", "first-secret")] {
        client.user_add(name, password, None).await.unwrap();
        client.role_add(name).await.unwrap();
        client.user_grant_role(name, name).await.unwrap();
    }
    for prefix in ["/vnf-agent/", "/contiv-ksr/"] {
        client.role_grant_permission("ksr", Permission::read_write(prefix).with_prefix()).await.unwrap();
    }
    client.auth_enable().await.unwrap();
    tenant.etcd.options = ConnectOptions::new().with_user("root", "root");
    tenant
}

async fn arrives(tenant: &Tenant, step: &str) {
    let stored = async || {
        let kv = tenant.etcd.store().await.0.get(tenant.key("web"), None).await.ok()?.take_kvs().pop()?;
        serde_json::from_slice::<serde_json::Value>(kv.value()).ok()
    };
    eventually("the change lands", async || stored().await.is_some_and(|pod| pod["labels"]["step"] == step)).await;
}

#[tokio::test]
async fn it_outlives_its_token_and_changes_to_the_auth_store() {
    let folder = TempDir::new().unwrap();
    let tenant = with_logins(folder.path()).await;
    tenant.add("web").await;
    let ksr = tenant
        .ksr()
        .args(&["--etcd-user", "ksr", "--log-level", "debug"])
        .env("KSR_ETCD_PASSWORD", "first-secret")
        .ready()
        .await;

    let mut later_login = tenant.etcd.store().await.0;
    eventually("a younger token has expired", async || later_login.get("health", None).await.is_err()).await;
    tenant.step("web", 1).await;
    arrives(&tenant, "1").await;

    eventually("the auth store changes", async || tenant.etcd.store().await.0.role_add("another").await.is_ok()).await;
    tenant.step("web", 2).await;
    arrives(&tenant, "2").await;
    assert!(!ksr.log().contains("first-secret"));
}

#[tokio::test]
async fn a_wrong_password_is_named_and_retried_slowly_until_its_file_is_repaired() {
    let folder = TempDir::new().unwrap();
    let tenant = with_logins(folder.path()).await;
    let file = folder.path().join("password");
    tenant.add("web").await;
    std::fs::write(&file, "wrong-secret\n").unwrap();
    let relay = Relay::to(tenant.etcd.port).await;
    let started = std::time::Instant::now();
    let launch = tenant.ksr().env("KSR_ETCD_ENDPOINTS", relay.endpoint()).env("KSR_ETCD_USER", "ksr");
    let ksr = launch.env("KSR_ETCD_PASSWORD_FILE", &file).spawn();
    ksr.wait_for_log("check the etcd user and password").await;
    eventually("it tries again", async || relay.connections() >= 2).await;
    assert!(relay.connections() as f64 <= 1.0 + started.elapsed().as_secs_f64());

    std::fs::write(&file, "first-secret\r\n").unwrap();
    arrives(&tenant, "0").await;
    assert!(!ksr.log().contains("-secret"));
}

/// Makes a new authority, with a certificate for each side. Returns the options that the harness connects with.
fn issue_all(folder: &Path) -> ConnectOptions {
    let authority = Authority::new(&folder.join("ca.crt"));
    authority.issue(folder, "server");
    authority.issue(folder, "client");
    let read = |name| std::fs::read(folder.join(name)).unwrap();
    let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read("ca.crt")));
    ConnectOptions::new().with_tls(tls.identity(Identity::from_pem(read("client.crt"), read("client.key"))))
}

async fn with_tls(folder: &Path, mutual: bool) -> Tenant {
    let file = |flag, name| format!("--{flag}={}", folder.join(name).display());
    let mut etcd = Etcd::new(&[&file("cert-file", "server.crt"), &file("key-file", "server.key")]);
    if mutual {
        etcd.flags.extend([file("trusted-ca-file", "ca.crt"), "--client-cert-auth".to_owned()]);
    }
    (etcd.scheme, etcd.options) = ("https", issue_all(folder));
    etcd.start().await;
    Tenant::with_etcd(KSR, async { etcd }).await
}

#[tokio::test]
async fn mutual_tls_follows_files_that_are_replaced() {
    let folder = TempDir::new().unwrap();
    let mut tenant = with_tls(folder.path(), true).await;
    tenant.add("web").await;
    let files = [("CA", "ca.crt"), ("CERT", "client.crt"), ("KEY", "client.key")];
    let add_file =
        |launch: harness::Launch, (what, name)| launch.env(&format!("KSR_ETCD_{what}_FILE"), folder.path().join(name));
    let _ksr = files.into_iter().fold(tenant.ksr(), add_file).ready().await;

    tenant.etcd.stop();
    tenant.etcd.options = issue_all(folder.path());
    tenant.etcd.start().await;
    tenant.step("web", 1).await;
    arrives(&tenant, "1").await;
}

#[tokio::test]
async fn a_server_certificate_is_checked_unless_that_is_turned_off() {
    let folder = TempDir::new().unwrap();
    let tenant = with_tls(folder.path(), false).await;
    tenant.add("web").await;
    Authority::new(&folder.path().join("other.crt"));
    let distrustful = tenant.ksr().env("KSR_ETCD_CA_FILE", folder.path().join("other.crt")).spawn();
    distrustful.wait_for_log("invalid peer certificate").await;
    assert!(tenant.store.get(&tenant.key("web")).await.is_none());

    let _careless = tenant.ksr_with("etcd: {insecure-skip-tls-verify: true}").ready().await;
    arrives(&tenant, "0").await;
    let standby = tenant.ksr().env("KSR_ETCD_CA_FILE", folder.path().join("ca.crt")).ready().await;
    assert_eq!(standby.status().await["etcd"]["connected"], true);
}
