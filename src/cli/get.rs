//! `ksr get` prints decoded values from etcd.

use std::rc::Rc;

use anyhow::Result;
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Progress, Table};
use super::view::{DecodedItem, ItemFormat, Query, QueryView};
use crate::config::Settings;
use crate::etcd::unless_denied;
use crate::keyspace::firewall;
use crate::keyspace::marker::UPDATING;
use crate::reflector::Reflector;

pub async fn get(settings: &Settings, reflectors: &[Rc<Reflector>], query: Query) -> Result<Answer> {
    let view = QueryView::new(settings, reflectors, query)?;
    let connection = settings.etcd.connect(&view.reflector.storage.prefix).await?;
    let mut revision = 0;
    if let Some(markers) =
        view.reflector.storage.markers.as_ref().filter(|_| view.reflector.status_folder() == Some(firewall::FOLDER))
    {
        let found = unless_denied(connection.get_with_revision(format!("{markers}{UPDATING}")).await.map(Some))?;
        if let Some((marker, at)) = found {
            marker.iter().for_each(|_| {
                output::note("warning: these keys are in the middle of a large change, which agents do not see")
            });
            revision = at;
        }
    }
    let mut pages = connection.pages(&view.prefix(), revision);
    let mut items = Vec::new();
    let mut progress = Progress::new();
    while let Some(page) = pages.next().await? {
        items.extend(page.iter().filter_map(|kv| view.item(kv.key(), Some(kv.value()))));
        progress.show(|| format!("reading etcd: {} keys", items.len()));
    }
    drop(progress);
    items.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    let document = || json!({"items": items.iter().map(DecodedItem::to_json).collect::<Vec<_>>()});
    match view.query.output {
        ItemFormat::Json => output::json(&document())?,
        ItemFormat::Yaml => output::yaml(&document())?,
        _ if items.is_empty() => {
            output::note(&view.nothing_found(connection.count(&view.reflector.storage.prefix).await?))
        }
        ItemFormat::Name => items.iter().try_for_each(|item| output::line(&view.name(item)))?,
        ItemFormat::Table | ItemFormat::Wide => {
            Table::default().print(&view.headings(), items.iter().map(|item| view.row(item)))?
        }
    }
    Ok((view.query.name.is_none() || !items.is_empty()).into())
}
