//! `ksr diff` prints the differences between the cluster and etcd, and does not repair them.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::answer::Answer;
use super::output::{self, Output, Table};
use super::survey::Survey;
use super::{columns, fields, naming};
use crate::config::Settings;
use crate::etcd::Connection;
use crate::ledger::Stage;
use crate::reflector::{ErrorPolicy, Reflector};

/// A change that is still on its way to etcd is not a difference, so differing keys are compared again after this
/// delay.
const SETTLE_DELAY: Duration = Duration::from_secs(1);
const UNDECODABLE: &str = "undecodable: ";

#[derive(Args)]
pub struct Request {
    /// Only these, such as pods, svc, v1/pods, or a custom reflector's name [default: all]
    #[arg(value_name = "RESOURCE")]
    only: Vec<String>,
    #[command(flatten)]
    output: Output,
}

/// Each key is paired with the index of its reflector.
type ReflectorKeys = BTreeSet<(usize, Vec<u8>)>;

#[derive(Serialize)]
struct KeyDifference {
    /// The kind is `missing`, `stale` or `differs`.
    kind: &'static str,
    reflector: String,
    key: String,
    fields: Vec<FieldDifference>,
}

#[derive(Serialize)]
struct FieldDifference {
    path: String,
    cluster: Value,
    store: Value,
}

pub async fn diff(settings: &Settings, reflectors: &[Rc<Reflector>], request: Request) -> Result<Answer> {
    let reflectors = naming::choose(settings, reflectors, &request.only)?;
    let connection = settings.etcd.connect(&reflectors[0].storage.prefix).await?;
    let mut survey = Survey::new(settings, &reflectors).await?;
    let mut revision = survey.read_store(&connection).await?;
    let mut keys = differing_keys(&survey);
    if !keys.is_empty() {
        timeout(SETTLE_DELAY, survey.follow(|_| false)).await.unwrap_or(Ok(()))?;
        revision = survey.read_store(&connection).await?;
        keys = &keys & &differing_keys(&survey);
    }
    let differences = describe(&mut survey, &connection, &keys, revision).await?;
    let reconcilers = survey.finish().reconcilers;

    let mut unchecked = Vec::new();
    let mut over_limit = Vec::new();
    let mut failing = 0;
    for reconciler in &reconcilers {
        let name = &reconciler.reflector.name;
        for (object, excess) in reconciler.over_limit.all() {
            over_limit.push(format!("{name}: {object} is over a limit: {excess}"));
        }
        for (object, why) in reconciler.not_stored() {
            unchecked.push(format!("{name}: {object} is not compared: {why}"));
            failing += 1;
        }
        unchecked
            .extend(reconciler.is_waiting().then(|| format!("{name} is not compared: its resource is not served")));
    }
    let is_equal = differences.is_empty() && failing == 0 && over_limit.is_empty();
    if request.output.is_json() {
        output::json(
            &json!({"equal": is_equal, "differences": differences, "not_compared": unchecked, "over_limit": over_limit}),
        )?;
        return Ok(is_equal.into());
    }
    unchecked.iter().chain(&over_limit).for_each(|line| output::note(line));
    if is_equal {
        let keys = reconcilers.iter().flat_map(|reconciler| reconciler.objects.all_wanted()).count();
        output::line(&format!("etcd equals the cluster: {keys} keys."))?;
    }
    if !differences.is_empty() {
        print(&differences)?;
    }
    if failing > 0 {
        output::line(&format!("etcd does not equal the cluster: {failing} objects cannot be stored."))?;
    }
    if !over_limit.is_empty() {
        output::line(&format!("Objects that are over a limit: {}.", over_limit.len()))?;
    }
    Ok(is_equal.into())
}

fn differing_keys(survey: &Survey) -> ReflectorKeys {
    let mut keys = ReflectorKeys::new();
    for (index, reconciler) in survey.router.reconcilers.iter().enumerate() {
        // A reflector that fails closed holds back its new keys until its watches are open.
        let held = (reconciler.reflector.storage.on_error == ErrorPolicy::FailClosed).then_some(Stage::Held);
        let pending = Stage::PENDING.into_iter().chain(held).flat_map(|stage| reconciler.objects.keys(stage));
        keys.extend(pending.chain(reconciler.unserved_keys()).map(|key| (index, key.to_vec())));
    }
    keys
}

async fn describe(
    survey: &mut Survey,
    connection: &Connection,
    keys: &ReflectorKeys,
    revision: i64,
) -> Result<Vec<KeyDifference>> {
    let mut differences = Vec::new();
    for (index, key) in keys {
        let reconciler = &survey.router.reconcilers[*index];
        let Reflector { name, storage, display, .. } = &*reconciler.reflector;
        survey.progress.show(|| format!("comparing: {} of {} keys", differences.len(), keys.len()));
        let mut fields = Vec::new();
        let kind = match reconciler.objects.wanted(key) {
            None => "stale",
            Some(_) if !reconciler.objects.is_stored(key) => "missing",
            Some(wanted) => {
                let stored = connection.get_at([storage.prefix.as_bytes(), key].concat(), revision).await?;
                let decoded = |value| (display.show)(value).unwrap_or_else(|why| format!("{UNDECODABLE}{why}").into());
                let (cluster, store) = (decoded(wanted), decoded(stored.as_ref().map_or(&[], |kv| kv.value())));
                for (path, cluster, store) in fields::differing(&cluster, &store) {
                    fields.push(FieldDifference { path, cluster: cluster.clone(), store: store.clone() });
                }
                "differs"
            }
        };
        differences.push(KeyDifference { kind, reflector: name.clone(), key: reconciler.full_key(key), fields });
    }
    differences.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(differences)
}

fn print(differences: &[KeyDifference]) -> Result<()> {
    let brief =
        |value: &Value| if value.is_null() { "nothing".to_owned() } else { columns::shorten(value.to_string(), 60) };
    let field = |FieldDifference { path, cluster, store }: &FieldDifference| {
        if path.is_empty() && cluster.is_object() && store.as_str().is_some_and(|text| text.starts_with(UNDECODABLE)) {
            return "the stored value cannot be decoded".to_owned();
        }
        format!("{}: {} should be {}", if path.is_empty() { "the value" } else { path }, brief(store), brief(cluster))
    };
    let row = |difference: &KeyDifference| {
        let fields: Vec<_> = difference.fields.iter().map(field).collect();
        let is_only_encoding = difference.kind == "differs" && fields.is_empty();
        let detail = if is_only_encoding { "only the encoding".to_owned() } else { fields.join("; ") };
        vec![difference.kind.to_owned(), difference.key.clone(), detail]
    };
    Table::default().print(&["STATE", "KEY", "FIELDS"], differences.iter().map(row))?;
    let count = |kind| differences.iter().filter(|difference| difference.kind == kind).count();
    let [missing, stale, differing] = ["missing", "stale", "differs"].map(count);
    Ok(output::print(&format!("\n{missing} missing, {stale} stale, {differing} differing.\n"))?)
}
