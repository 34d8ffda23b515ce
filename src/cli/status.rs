//! `ksr status`: what the leaders say of themselves in etcd, so it works from wherever etcd can be reached.

use std::rc::Rc;

use anyhow::Result;
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Output, Table};
use crate::config::Settings;
use crate::etcd::{Connection, Error};
use crate::keyspace::Home;
use crate::leader::{Candidacy, candidates};
use crate::reflector::{Reflector, homes};
use crate::status::{Report, Summary};

pub async fn status(settings: &Settings, reflectors: &[Rc<Reflector>], output: Output) -> Result<Answer> {
    let (connection, homes) = (settings.etcd.connect(&reflectors[0].prefix).await?, homes(reflectors));
    let alarms = connection.alarms().await.unwrap_or_else(|error| {
        output::note(&format!("etcd's alarms cannot be read: {error}"));
        Vec::new()
    });
    let (mut leaders, mut standbys, mut summaries) = (Vec::new(), Vec::new(), Vec::new());
    let (keys, _) = candidates(&connection, &homes).await?;
    for key in &keys {
        let names = if Candidacy::first_rival(key, &keys).is_none() { &mut leaders } else { &mut standbys };
        names.push(Candidacy::name(key));
    }
    leaders.dedup();
    standbys.dedup();
    for home in &homes {
        summaries.extend(reported(&connection, home).await?);
    }
    let is_reported = |name: &&str| summaries.iter().any(|summary| summary.name == *name);
    let unreported: Vec<_> =
        reflectors.iter().map(|each| each.name.as_str()).filter(|name| !is_reported(name)).collect();
    let well = alarms.is_empty() && unreported.is_empty() && summaries.iter().all(|summary| summary.state.is_ready());

    if output.is_json() {
        output::json(&json!({
            "ok": well, "leaders": leaders, "standbys": standbys, "etcd_alarms": alarms,
            "reflectors": summaries, "unreported": unreported,
        }))?;
        return Ok(well.into());
    }
    let names = |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    output::line(&format!("Leader:   {}", names(&leaders)))?;
    output::line(&format!("Standby:  {}", names(&standbys)))?;
    if !alarms.is_empty() {
        output::line(&format!("etcd:     {}", describe_alarms(&alarms)))?;
    }
    output::line("")?;
    let row = |summary: &Summary| {
        let Summary { name, state, reason, objects, not_stored, pending_keys, lag_seconds, .. } = summary;
        let numbers = [objects, not_stored, pending_keys].map(ToString::to_string);
        let rest = [format!("{lag_seconds:.1}s"), reason.clone().unwrap_or_default()];
        [name.clone(), state.name().to_owned()].into_iter().chain(numbers).chain(rest).collect()
    };
    let silent = |name: &&str| [*name, "-", "-", "-", "-", "-", "no leader reports on it"].map(str::to_owned).to_vec();
    let headings = ["REFLECTOR", "STATE", "OBJECTS", "NOT-STORED", "PENDING", "LAG", "REASON"];
    Table::default().print(&headings, summaries.iter().map(row).chain(unreported.iter().map(silent)))?;
    Ok(well.into())
}

/// What the leaders of a home say of their reflectors.
pub async fn reported(connection: &Connection, home: &Home) -> Result<Vec<Summary>, Error> {
    let (reports, _) = connection.read_all(&home.reports()).await?;
    let reports = reports.iter().filter_map(|kv| serde_json::from_slice::<Report>(kv.value()).ok());
    Ok(reports.flat_map(|report| report.reflectors).collect())
}

pub fn describe_alarms(alarms: &[String]) -> String {
    match alarms.iter().any(|alarm| alarm.contains("NOSPACE")) {
        true => Error::NoSpace.to_string(),
        false => format!("etcd reports: {}", alarms.join("; ")),
    }
}
