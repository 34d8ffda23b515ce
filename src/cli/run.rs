//! `ksr run` starts the admin port and the engine, and reflects the cluster until a signal stops it.

use std::rc::Rc;

use anyhow::{Result, ensure};
use tokio::signal::unix::{SignalKind, signal};

use super::answer::Answer;
use crate::config::Settings;
use crate::logging::Logging;
use crate::reflector::Reflector;
use crate::source::Api;
use crate::{admin, engine};

pub async fn run(settings: &Settings, reflectors: &[Rc<Reflector>]) -> Result<Answer> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = if ignores_hang_up() { None } else { Some(signal(SignalKind::hangup())?) };
    let api = Api::new(settings.kubernetes.clone(), engine::input_count(reflectors)).await?;
    let (logging, _flush) = Logging::start(settings.log_level, settings.log_format);
    for warning in &settings.warnings {
        tracing::warn!(warning, "check the settings");
    }
    let (controls, admin_ended) = admin::start(&settings.http, logging)?;
    let mut admin_is_running = true;
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            Some(()) = async { hang_up.as_mut()?.recv().await } => {}
            _ = admin_ended => admin_is_running = false,
        }
    };
    engine::run(settings, reflectors, api, controls, stop).await;
    ensure!(admin_is_running, "the admin port has stopped");
    Ok(Answer::Yes)
}

/// Returns whether the process ignores SIGHUP, as it does under `nohup`. Installing a handler would undo that.
fn ignores_hang_up() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|signals| signals & 1 == 1)
}
