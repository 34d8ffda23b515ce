//! Builds a reflector of the contiv schema from a function that converts a slim type to a message.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::stats;
use crate::keyspace::{self, ClusterPrefix, Layout};
use crate::messages::contiv::{Label, Protocol};
use crate::reflector::definition::{Columns, Display, Reads, Reflector, Resource, Storage};
use crate::reflector::fields::{self, downcast, to_json};
use crate::reflector::hooks::Hooks;
use crate::reflector::index::NoKey;
use crate::reflector::per_object::{Converted, per_object};
use crate::source::{Slim, Target, slim};

/// Each message names a part of the object that the schema cannot express.
pub type Lost = Vec<&'static str>;

type Convert<O, M> = fn(&O, &slim::Metadata, &mut Lost) -> Result<M, String>;

pub trait ContivMessage: Serialize + DeserializeOwned + 'static {
    /// Returns the list of labels, which contiv-ksr writes in random order. The list is sorted before a stored value is
    /// compared or shown.
    fn labels(&mut self) -> &mut [Label] {
        &mut []
    }
}

/// Defines a reflector that stores one key for each object, and has the resource's plural name.
pub fn every_object<O: Slim, M: ContivMessage>(folder: &str, convert: Convert<O, M>, columns: Columns) -> Reflector {
    some_objects(O::RESOURCE.plural, folder, Layout::Contiv, |_| None, convert, columns)
}

/// Defines a reflector that leaves some objects out. `left_out` returns the reason why an object has no key, if any.
pub fn some_objects<O: Slim, M: ContivMessage>(
    name: &str,
    folder: &str,
    layout: Layout,
    left_out: fn(&slim::Metadata) -> Option<&'static str>,
    convert: Convert<O, M>,
    columns: Columns,
) -> Reflector {
    let convert = move |object: &dyn std::any::Any| {
        let object = downcast::<O>(object)?;
        let metadata = object.metadata().ok_or("it has no metadata")?;
        let mut converted = Converted { no_key: left_out(metadata).map(NoKey::Rule), ..Converted::default() };
        if converted.no_key.is_none() {
            let value = to_json(&convert(object, metadata, &mut converted.lost)?)?;
            converted.entries.extend(layout.key(&metadata.namespace, &metadata.name).map(|key| (key, value.into())));
        }
        converted.lost.sort_unstable();
        converted.lost.dedup();
        Ok(converted)
    };
    let show = |value: &[u8]| decode::<M>(value).and_then(serde_json::to_value).map_err(|error| error.to_string());
    let prefix = [keyspace::contiv::OBJECTS, folder].concat();
    Reflector {
        name: format!("contiv/{name}"),
        new_index: per_object(layout.into(), convert),
        reads: Reads::new(vec![Resource::all(Target::BuiltIn(O::RESOURCE))]),
        storage: Storage {
            canonical: Some(|value| to_json(&decode::<M>(value).ok()?).ok()),
            hooks: Hooks { before_delete: None, report: Some(stats::REPORT) },
            ..Storage::new(prefix, layout, ClusterPrefix::contiv(), None)
        },
        display: Display { show, columns, wide_columns: &[], shows_its_resource: true },
    }
    .on_by_default()
}

fn decode<M: ContivMessage>(value: &[u8]) -> serde_json::Result<M> {
    let mut message = serde_json::from_slice(value)?;
    M::labels(&mut message).sort_by(|a, b| a.key.cmp(&b.key));
    Ok(message)
}

pub fn labels(labels: &BTreeMap<String, String>) -> Vec<Label> {
    labels.iter().map(|(key, value)| Label { key: key.clone(), value: value.clone() }).collect()
}

pub fn annotations(metadata: &slim::Metadata) -> BTreeMap<String, String> {
    fields::annotations(metadata, &["contivpp.io"])
}

pub fn protocol(name: &str, lost: &mut Lost) -> i32 {
    match name {
        "UDP" => return Protocol::Udp.into(),
        "TCP" | "" => {}
        "SCTP" => lost.push("SCTP is stored as TCP"),
        _ => lost.push("an unknown protocol is stored as TCP"),
    }
    Protocol::Tcp.into()
}
