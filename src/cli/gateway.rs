//! `ksr gateway` runs the gateway alone, beside an etcd whose reflector runs elsewhere.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::answer::Answer;
use super::signals::stop_signal;
use crate::config::Settings;
use crate::logging::Logging;

pub async fn gateway(settings: &Settings) -> Result<Answer> {
    let section = settings.gateway.as_ref();
    let section = section.with_context(|| format!("{}: there is no `gateway` section; add one", settings.origin()))?;
    let signal = stop_signal()?;
    let (_logging, _flush) = Logging::start(settings.log_level, settings.log_format);
    let ended = crate::gateway::start(section, &settings.etcd, Arc::default(), None)?;
    tokio::select! {
        () = signal => Ok(Answer::Yes),
        _ = ended => bail!("the gateway has stopped"),
    }
}
