//! Builds a reflector of the v1 schema, from a function that converts a slim type to a message, or from a join.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::{Encoding, Settings};
use crate::keyspace::Layout;
use crate::messages::{self, v1::Metadata};
use crate::reflector::definition::{Columns, Display, ErrorPolicy, KeyOrigin, Reads, Reflector, Resource, Storage};
use crate::reflector::fields::{annotations, downcast, to_json};
use crate::reflector::index::{NewIndex, NoKey};
use crate::reflector::join::{Join, JoinBuilder};
use crate::reflector::per_object::{Converted, per_object};
use crate::source::{Slim, Target, slim};

pub const LABELS: (&str, &str) = ("LABELS", "metadata.labels");

pub trait StoredMessage: prost::Message + Default + Serialize + DeserializeOwned + 'static {}
impl<M: prost::Message + Default + Serialize + DeserializeOwned + 'static> StoredMessage for M {}

impl Encoding {
    pub fn encode(self, message: &impl StoredMessage) -> Result<Vec<u8>, String> {
        match self {
            Self::Protobuf => Ok(message.encode_to_vec()),
            Self::Json => to_json(message),
        }
    }
}

/// Defines a reflector that stores one key for each object, under the resource's plural name.
pub fn reflector<O: Slim, M: StoredMessage>(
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

/// Defines a reflector that chooses its own keys. `key` returns an object's key, or the reason why it has none.
pub fn with_keys<O: Slim, M: StoredMessage>(
    settings: &Settings,
    name: &str,
    layout: Layout,
    key: fn(&O) -> Result<String, &'static str>,
    convert: fn(&O, Metadata) -> M,
    columns: Columns,
) -> Reflector {
    let encoding = settings.encoding;
    let allowed = settings.annotations.clone();
    let convert = move |object: &dyn std::any::Any| {
        let object = downcast::<O>(object)?;
        let mut converted = Converted::default();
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

/// Defines a join that stores messages of the type `M` in the folder `name`. `new_join` makes an empty join.
pub fn join<M: StoredMessage, J: Join>(
    settings: &Settings,
    name: &str,
    kinds: JoinBuilder<J>,
    new_join: impl Fn() -> J + 'static,
    columns: Columns,
) -> Reflector {
    let (resources, new_index) = kinds.finish(new_join);
    let mut reflector = base::<M>(settings, name, Layout::Free, resources, new_index, columns);
    reflector.storage.origin = KeyOrigin::Derived;
    reflector.storage.on_error = ErrorPolicy::DeleteKeys;
    reflector.display.shows_its_resource = false;
    reflector
}

/// Defines a reflector that stores messages of the type `M` in the folder `name`.
fn base<M: StoredMessage>(
    settings: &Settings,
    name: &str,
    layout: Layout,
    resources: Vec<Resource>,
    new_index: NewIndex,
    columns: Columns,
) -> Reflector {
    let cluster_prefix = &settings.cluster_prefix;
    let markers = cluster_prefix.status(name);
    let show = |value: &[u8]| serde_json::to_value(messages::decode::<M>(value)?).map_err(|error| error.to_string());
    Reflector {
        name: format!("v1/{name}"),
        new_index,
        reads: Reads::new(resources),
        storage: Storage::new(cluster_prefix.objects(name), layout, cluster_prefix.clone(), Some(markers)),
        display: Display { show, columns, wide_columns: &[LABELS], shows_its_resource: true },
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
