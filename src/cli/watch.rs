//! `ksr watch`: decoded values from etcd, and then each change, with its time and the fields that it touched.

use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Result, anyhow};

use super::answer::Answer;
use super::freshness::{Freshness, UP_TO_DATE};
use super::output::{self, Table};
use super::view::{Format, Item, Query, View};
use super::{columns, fields};
use crate::client::{Scope, Session};
use crate::config::Settings;
use crate::etcd::KeyRange;
use crate::reflector::Reflector;

const NO_MARKERS: &str = "warning: this schema has no markers, so if etcd was wiped, \
    live objects show as deleted until ksr has written them again";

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
    settings.etcd.connect(&view.reflector.storage.prefix).await?;
    let writers =
        Vec::from_iter(view.reflector.status_folder().map(|name| (settings.cluster_prefix.clone(), name.to_owned())));
    let has_markers = !writers.is_empty();
    let scope = Scope::new(KeyRange::Prefix(view.prefix()), writers);
    let mut session = Session::start(settings.etcd.clone(), settings.cluster_prefix.clone(), vec![scope]);
    let mut watch = Watch { view, shown: HashMap::new(), table: Table::default() };
    let (mut freshness, mut has_started) = (Freshness::default(), false);
    while output::has_reader() {
        let update = poll_fn(|context| session.poll_update(context)).await;
        let is_snapshot = !has_started && update.revision.is_some();
        has_started |= is_snapshot;
        let mut events = Vec::new();
        for (key, value) in update.delta.into_edits() {
            events.extend(match value {
                Some(value) => watch.put(if is_snapshot { "EXISTS" } else { "PUT" }, key, value),
                None => watch.delete(&key),
            });
        }
        if is_snapshot {
            events.sort_by(|one, other| one.item.key.cmp(&other.item.key));
        }
        let may_be_wipe = !has_markers && events.iter().any(|event| event.kind == "DELETE");
        freshness.notify(update.staleness.as_ref(), if may_be_wipe { NO_MARKERS } else { UP_TO_DATE });
        watch.print(&events, is_snapshot)?;
    }
    Err(anyhow!("the watch has stopped"))
}

impl Watch {
    /// An object that leaves the selection shows as deleted.
    fn put(&mut self, kind: &'static str, key: Vec<u8>, value: Vec<u8>) -> Option<Event> {
        if self.shown.get(&key) == Some(&value) {
            return None;
        }
        let Some(item) = self.view.item(&key, Some(&value)) else { return self.delete(&key) };
        let changed =
            match (self.shown.insert(key, value).map(|old| (self.view.reflector.display.show)(&old)), &item.value) {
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
