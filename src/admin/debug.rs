//! Serves the debug routes. They are expensive or they change state, so they are off unless the settings enable them.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::routing::{get, post};
use pprof::protos::Message;
use serde::Deserialize;

use super::state::{Admin, AdminState};
use crate::config::LogLevel;

const MAX_PROFILE_SECONDS: u64 = 120;

pub fn router() -> Router<Arc<Admin>> {
    Router::new()
        .route("/debug/pprof/profile", get(profile))
        .route("/debug/resync", post(resync))
        .route("/debug/log-level", post(set_log_level))
}

async fn resync(admin: AdminState) -> (StatusCode, &'static str) {
    admin.resync.notify_one();
    (StatusCode::ACCEPTED, "listing the cluster and reading etcd again\n")
}

#[derive(Deserialize)]
struct LogLevelQuery {
    level: LogLevel,
}

async fn set_log_level(admin: AdminState, Query(LogLevelQuery { level }): Query<LogLevelQuery>) -> &'static str {
    admin.logging.set_level(level);
    "ok\n"
}

#[derive(Deserialize)]
struct ProfileQuery {
    seconds: Option<u64>,
}

async fn profile(Query(ProfileQuery { seconds }): Query<ProfileQuery>) -> Result<Vec<u8>, (StatusCode, String)> {
    let seconds = seconds.unwrap_or(30);
    if !(1..=MAX_PROFILE_SECONDS).contains(&seconds) {
        return Err((StatusCode::BAD_REQUEST, format!("seconds: give 1 to {MAX_PROFILE_SECONDS}\n")));
    }
    let sample = move || {
        // Unwinding through the blocklisted libraries from a signal handler can deadlock.
        let profiler =
            pprof::ProfilerGuardBuilder::default().frequency(99).blocklist(&["libc", "libgcc", "pthread", "vdso"]);
        let running = profiler.build()?;
        std::thread::sleep(Duration::from_secs(seconds));
        Ok::<_, pprof::Error>(running.report().build()?.pprof()?.encode_to_vec())
    };
    match tokio::task::spawn_blocking(sample).await {
        Ok(Ok(profile)) => Ok(profile),
        Ok(Err(error)) => Err((StatusCode::CONFLICT, format!("cannot profile ({error}); one can run at a time\n"))),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n"))),
    }
}
