//! `ksr purge` removes the keys that ksr owns, after an uninstall or after a reflector was turned off.

use std::rc::Rc;

use anyhow::{Result, bail};
use clap::Args;
use etcd_client::KeyValue;
use serde::Serialize;
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Output, Progress, Table};
use super::withdraw;
use crate::config::{Schema, Settings};
use crate::etcd::{Condition, Connection, Error, KeyRange, unless_denied};
use crate::keyspace::{ClusterPrefix, contiv, marker};
use crate::leader::{Candidacy, candidates, claims_of};
use crate::reflector::{self, Reflector, check_custom_prefix, every_built_in};
use crate::sharing::Sharer;
use crate::spelling::suggestion;

#[derive(Args)]
pub struct Request {
    /// Only these, such as v1/endpoints, custom/widgets, or all of contiv [default: all of the chosen schemas, and custom ones]
    #[arg(value_name = "REFLECTOR")]
    only: Vec<String>,
    /// Delete the keys, instead of only showing what would be deleted
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    output: Output,
}

/// A `PurgeTarget` describes everything that one reflector owns in etcd.
#[derive(Serialize)]
struct PurgeTarget {
    reflector: String,
    prefix: String,
    keys: i64,
    #[serde(skip)]
    cluster_prefix: ClusterPrefix,
    /// These ranges hold the objects, their markers and their records. One transaction deletes them all, so that no
    /// marker outlives the keys that it describes.
    #[serde(skip)]
    key_ranges: Vec<KeyRange>,
    /// This is set if the reflector shares its prefix. Its keys are then deleted individually, before the key ranges.
    #[serde(skip)]
    sharer: Option<Sharer>,
}

impl PurgeTarget {
    async fn count_keys(&mut self, connection: &Connection) -> Result<(), Error> {
        self.keys = match &self.sharer {
            Some(sharer) => {
                withdraw::plan(connection, sharer).await?.iter().filter(|step| step.deletes_key).count() as i64
            }
            None => connection.count(&self.prefix).await?,
        };
        Ok(())
    }

    /// Returns whether the election key belongs to a running instance that may write these keys.
    fn is_wanted_by(&self, election_key: &KeyValue) -> bool {
        let prefix = self.sharer.as_ref().map_or_else(|| self.prefix.clone(), Sharer::elected_prefix);
        // Every leader of the contiv schema writes the gauges.
        let wants_it = |candidacy: Candidacy| candidacy.wants(&prefix) || prefix == contiv::GAUGES;
        election_key.key().starts_with(self.cluster_prefix.election().as_bytes())
            && Candidacy::of(election_key).is_none_or(wants_it)
    }

    /// Deletes the keys. Returns false if an instance has joined the election since the election was read at
    /// `revision`.
    async fn delete(&self, connection: &Connection, revision: i64) -> Result<bool, Error> {
        let is_stopped = [Condition::NoneNewer(self.cluster_prefix.election(), revision)];
        if let Some(sharer) = &self.sharer {
            let complete = KeyRange::Key(self.cluster_prefix.status(&self.reflector) + marker::COMPLETE);
            if !connection.delete_if(&is_stopped, &[complete]).await?
                || !withdraw::withdraw(connection, sharer, &is_stopped[0]).await?
            {
                return Ok(false);
            }
        }
        connection.delete_if(&is_stopped, &self.key_ranges).await
    }
}

pub async fn purge(settings: &Settings, reflectors: &[Rc<Reflector>], request: Request) -> Result<Answer> {
    let connection = settings.etcd.connect(&reflectors[0].storage.prefix).await?;
    let mut targets = choose(find_targets(settings, &connection, &request.only).await?, &request.only)?;
    for target in &mut targets {
        target.count_keys(&connection).await?;
    }
    let mut cluster_prefixes: Vec<_> = targets.iter().map(|target| target.cluster_prefix.clone()).collect();
    cluster_prefixes.dedup();
    let (candidates, revision) = candidates(&connection, &cluster_prefixes).await?;
    let mut alive =
        candidates.iter().find(|key| targets.iter().any(|target| target.is_wanted_by(key))).map(Candidacy::name);
    if request.yes && alive.is_none() {
        let mut progress = Progress::new();
        for target in &targets {
            progress.show(|| format!("deleting {}", target.prefix));
            if !target.delete(&connection, revision).await? {
                alive = Some("an instance that has just started".to_owned());
                break;
            }
        }
        if request.only.is_empty() {
            cluster_prefixes.extend(reflector::cluster_prefixes(reflectors));
        }
        for cluster_prefix in &cluster_prefixes {
            forget_cluster_if_empty(settings, &connection, cluster_prefix).await?;
        }
    }

    let purged = request.yes && alive.is_none();
    // A sharer may have key claims to withdraw even if it owns no key.
    targets.retain(|target| target.keys > 0 || target.sharer.is_some());
    let total: i64 = targets.iter().map(|target| target.keys).sum();
    let answer = Answer::from(purged || (targets.is_empty() && alive.is_none()));
    if request.output.is_json() {
        output::json(&json!({"purged": purged, "keys": total, "leader": alive, "reflectors": targets}))?;
        return Ok(answer);
    }
    if targets.is_empty() && alive.is_none() {
        output::line("ksr has no objects in etcd under these settings.")?;
        return Ok(answer);
    }
    let row = |target: &PurgeTarget| vec![target.reflector.clone(), target.prefix.clone(), target.keys.to_string()];
    Table::default().print(&["REFLECTOR", "PREFIX", "KEYS"], targets.iter().map(row))?;
    output::line("")?;
    output::line(&match alive {
        Some(leader) => format!(
            "Refused: {leader} is alive. Stop every instance that has these reflectors, \
             wait for its lease to end, and try again."
        ),
        None if purged => format!("Deleted {total} keys."),
        None => format!("Nothing was deleted. Add --yes to delete these {total} keys."),
    })?;
    Ok(answer)
}

/// Deletes the record of the cluster's identity if no other key is left. The record must stay while it guards any key.
async fn forget_cluster_if_empty(
    settings: &Settings,
    connection: &Connection,
    cluster_prefix: &ClusterPrefix,
) -> Result<()> {
    let is_all_that_is_left = async {
        let mut keys = connection.count(cluster_prefix.path()).await?;
        for Reflector { storage, .. } in every_built_in(Schema::Contiv, settings) {
            if storage.cluster_prefix == *cluster_prefix {
                keys += connection.count(&storage.prefix).await?;
            }
        }
        Ok(keys == 1)
    };
    if unless_denied(is_all_that_is_left.await)? {
        let is_stopped = Condition::NoneNewer(cluster_prefix.election(), 0);
        connection.delete_if(&[is_stopped], &[KeyRange::Key(cluster_prefix.identity())]).await?;
    }
    Ok(())
}

/// Returns everything that can be purged. Built-in reflectors are included whether they are on or off. A custom
/// reflector is included if etcd records that ksr owns its prefix.
async fn find_targets(settings: &Settings, connection: &Connection, only: &[String]) -> Result<Vec<PurgeTarget>> {
    let target = |reflector: String, prefix: String, cluster_prefix: ClusterPrefix, markers, sharer: Option<Sharer>| {
        let objects = sharer.is_none().then(|| prefix.clone());
        let records = [cluster_prefix.progress(&reflector), cluster_prefix.owners(&reflector)];
        let key_ranges = [markers, objects].into_iter().flatten().chain(records).map(KeyRange::Prefix).collect();
        PurgeTarget { reflector, prefix, keys: 0, cluster_prefix, key_ranges, sharer }
    };
    let mut targets = Vec::new();
    for schema in if only.is_empty() { &settings.schemas[..] } else { &[Schema::Contiv, Schema::V1] } {
        for Reflector { name, storage, .. } in every_built_in(*schema, settings) {
            targets.push(target(name, storage.prefix, storage.cluster_prefix, storage.markers, None));
        }
        if *schema == Schema::Contiv {
            let gauges = target("contiv/gauges".into(), contiv::GAUGES.into(), ClusterPrefix::contiv(), None, None);
            targets.push(PurgeTarget { key_ranges: vec![KeyRange::Key(contiv::GAUGES.into())], ..gauges });
        }
    }
    // If only the contiv schema is configured, the cluster's v1 keys may belong to another installation. They are then
    // purged only if the command names them.
    if settings.schemas == [Schema::Contiv] && settings.custom.is_empty() && only.is_empty() {
        return Ok(targets);
    }
    for claim in claims_of(connection, &settings.cluster_prefix).await? {
        if check_custom_prefix(&claim.prefix, settings, []).is_ok() {
            let markers = claim.cluster_prefix.status(&claim.reflector);
            targets.push(target(claim.reflector, claim.prefix, claim.cluster_prefix, Some(markers), claim.sharer));
        }
    }
    Ok(targets)
}

fn choose(mut targets: Vec<PurgeTarget>, only: &[String]) -> Result<Vec<PurgeTarget>> {
    let known: Vec<_> = targets.iter().map(|target| target.reflector.as_str()).collect();
    let covers = |name: &str, reflector: &str| reflector == name || reflector.split('/').next() == Some(name);
    if let Some(unknown) = only.iter().find(|name| !known.iter().any(|reflector| covers(name, reflector))) {
        bail!("ksr owns nothing called {unknown:?}; {}", suggestion(unknown, &known));
    }
    targets.retain(|target| only.is_empty() || only.iter().any(|name| covers(name, &target.reflector)));
    Ok(targets)
}
