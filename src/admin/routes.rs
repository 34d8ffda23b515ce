//! Defines the routes of the admin port, and the basic authentication that guards all of them.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use subtle::ConstantTimeEq;

use super::state::{Admin, AdminState};
use super::{debug, metrics, page};
use crate::text::{printable, printable_json, unix_millis};

pub fn router(admin: Arc<Admin>) -> Router {
    let router = Router::new()
        .route("/", get(status_page))
        .route("/status", get(status_json))
        .route("/livez", get(async |admin: AdminState| probe_response(admin.stall())))
        .route("/readyz", get(async |admin: AdminState| probe_response(admin.status().not_ready)))
        .route("/readyz/gateway", get(gateway_probe))
        .route("/metrics", get(async |admin: AdminState| exposition(metrics::all(&admin))))
        .route("/liveness", get(contiv_probe))
        .route("/readiness", get(contiv_probe))
        .route("/stats", get(async |admin: AdminState| exposition(metrics::contiv_stats(&admin.status()))));
    let router = if admin.settings.debug_routes { router.merge(debug::router()) } else { router };
    router.layer(from_fn_with_state(admin.clone(), authenticate)).with_state(admin)
}

async fn authenticate(admin: AdminState, request: Request, next: Next) -> Response {
    let logins = &admin.settings.basic_auth;
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
        BASE64_STANDARD.decode(encoded).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))
    });
    if logins.is_empty() || given.is_some_and(|given| logins.iter().any(|login| login.as_bytes().ct_eq(&given).into()))
    {
        return next.run(request).await;
    }
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic realm=\"ksr\"")], "log in\n").into_response()
}

async fn status_json(admin: AdminState) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], printable_json(&json!(admin.status()).to_string()))
}

async fn status_page(admin: AdminState) -> impl IntoResponse {
    let policy = [(header::CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'")];
    (policy, Html(page::render(&admin.status())))
}

async fn gateway_probe(admin: AdminState) -> impl IntoResponse {
    let failure = admin.gateway.as_ref().map_or(Some("the settings have no gateway"), |gateway| gateway.not_ready());
    probe_response(failure.map(str::to_owned))
}

fn probe_response(failures: impl IntoIterator<Item = String>) -> (StatusCode, String) {
    let text: String = failures.into_iter().map(|line| printable(line) + "\n").collect();
    if text.is_empty() { (StatusCode::OK, "ok\n".to_owned()) } else { (StatusCode::SERVICE_UNAVAILABLE, text) }
}

/// Serves contiv-ksr's `/liveness` and `/readiness`. Contiv's stock manifests expect both probes to pass during an etcd
/// outage, so they fail only if the engine has stalled.
async fn contiv_probe(admin: AdminState) -> impl IntoResponse {
    let started = admin.status().started_unix_ms / 1000;
    let now = unix_millis(SystemTime::now()) / 1000;
    let (code, state, changed, updated) = match admin.stalled_for().map(|stalled| now - stalled.as_secs() as i64) {
        None => (StatusCode::OK, 1, started, now),
        Some(since) => (StatusCode::INTERNAL_SERVER_ERROR, 2, since, since),
    };
    let version = env!("CARGO_PKG_VERSION");
    let body = json!({"build_version": version, "state": state, "start_time": started, "last_change": changed, "last_update": updated});
    (code, Json(body))
}

fn exposition(text: prometheus::Result<String>) -> Response {
    match text {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
