//! `ksr run` starts the admin port, the gateway and the engine, and reflects the cluster until a signal stops it.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::answer::Answer;
use super::signals::stop_signal;
use crate::config::Settings;
use crate::gateway::GatewayState;
use crate::logging::Logging;
use crate::reflector::Reflector;
use crate::source::Api;
use crate::{admin, engine, gateway};

pub async fn run(settings: &Settings, reflectors: &[Rc<Reflector>]) -> Result<Answer> {
    let signal = stop_signal()?;
    let api = Api::new(settings.kubernetes.clone(), engine::input_count(reflectors)).await?;
    let (logging, _flush) = Logging::start(settings.log_level, settings.log_format);
    for warning in &settings.warnings {
        tracing::warn!(warning, "check the settings");
    }
    let gateway_state = settings.gateway.as_ref().map(|_| Arc::new(GatewayState::default()));
    let (controls, admin_ended) = admin::start(&settings.http, logging, gateway_state.clone())?;
    let gateway_ended = match settings.gateway.as_ref().zip(gateway_state) {
        Some((section, state)) => {
            Some(gateway::start(section, &settings.etcd, state, Some(controls.status.subscribe()))?)
        }
        None => None,
    };
    let mut stopped_part = None;
    let stop = async {
        tokio::select! {
            () = signal => {}
            _ = admin_ended => stopped_part = Some("admin port"),
            Some(_) = async { Some(gateway_ended?.await) } => stopped_part = Some("gateway"),
        }
    };
    engine::run(settings, reflectors, api, controls, stop).await;
    match stopped_part {
        Some(part) => bail!("the {part} has stopped"),
        None => Ok(Answer::Yes),
    }
}
