//! `ksr purge`: removes what ksr owns, for an uninstall or a reflector that was turned off.

use std::rc::Rc;

use anyhow::{Result, bail};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Output, Progress, Table};
use crate::config::{Schema, Settings};
use crate::etcd::{Connection, Error, Span};
use crate::keyspace::{Home, contiv};
use crate::leader::{Candidacy, candidates};
use crate::reflector::{self, Reflector, check_custom_prefix, every_built_in};
use crate::spelling::suggestion;

#[derive(Args)]
pub struct Request {
    /// Only these, such as v1/endpoints, custom/widgets, or all of contiv [default: all of the chosen schemas, and custom ones]
    #[arg(value_name = "REFLECTOR")]
    only: Vec<String>,
    /// Delete, rather than show what would go
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Holding {
    reflector: String,
    prefix: String,
    keys: i64,
    #[serde(skip)]
    home: Home,
    /// The objects and what describes them. They go together, so that no marker outlives what it vouches for.
    #[serde(skip)]
    spans: Vec<Span>,
}

pub async fn purge(settings: &Settings, reflectors: &[Rc<Reflector>], request: Request) -> Result<Answer> {
    let connection = settings.etcd.connect(&reflectors[0].prefix).await?;
    let mut holdings = choose(holdings(settings, &connection, &request.only).await?, &request.only)?;
    for holding in &mut holdings {
        holding.keys = connection.count(&holding.prefix).await?;
    }
    let mut homes: Vec<_> = holdings.iter().map(|holding| holding.home.clone()).collect();
    homes.dedup();
    let mut alive = candidates(&connection, &homes).await?.0.first().map(Candidacy::name);
    if request.yes && alive.is_none() {
        let mut progress = Progress::new();
        for holding in &holdings {
            progress.show(|| format!("deleting {}", holding.prefix));
            if !connection.delete_unless_contested(&holding.spans, &holding.home.election()).await? {
                alive = Some("an instance that has just started".to_owned());
                break;
            }
        }
        if request.only.is_empty() {
            homes.extend(reflector::homes(reflectors));
        }
        for home in &homes {
            forget_cluster_if_empty(settings, &connection, home).await?;
        }
    }

    let purged = request.yes && alive.is_none();
    holdings.retain(|holding| holding.keys > 0);
    let total: i64 = holdings.iter().map(|holding| holding.keys).sum();
    let answer = Answer::from(purged || (total == 0 && alive.is_none()));
    if request.output.is_json() {
        output::json(&json!({"purged": purged, "keys": total, "leader": alive, "reflectors": holdings}))?;
        return Ok(answer);
    }
    if total == 0 && alive.is_none() {
        output::line("ksr has no objects in etcd under these settings.")?;
        return Ok(answer);
    }
    let row = |holding: &Holding| vec![holding.reflector.clone(), holding.prefix.clone(), holding.keys.to_string()];
    Table::default().print(&["REFLECTOR", "PREFIX", "KEYS"], holdings.iter().map(row))?;
    output::line("")?;
    output::line(&match alive {
        Some(leader) => {
            format!("Refused: {leader} is alive. Stop every instance, wait for its lease to end, and try again.")
        }
        None if purged => format!("Deleted {total} keys."),
        None => format!("Nothing was deleted. Add --yes to delete these {total} keys."),
    })?;
    Ok(answer)
}

/// The record of the cluster's identity stays for as long as it has any key to guard.
async fn forget_cluster_if_empty(settings: &Settings, connection: &Connection, home: &Home) -> Result<()> {
    let is_all_that_is_left = async {
        let mut keys = connection.count(home.path()).await?;
        for reflector in every_built_in(Schema::Contiv, settings).iter().filter(|reflector| reflector.home == *home) {
            keys += connection.count(&reflector.prefix).await?;
        }
        Ok(keys == 1)
    };
    match is_all_that_is_left.await {
        Ok(true) => _ = connection.delete_unless_contested(&[Span::Key(home.identity())], &home.election()).await?,
        Ok(false) | Err(Error::Denied) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// Built-in reflectors count whether they are on or not. A custom one counts if etcd records that ksr owns its prefix.
async fn holdings(settings: &Settings, connection: &Connection, only: &[String]) -> Result<Vec<Holding>> {
    let holding = |reflector: String, prefix: String, home: Home, markers: Option<String>| {
        let records = [home.progress(&reflector), home.owners(&reflector)];
        let spans = markers.into_iter().chain([prefix.clone()]).chain(records).map(Span::Prefix).collect();
        Holding { reflector, prefix, keys: 0, home, spans }
    };
    let mut holdings = Vec::new();
    for schema in if only.is_empty() { &settings.schemas[..] } else { &[Schema::Contiv, Schema::V1] } {
        for reflector in every_built_in(*schema, settings) {
            holdings.push(holding(reflector.name, reflector.prefix, reflector.home, reflector.markers));
        }
        if *schema == Schema::Contiv {
            let (reflector, home) = ("contiv/gauges".to_owned(), Home::contiv());
            holdings.push(Holding {
                reflector,
                prefix: contiv::GAUGES.into(),
                keys: 0,
                home,
                spans: vec![Span::Key(contiv::GAUGES.into())],
            });
        }
    }
    // With the contiv schema alone, the cluster's v1 keys may be another installation's, unless they are named.
    if settings.schemas == [Schema::Contiv] && settings.custom.is_empty() && only.is_empty() {
        return Ok(holdings);
    }
    for kv in connection.read_all(&settings.home.custom_status()).await?.0 {
        let name = kv.key_str().ok().and_then(|key| settings.home.claimant(key));
        if let (Some(name), Ok(prefix)) = (name, kv.value_str())
            && check_custom_prefix(prefix, settings, &[]).is_ok()
        {
            let name = format!("custom/{name}");
            let markers = settings.home.status(&name);
            holdings.push(holding(name, prefix.to_owned(), settings.home.clone(), Some(markers)));
        }
    }
    Ok(holdings)
}

fn choose(mut holdings: Vec<Holding>, only: &[String]) -> Result<Vec<Holding>> {
    let known: Vec<_> = holdings.iter().map(|holding| holding.reflector.as_str()).collect();
    let covers = |name: &str, reflector: &str| reflector == name || reflector.split('/').next() == Some(name);
    if let Some(unknown) = only.iter().find(|name| !known.iter().any(|reflector| covers(name, reflector))) {
        bail!("ksr owns nothing called {unknown:?}; {}", suggestion(unknown, &known));
    }
    holdings.retain(|holding| only.is_empty() || only.iter().any(|name| covers(name, &holding.reflector)));
    Ok(holdings)
}
