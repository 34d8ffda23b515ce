//! Tests TLS, client certificates and basic auth, as `http.conf` configures them.

use std::path::Path;

use harness::reqwest::{Certificate, Client, Identity, RequestBuilder};
use harness::{Authority, Ksr, Tenant, free_port};
use tempfile::TempDir;

use crate::{KSR, without_own_settings};

async fn serve(tenant: &Tenant, http_conf: &str) -> Ksr {
    let port = free_port();
    let launch = without_own_settings(tenant).env("ETCDV3_ENDPOINTS", tenant.etcd.endpoint());
    let ksr = launch.file("http.conf", format!("endpoint: 127.0.0.1:{port}\n{http_conf}")).spawn_as_is(port, None);
    ksr.wait_for_log("starting").await;
    ksr
}

/// Returns the status code, or `None` if there was no answer.
async fn code(request: RequestBuilder) -> Option<u16> {
    request.send().await.ok().map(|reply| reply.status().as_u16())
}

fn client(folder: &Path, identity: Option<&str>) -> Client {
    let read = |name: &str| std::fs::read(folder.join(name)).unwrap();
    let mut builder =
        Client::builder().no_proxy().add_root_certificate(Certificate::from_pem(&read("ca.crt")).unwrap());
    if let Some(name) = identity {
        let pem = [read(&format!("{name}.crt")), read(&format!("{name}.key"))].concat();
        builder = builder.identity(Identity::from_pem(&pem).unwrap());
    }
    builder.build().unwrap()
}

#[tokio::test]
async fn tls_is_served_and_client_certificates_are_demanded_only_if_listed() {
    let tenant = Tenant::start(KSR).await;
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    let authority = Authority::new(&folder.join("ca.crt"));
    authority.issue(folder, "server");
    authority.issue(folder, "known");
    Authority::new(&folder.join("other-ca.crt")).issue(folder, "stranger");
    let tls = format!("server-cert-file: {0}/server.crt\nserver-key-file: {0}/server.key\n", folder.display());
    let probe = async |ksr: &Ksr, identity| {
        code(client(folder, identity).get(ksr.url.replace("http:", "https:") + "/liveness")).await
    };

    let open = serve(&tenant, &tls).await;
    assert_eq!(probe(&open, None).await, Some(200));
    assert_eq!(open.get("/liveness").await.0, 0, "it answers without TLS");

    let guarded = serve(&tenant, &format!("{tls}client-cert-files: [{}/ca.crt]", folder.display())).await;
    assert_eq!(probe(&guarded, None).await, None);
    assert_eq!(probe(&guarded, Some("stranger")).await, None);
    assert_eq!(probe(&guarded, Some("known")).await, Some(200));
}

#[tokio::test]
async fn basic_auth_guards_every_route() {
    let tenant = Tenant::start(KSR).await;
    let ksr = serve(&tenant, "client-basic-auth: [\"ann:first-word\", \"bob:second:word\"]").await;
    let client = Client::builder().no_proxy().build().unwrap();
    for path in ["/", "/status", "/liveness", "/readiness", "/livez", "/stats", "/metrics"] {
        let log_in = |user, password| code(client.get(format!("{}{path}", ksr.url)).basic_auth(user, Some(password)));
        assert_eq!(ksr.get(path).await.0, 401, "{path}");
        assert_eq!(log_in("ann", "second:word").await, Some(401), "{path}");
        assert_eq!(log_in("ann", "first-word").await, Some(200), "{path}");
        assert_eq!(log_in("bob", "second:word").await, Some(200), "{path}");
    }
    assert_eq!(ksr.get("/readyz").await.0, 401);
    assert!(!ksr.log().contains("first-word"));
}
