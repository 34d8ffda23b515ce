//! `ksr watch`: decoded values from etcd, and then each change, with its time and the fields that it touched.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Result, anyhow};

use super::answer::Answer;
use super::output::{self, Table};
use super::view::{Format, Item, Query, View};
use super::{columns, fields};
use crate::client::follow::{Follower, Update};
use crate::config::Settings;
use crate::reflector::Reflector;

struct Event {
    kind: &'static str,
    item: Item,
    /// The paths of the fields, where an earlier value was shown.
    changed: Option<Vec<String>>,
}

struct Watch {
    view: View,
    /// The last value of each key that is on show.
    shown: HashMap<Vec<u8>, Vec<u8>>,
    table: Table,
}

pub async fn watch(settings: &Settings, reflectors: &[Rc<Reflector>], query: Query) -> Result<Answer> {
    let view = View::new(settings, reflectors, query)?;
    // A wrong address should be an error, not a wait.
    settings.etcd.connect(&view.reflector.prefix).await?;
    let (follower, mut updates) = Follower::new(settings.etcd.clone(), view.prefix(), view.reflector.markers.clone());
    tokio::spawn(follower.run());
    let (mut watch, mut was_stale) = (Watch { view, shown: HashMap::new(), table: Table::default() }, false);
    while output::has_reader()
        && let Some(update) = updates.recv().await
    {
        let is_snapshot = matches!(update, Update::Snapshot(_));
        let events = match update {
            Update::Snapshot(all) => {
                watch.shown.clear();
                all.into_iter().filter_map(|(key, value)| watch.put("EXISTS", key, value)).collect()
            }
            Update::Put(key, value) => Vec::from_iter(watch.put("PUT", key, value)),
            Update::Delete(key) => Vec::from_iter(watch.delete(&key)),
            Update::Staleness(stale) => {
                if std::mem::replace(&mut was_stale, stale.is_some()) || was_stale {
                    output::note(
                        &stale.map_or("up to date again".to_owned(), |why| format!("may be out of date: {why}")),
                    );
                }
                continue;
            }
        };
        watch.print(&events, is_snapshot)?;
    }
    Err(anyhow!("the watch has stopped"))
}

impl Watch {
    /// An object that leaves the selection shows as deleted.
    fn put(&mut self, kind: &'static str, key: Vec<u8>, value: Vec<u8>) -> Option<Event> {
        let Some(item) = self.view.item(&key, Some(&value)) else { return self.delete(&key) };
        let changed = match (self.shown.insert(key, value).map(|old| (self.view.reflector.show)(&old)), &item.value) {
            (Some(Ok(old)), Some(Ok(new))) => {
                Some(fields::differing(&old, new).into_iter().map(|(path, ..)| path).collect())
            }
            _ => None,
        };
        Some(Event { kind, item, changed })
    }

    fn delete(&mut self, key: &[u8]) -> Option<Event> {
        self.shown.remove(key)?;
        Some(Event { kind: "DELETE", item: self.view.item(key, None)?, changed: None })
    }

    fn print(&mut self, events: &[Event], with_headings: bool) -> Result<()> {
        let (view, time) = (&self.view, humantime::format_rfc3339_millis(SystemTime::now()).to_string());
        let document = |event: &Event| {
            let mut json = event.item.to_json();
            (json["event"], json["time"]) = (event.kind.to_lowercase().into(), time.as_str().into());
            event.changed.iter().for_each(|changed| json["changed"] = changed.clone().into());
            json
        };
        let headings = [vec!["TIME", "EVENT"], view.headings(), vec!["CHANGED"]].concat();
        let row = |event: &Event| {
            let mut row = [vec![time.clone(), event.kind.to_owned()], view.row(&event.item)].concat();
            if let Some(changed) = &event.changed {
                let paths: Vec<_> =
                    changed.iter().map(|path| if path.is_empty() { "the value" } else { path }).collect();
                row.push(if view.query.output == Format::Wide {
                    paths.join(",")
                } else {
                    columns::shorten(paths.join(","))
                });
            }
            row
        };
        match view.query.output {
            Format::Json => events.iter().try_for_each(|event| output::json_line(&document(event)))?,
            Format::Yaml => {
                events.iter().try_for_each(|event| output::line("---").and_then(|()| output::yaml(&document(event))))?
            }
            Format::Name => events.iter().try_for_each(|event| output::line(&view.name(&event.item)))?,
            Format::Table | Format::Wide => {
                self.table.print(if with_headings { &headings } else { &[] }, events.iter().map(row))?
            }
        }
        Ok(())
    }
}
