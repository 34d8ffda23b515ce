//! Tests kubeconfigs as people and their tools write them.

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::Tenant;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn ksr_reads_a_kubeconfig_as_kubectl_does() {
    let tenant = Tenant::start(KSR).await;
    let folder = tempfile::TempDir::new().unwrap();
    let folder = folder.path();
    let token = &tenant.kube.token;
    let server = &tenant.kube.url;
    for (name, contents) in [
        ("good", format!("{token}\n")),
        ("padded", format!(" {token}\r\n\n")),
        ("bad", "no".into()),
        ("empty", "\n".into()),
    ] {
        std::fs::write(folder.join(name), contents).unwrap();
    }
    let authority = tenant.api.folder().join("ca.crt");
    let cluster = || json!({"server": server, "certificate-authority": authority});

    for (user, cause) in [
        (json!({"tokenFile": "good"}), None),
        (json!({"tokenFile": "padded"}), None),
        (json!({"token": "", "tokenFile": "good"}), None),
        (json!({"token": token, "tokenFile": ""}), None),
        (json!({"token": "no", "tokenFile": "good"}), None),
        (json!({"token": token, "tokenFile": "bad"}), Some("401")),
        (json!({"token": token, "tokenFile": "absent"}), None),
        (json!({"token": token, "tokenFile": "empty"}), None),
        (
            json!({"token": token, "username": "", "password": "", "client-key": "", "client-certificate-data": "", "as": ""}),
            None,
        ),
        (json!({"tokenFile": "absent"}), Some("absent")),
        (json!({"token": "a\u{1}b"}), Some("control character")),
        (json!({"client-certificate": authority}), Some("no client-key")),
    ] {
        assert_agree(&user.to_string(), both_with(folder, cluster(), user).await, cause);
    }

    let encoded = BASE64_STANDARD.encode(std::fs::read(&authority).unwrap());
    let folded = format!("{}\n{}\r\n", &encoded[..64], &encoded[64..]);
    for (cluster, cause) in [
        (json!({"server": server, "certificate-authority": "", "certificate-authority-data": folded}), None),
        (
            json!({"server": server, "certificate-authority": authority, "certificate-authority-data": "", "tls-server-name": "", "proxy-url": ""}),
            None,
        ),
        (json!({"server": format!("{server}/"), "insecure-skip-tls-verify": true}), None),
        (json!({"server": server, "certificate-authority": "bad"}), Some("no certificate")),
        (json!({"server": "ftp://127.0.0.1:1"}), Some("https://host:port")),
        (json!({"server": server, "proxy-url": "ftp://127.0.0.1:1"}), Some("proxy-url")),
    ] {
        assert_agree(&cluster.to_string(), both_with(folder, cluster, json!({"token": token})).await, cause);
    }

    // kubectl is stricter about these.
    for (cluster, token) in [
        (json!({"server": server.replace("https://", ""), "certificate-authority": authority}), token.clone()),
        (json!({"server": server, "certificate-authority-data": folded.replace('\n', " ")}), format!("{token}\n")),
    ] {
        assert_eq!(both_with(folder, cluster, json!({"token": token})).await[1], Ok(()));
    }
}
