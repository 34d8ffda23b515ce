//! Makes plain requests to the API server.

use std::time::Duration;

use harness::reqwest::{Method, Response};
use harness::{ApiServer, Kube, eventually_within};

use crate::outcome::{Outcome, text};

/// Waits until the API server's cache of a resource has reached a revision of its storage.
pub async fn wait_for_cache(api: &ApiServer, path: &str, revision: i64) {
    let url = format!(
        "{path}?resourceVersion={revision}&resourceVersionMatch=NotOlderThan&fieldSelector=metadata.name%3Dnone"
    );
    let list = async || {
        assert!(!api.process().has_exited(), "kube-apiserver has exited");
        api.admin.send(Method::GET, &url, None).await
    };
    eventually_within(Duration::from_secs(900), "the API server's cache is filled", list).await;
}

pub async fn get(kube: &Kube, path: &str) -> Outcome<Response> {
    let request = kube.http.get(format!("{}{path}", kube.url)).bearer_auth(&kube.token);
    let reply = request.header("accept", "application/vnd.kubernetes.protobuf").send().await;
    reply.and_then(Response::error_for_status).map_err(text)
}
