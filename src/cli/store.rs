//! Opens the store for the commands that read it as an agent does.

use anyhow::{Result, ensure};

use crate::client::Source;
use crate::config::Settings;
use crate::etcd::Connection;
use crate::keyspace::marker::COMPLETE;

pub fn source(settings: &Settings) -> Source {
    Source::new(settings.etcd.clone(), settings.cluster_prefix.clone())
}

/// Returns a revision at which the keys of a `v1` reflector are complete. Only then does a missing key mean anything.
pub async fn complete_revision(settings: &Settings, connection: &Connection, resource: &str) -> Result<i64> {
    let key = settings.cluster_prefix.status(resource) + COMPLETE;
    let (marker, revision) = connection.get_with_revision(key.clone()).await?;
    ensure!(
        marker.is_some(),
        "etcd has no {key}. Is ksr running with --schema v1 and `resources: {{{resource}: true}}`, and has it synced?"
    );
    Ok(revision)
}
