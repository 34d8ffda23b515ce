//! Sets up ksr's gateway, connects to it, and tries what an agent must not be able to do.

use std::path::Path;
use std::time::Duration;

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Certificate, Client, ConnectOptions, DeleteOptions, Identity, Permission,
    TlsOptions, Txn, TxnOp,
};
use tempfile::TempDir;

use crate::{Authority, V1};

/// [`try_changes`] tries to write this key.
pub const INTRUDER_KEY: &str = "/intruder";

/// These are the certificates of a gateway, and those of its agents in the form of the agents' Secret.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn issue() -> Self {
        let certificates = Self(TempDir::new().unwrap());
        certificates.replace();
        certificates
    }

    /// Replaces all the files with those of a new authority.
    pub fn replace(&self) {
        let authority = Authority::new(&self.folder().join("ca.crt"));
        authority.issue(self.folder(), "gateway");
        authority.issue(self.folder(), "tls");
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    /// Returns the section of ksr's configuration file for a gateway on loopback.
    pub fn gateway_settings(&self, port: u16) -> String {
        let file = |name| self.folder().join(name);
        let fields = serde_json::json!({
            "listen": format!("127.0.0.1:{port}"),
            "cert-file": file("gateway.crt"),
            "key-file": file("gateway.key"),
            "client-ca-files": [file("ca.crt")],
        });
        format!("gateway: {fields}\n")
    }
}

/// Connects with a Secret's `ca.crt`, and with the certificate of `identity` if that is given. Both are folders.
pub async fn tls_client(address: &str, trust: &Path, identity: Option<&Path>) -> Client {
    let read = |folder: &Path, name| std::fs::read(folder.join(name)).unwrap();
    let mut tls =
        TlsOptions::new().ca_certificate(Certificate::from_pem(read(trust, "ca.crt"))).domain_name("localhost");
    if let Some(folder) = identity {
        tls = tls.identity(Identity::from_pem(read(folder, "tls.crt"), read(folder, "tls.key")));
    }
    let options =
        ConnectOptions::new().with_connect_timeout(Duration::from_secs(5)).with_timeout(Duration::from_secs(30));
    Client::connect([format!("https://{address}")], Some(options.with_tls(tls))).await.unwrap()
}

/// Tries each way to change an etcd, and returns the outcomes by name. All succeed on a new etcd that has no guard.
pub async fn try_changes(client: &mut Client) -> Vec<(&'static str, Result<(), String>)> {
    fn outcome<T>(reply: Result<T, etcd_client::Error>) -> Result<(), String> {
        reply.map(drop).map_err(|error| error.to_string())
    }
    let put = || TxnOp::put(INTRUDER_KEY, "", None);
    let after_a_read = Txn::new().and_then([TxnOp::get(INTRUDER_KEY, None), put()]);
    let nested = Txn::new().and_then([TxnOp::txn(Txn::new().and_then([put()]))]);
    let delete = Txn::new().and_then([TxnOp::delete(INTRUDER_KEY, None)]);
    let mut member = AlarmOptions::new();
    member.with_member(1);
    let everything = Permission::read_write("").with_all_keys();
    vec![
        ("put", outcome(client.put(INTRUDER_KEY, "", None).await)),
        ("put after a read", outcome(client.txn(after_a_read).await)),
        ("put in the other branch", outcome(client.txn(Txn::new().or_else([put()])).await)),
        ("put in a nested transaction", outcome(client.txn(nested).await)),
        ("delete in a transaction", outcome(client.txn(delete).await)),
        ("delete", outcome(client.delete(V1, Some(DeleteOptions::new().with_prefix())).await)),
        ("compact", outcome(client.compact(1, None).await)),
        (
            "grant a lease",
            outcome(client.lease_grant(60, Some(etcd_client::LeaseGrantOptions::new().with_id(7))).await),
        ),
        ("revoke a lease", outcome(client.lease_revoke(7).await)),
        ("defragment", outcome(client.defragment().await)),
        ("add a role", outcome(client.role_add("root").await)),
        ("change a role", outcome(client.role_grant_permission("root", everything).await)),
        ("add a user", outcome(client.user_add("root", "password", None).await)),
        ("give a role", outcome(client.user_grant_role("root", "root").await)),
        ("raise an alarm", outcome(client.alarm(AlarmAction::Activate, AlarmType::Nospace, Some(member)).await)),
        ("turn on authentication", outcome(client.auth_enable().await)),
    ]
}
