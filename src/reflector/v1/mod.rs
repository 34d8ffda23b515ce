//! ksr's own schema. The comments in `proto/ksr/v1/` say what each field means.

pub mod cluster;
pub mod endpoints;
pub mod pod;
pub mod policy;
pub mod service;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Columns, Converted, Family, Layout, Reflector, annotations, downcast, to_json};
use crate::config::{Encoding, Settings};
use crate::messages::{self, v1::Metadata, v1::Protocol};
use crate::source::{Slim, Target, slim};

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
fn reflector<O: Slim, M: Stored>(settings: &Settings, convert: fn(&O, Metadata) -> M, columns: Columns) -> Reflector {
    with_keys(settings, O::RESOURCE.plural, Layout::Plain, |_, key| Some(key), convert, columns)
}

/// `key` turns an object's plain key into the one to use, if any.
fn with_keys<O: Slim, M: Stored>(
    settings: &Settings,
    name: &str,
    layout: Layout,
    key: fn(&O, String) -> Option<String>,
    convert: fn(&O, Metadata) -> M,
    columns: Columns,
) -> Reflector {
    let (encoding, allowed) = (settings.encoding, settings.annotations.clone());
    let convert = move |object: &dyn std::any::Any| {
        let (object, mut converted) = (downcast::<O>(object)?, Converted::default());
        let source = object.metadata().ok_or("it has no metadata")?;
        if let Some(key) = Layout::Plain.key(&source.namespace, &source.name).and_then(|plain| key(object, plain)) {
            converted.entries.push((key, Some(encoding.encode(&convert(object, metadata(source, &allowed)))?)));
        }
        Ok(converted)
    };
    Reflector {
        name: format!("v1/{name}"),
        target: Target::BuiltIn(O::RESOURCE),
        scopes: Vec::new(),
        prefix: settings.home.objects(name),
        layout,
        home: settings.home.clone(),
        family: Family::V1,
        convert: Box::new(convert),
        canonical: None,
        show: |value| serde_json::to_value(messages::decode::<M>(value)?).map_err(|error| error.to_string()),
        columns,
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

/// The enum value that Kubernetes' `text` stands for. Any other text gives 0, which is UNRECOGNIZED.
fn pick<E: Copy + Into<i32>>(text: &str, known: &[(&str, E)]) -> i32 {
    known.iter().find(|(name, _)| *name == text).map_or(0, |(_, value)| (*value).into())
}

fn protocol(text: &str) -> i32 {
    pick(text, &[("", Protocol::Tcp), ("TCP", Protocol::Tcp), ("UDP", Protocol::Udp), ("SCTP", Protocol::Sctp)])
}

fn is_ready(conditions: &[slim::Condition]) -> bool {
    conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True")
}

/// The list of a dual-stack cluster, or else the single field that came before it.
fn all_or_first(all: impl IntoIterator<Item = String>, first: &str) -> Vec<String> {
    let all: Vec<_> = all.into_iter().collect();
    if all.is_empty() && !first.is_empty() { vec![first.to_owned()] } else { all }
}
