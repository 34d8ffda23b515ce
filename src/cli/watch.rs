//! `ksr watch` prints decoded values from etcd, and then each change with its time and the fields that changed.

use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Result, anyhow};

use super::answer::Answer;
use super::fields;
use super::freshness::{Freshness, UP_TO_DATE};
use super::output::{self, Table};
use super::store;
use super::view::{DecodedItem, ItemFormat, Query, QueryView};
use crate::client::{Scope, Session};
use crate::config::Settings;
use crate::etcd::KeyRange;
use crate::reflector::Reflector;

const NO_MARKERS: &str = "warning: this schema has no markers, so if etcd was wiped, \
    live objects show as deleted until ksr has written them again";

struct WatchLine {
    kind: &'static str,
    item: DecodedItem,
    /// These are the paths of the changed fields. They are known only if an earlier value was shown.
    changed: Option<Vec<String>>,
}

struct WatchPrinter {
    view: QueryView,
    /// This holds the latest value of each key that has been shown and not deleted since.
    shown: HashMap<Vec<u8>, Vec<u8>>,
    table: Table,
}

pub async fn watch(settings: &Settings, reflectors: &[Rc<Reflector>], query: Query) -> Result<Answer> {
    let view = QueryView::new(settings, reflectors, query)?;
    // Connect first, so that a wrong etcd address causes an error instead of an endless wait.
    settings.etcd.connect(&view.reflector.storage.prefix).await?;
    let writers =
        Vec::from_iter(view.reflector.status_folder().map(|name| (settings.cluster_prefix.clone(), name.to_owned())));
    let has_markers = !writers.is_empty();
    let scope = Scope::new(KeyRange::Prefix(view.prefix()), writers);
    let mut session = Session::start(store::source(settings), vec![scope]);
    let mut printer = WatchPrinter { view, shown: HashMap::new(), table: Table::default() };
    let mut freshness = Freshness::default();
    let mut has_started = false;
    while output::has_reader() {
        let update = poll_fn(|context| session.poll_update(context)).await;
        let is_snapshot = !has_started && update.revision.is_some();
        has_started |= is_snapshot;
        let mut events = Vec::new();
        for (key, value) in update.delta.into_edits() {
            events.extend(match value {
                Some(value) => printer.put(if is_snapshot { "EXISTS" } else { "PUT" }, key, value),
                None => printer.delete(&key),
            });
        }
        if is_snapshot {
            events.sort_by(|one, other| one.item.key.cmp(&other.item.key));
        }
        let may_be_wipe = !has_markers && events.iter().any(|event| event.kind == "DELETE");
        freshness.notify(update.staleness.as_ref(), if may_be_wipe { NO_MARKERS } else { UP_TO_DATE });
        printer.print(&events, is_snapshot)?;
    }
    Err(anyhow!("the watch has stopped"))
}

impl WatchPrinter {
    /// Returns the event for a put. An object that no longer matches the query is shown as deleted.
    fn put(&mut self, kind: &'static str, key: Vec<u8>, value: Vec<u8>) -> Option<WatchLine> {
        if self.shown.get(&key) == Some(&value) {
            return None;
        }
        let Some(item) = self.view.item(&key, Some(&value)) else { return self.delete(&key) };
        let old = self.shown.insert(key, value).map(|old| (self.view.reflector.display.show)(&old));
        let changed = match (old, &item.value) {
            (Some(Ok(old)), Some(Ok(new))) => {
                Some(fields::differing(&old, new).into_iter().map(|(path, ..)| path).collect())
            }
            _ => None,
        };
        Some(WatchLine { kind, item, changed })
    }

    fn delete(&mut self, key: &[u8]) -> Option<WatchLine> {
        self.shown.remove(key)?;
        Some(WatchLine { kind: "DELETE", item: self.view.item(key, None)?, changed: None })
    }

    fn print(&mut self, events: &[WatchLine], with_headings: bool) -> Result<()> {
        let view = &self.view;
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let document = |event: &WatchLine| {
            let mut json = event.item.to_json();
            json["event"] = event.kind.to_lowercase().into();
            json["time"] = time.as_str().into();
            event.changed.iter().for_each(|changed| json["changed"] = changed.clone().into());
            json
        };
        let headings = [vec!["TIME", "EVENT"], view.headings(), vec!["CHANGED"]].concat();
        let row = |event: &WatchLine| {
            let mut row = [vec![time.clone(), event.kind.to_owned()], view.row(&event.item)].concat();
            if let Some(changed) = &event.changed {
                let paths: Vec<_> =
                    changed.iter().map(|path| if path.is_empty() { "the value" } else { path }).collect();
                row.push(view.fit(paths.join(",")));
            }
            row
        };
        match view.query.output {
            ItemFormat::Json => events.iter().try_for_each(|event| output::json_line(&document(event)))?,
            ItemFormat::Yaml => {
                events.iter().try_for_each(|event| output::line("---").and_then(|()| output::yaml(&document(event))))?
            }
            ItemFormat::Name => events.iter().try_for_each(|event| output::line(&view.name(&event.item)))?,
            ItemFormat::Table | ItemFormat::Wide => {
                self.table.print(if with_headings { &headings } else { &[] }, events.iter().map(row))?
            }
        }
        Ok(())
    }
}
