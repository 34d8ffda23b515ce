//! Makes a reflector of a conversion from a slim type to a message.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::{Encoding, OnError, Settings};
use crate::keyspace::Layout;
use crate::messages::{self, v1::Metadata};
use crate::reflector::definition::{Columns, PrefixKind, Reflector, Resource};
use crate::reflector::fields::{annotations, downcast, to_json};
use crate::reflector::index::{Index, NoKey};
use crate::reflector::per_object::{Converted, per_object};
use crate::source::{Slim, Target, slim};

pub const LABELS: (&str, &str) = ("LABELS", "metadata.labels");

pub trait Stored: prost::Message + Default + Serialize + DeserializeOwned + 'static {}
impl<M: prost::Message + Default + Serialize + DeserializeOwned + 'static> Stored for M {}

impl Encoding {
    pub fn encode(self, message: &impl Stored) -> Result<Vec<u8>, String> {
        match self {
            Self::Protobuf => Ok(message.encode_to_vec()),
            Self::Json => to_json(message),
        }
    }
}

/// A reflector with one key for each object, under the resource's plural name.
pub fn reflector<O: Slim, M: Stored>(
    settings: &Settings,
    convert: fn(&O, Metadata) -> M,
    columns: Columns,
) -> Reflector {
    let key = |object: &O| {
        let key = object.metadata().and_then(|metadata| Layout::Plain.key(&metadata.namespace, &metadata.name));
        key.ok_or("it has no name")
    };
    with_keys(settings, O::RESOURCE.plural, Layout::Plain, key, convert, columns)
}

/// `key` gives an object's key, or says why it has none.
pub fn with_keys<O: Slim, M: Stored>(
    settings: &Settings,
    name: &str,
    layout: Layout,
    key: fn(&O) -> Result<String, &'static str>,
    convert: fn(&O, Metadata) -> M,
    columns: Columns,
) -> Reflector {
    let (encoding, allowed) = (settings.encoding, settings.annotations.clone());
    let convert = move |object: &dyn std::any::Any| {
        let (object, mut converted) = (downcast::<O>(object)?, Converted::default());
        let source = object.metadata().ok_or("it has no metadata")?;
        match key(object) {
            Ok(key) => {
                converted.entries.push((key, encoding.encode(&convert(object, metadata(source, &allowed)))?.into()))
            }
            Err(rule) => converted.no_key = Some(NoKey::Rule(rule)),
        }
        Ok(converted)
    };
    let resources = vec![Resource::all(Target::BuiltIn(O::RESOURCE))];
    base::<M>(settings, name, layout, resources, per_object(layout.into(), convert), columns)
}

/// A reflector that stores messages of one type in the folder `name`.
pub fn base<M: Stored>(
    settings: &Settings,
    name: &str,
    layout: Layout,
    resources: Vec<Resource>,
    new_index: Box<dyn Fn() -> Box<dyn Index>>,
    columns: Columns,
) -> Reflector {
    Reflector {
        name: format!("v1/{name}"),
        resources,
        new_index,
        prefix: settings.cluster_prefix.objects(name),
        layout,
        cluster_prefix: settings.cluster_prefix.clone(),
        markers: Some(settings.cluster_prefix.status(name)),
        owners: None,
        sharer: None,
        on_error: OnError::Keep,
        prefix_kind: PrefixKind::BuiltIn,
        cleans_up_nodes: false,
        contiv_stats: None,
        is_on_by_default: false,
        canonical: None,
        show: |value| serde_json::to_value(messages::decode::<M>(value)?).map_err(|error| error.to_string()),
        columns,
        wide_columns: &[LABELS],
    }
}

fn metadata(source: &slim::Metadata, allowed: &[String]) -> Metadata {
    Metadata {
        name: source.name.clone(),
        namespace: source.namespace.clone(),
        uid: source.uid.clone(),
        labels: source.labels.clone(),
        annotations: annotations(source, allowed),
        terminating: source.deletion_timestamp.is_some(),
    }
}
