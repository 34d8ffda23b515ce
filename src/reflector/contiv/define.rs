//! Builds a reflector of the contiv schema from the description of one kind.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::stats;
use crate::keyspace::{self, ClusterPrefix, Layout};
use crate::messages::contiv::{Label, Protocol};
use crate::reflector::definition::{Columns, Display, Reads, Reflector, Resource, Storage};
use crate::reflector::fields::{self, downcast, to_json};
use crate::reflector::hooks::{BeforeDelete, Hooks};
use crate::reflector::index::NoKey;
use crate::reflector::per_object::{Converted, per_object};
use crate::source::{Slim, Target, slim};

/// Each message names a part of the object that the schema cannot express.
pub type Lost = Vec<&'static str>;

/// Describes one reflector of the contiv schema.
pub trait Kind: 'static {
    type Object: Slim;
    type Message: Serialize + DeserializeOwned;
    const NAME: &str = Self::Object::RESOURCE.plural;
    const FOLDER: &str;
    const LAYOUT: Layout = Layout::Contiv;
    const BEFORE_DELETE: Option<BeforeDelete> = None;
    const COLUMNS: Columns = &[];
    const WIDE_COLUMNS: Columns = &[];
    /// This text explains why `convert` returns `None` for some objects.
    const NO_KEY: &str = "";

    /// Returns the message to store, or `None` if the object has no key.
    fn convert(
        object: &Self::Object,
        metadata: &slim::Metadata,
        lost: &mut Lost,
    ) -> Result<Option<Self::Message>, String>;

    /// Returns the list of labels, which contiv-ksr writes in random order. The list is sorted before a stored value is
    /// compared or shown.
    fn labels(_: &mut Self::Message) -> &mut [Label] {
        &mut []
    }
}

pub fn reflector<K: Kind>() -> Reflector {
    let convert = |object: &dyn std::any::Any| {
        let object = downcast::<K::Object>(object)?;
        let mut converted = Converted::default();
        let metadata = object.metadata().ok_or("it has no metadata")?;
        if let Some(message) = K::convert(object, metadata, &mut converted.lost)? {
            let key = K::LAYOUT.key(&metadata.namespace, &metadata.name);
            let value = to_json(&message)?;
            converted.entries.extend(key.map(|key| (key, value.into())));
        } else {
            converted.no_key = Some(NoKey::Rule(K::NO_KEY));
        }
        converted.lost.sort_unstable();
        converted.lost.dedup();
        Ok(converted)
    };
    let prefix = [keyspace::contiv::OBJECTS, K::FOLDER].concat();
    Reflector {
        name: format!("contiv/{}", K::NAME),
        new_index: per_object(K::LAYOUT.into(), convert),
        reads: Reads::new(vec![Resource::all(Target::BuiltIn(K::Object::RESOURCE))]),
        storage: Storage {
            canonical: Some(|value| to_json(&decode::<K>(value).ok()?).ok()),
            hooks: Hooks { before_delete: K::BEFORE_DELETE, report: Some(stats::REPORT) },
            ..Storage::new(prefix, K::LAYOUT, ClusterPrefix::contiv(), None)
        },
        display: Display {
            show: |value| decode::<K>(value).and_then(serde_json::to_value).map_err(|error| error.to_string()),
            columns: K::COLUMNS,
            wide_columns: K::WIDE_COLUMNS,
            shows_its_resource: true,
        },
    }
    .on_by_default()
}

fn decode<K: Kind>(value: &[u8]) -> serde_json::Result<K::Message> {
    let mut message = serde_json::from_slice(value)?;
    K::labels(&mut message).sort_by(|a, b| a.key.cmp(&b.key));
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
