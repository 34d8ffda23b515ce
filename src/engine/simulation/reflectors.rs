//! Defines a small reflector of each shape. A value lists the versions of the objects that it was made from.

use std::any::Any;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::cluster::{NAMESPACES, Object, RESOURCES};
use crate::config::Namespaces;
use crate::keyspace::{ClusterPrefix, Layout, split_id};
use crate::reflector::{
    Changes, Converted, Display, ErrorPolicy, Index, KeyOrigin, Keys, ObjectName, Reads, Reflector, Resource,
    SourceObject, Storage, per_object,
};
use crate::sharing::Sharer;
use crate::source::Target;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Plain,
    ByNode,
    /// It has no markers, and its keys can clash.
    Sfc,
    /// Its keys clash often, and it has owner records.
    Free,
    /// It has a key for each namespace, made from the objects of both resources.
    Join,
    /// It reads the second resource.
    Policies,
}

impl Shape {
    pub const ALL: [Self; 6] = [Self::Plain, Self::ByNode, Self::Sfc, Self::Free, Self::Join, Self::Policies];

    pub fn resources(self) -> &'static [&'static str] {
        match self {
            Self::Join => &RESOURCES,
            Self::Policies => &RESOURCES[1..],
            _ => &RESOURCES[..1],
        }
    }

    pub fn fails_on(self, object: &Object) -> bool {
        object.is_broken && self != Self::Join
    }

    pub fn key(self, object: &Object) -> Option<String> {
        let namespace = object.name.namespace;
        let name = object.name.name;
        match self {
            _ if !self.resources().contains(&object.name.resource) || self.fails_on(object) => None,
            Self::Join => Some(namespace.to_owned()),
            Self::ByNode | Self::Sfc | Self::Free if object.place == 0 => None,
            Self::ByNode => Some(Layout::key_by_node(&object.place.to_string(), namespace, name)),
            Self::Free => Some(format!("k{}", object.place)),
            _ => self.layout().key(namespace, name),
        }
    }

    fn layout(self) -> Layout {
        match self {
            Self::Plain => Layout::Plain,
            Self::ByNode => Layout::ByNode,
            Self::Sfc => Layout::Sfc,
            Self::Free | Self::Join => Layout::Free,
            Self::Policies => Layout::Contiv,
        }
    }

    /// Defines the reflector, either with an input for each namespace or with one input for all.
    pub fn reflector(self, is_split: bool) -> Rc<Reflector> {
        Rc::new(self.define("sim", is_split, Vec::new()))
    }

    /// Defines a reflector whose values start with `tag`.
    pub fn sharing(self, cluster: &str, prefix: &str, is_split: bool, tag: u8) -> Rc<Reflector> {
        let mut reflector = self.define(cluster, is_split, vec![tag]);
        reflector.storage.prefix = prefix.to_owned();
        reflector.storage.origin =
            KeyOrigin::Shared(Sharer::new(&reflector.storage.cluster_prefix, &reflector.name, prefix));
        Rc::new(reflector)
    }

    fn define(self, cluster: &str, is_split: bool, tag: Vec<u8>) -> Reflector {
        let name = format!("{self:?}");
        let cluster_prefix = ClusterPrefix::v1("/ksr", cluster).unwrap();
        let keys = if tag.is_empty() { self.layout().into() } else { Keys::ByContents };
        let include = if is_split { NAMESPACES.map(str::to_owned).to_vec() } else { Vec::new() };
        let namespaces = Namespaces { include, exclude: Vec::new() };
        let resource = |plural: &&str| Resource {
            scopes: namespaces.scopes("", ""),
            ..Resource::all(Target::Named { group: "sim".to_owned(), plural: (*plural).to_owned(), version: None })
        };
        let convert = move |object: &dyn Any| match object.downcast_ref::<Object>().unwrap() {
            object if self.fails_on(object) => Err("it is broken".to_owned()),
            object => {
                let entry = self.key(object).map(|key| (key, [tag.clone(), value([object.version])].concat().into()));
                Ok(Converted { entries: entry.into_iter().collect(), ..Converted::default() })
            }
        };
        let markers = (self != Self::Sfc).then(|| cluster_prefix.status(&name));
        let mut storage = Storage::new(cluster_prefix.objects(&name), self.layout(), cluster_prefix.clone(), markers);
        let mut new_index = per_object(keys, convert);
        if self == Self::Free {
            storage.origin = KeyOrigin::Recorded(cluster_prefix.owners(&name));
        } else if self == Self::Join {
            storage.origin = KeyOrigin::Derived;
            storage.on_error = ErrorPolicy::FailClosed;
            new_index = Box::new(|| Box::new(Join::default()));
        }
        let display =
            Display { show: |_| Err(String::new()), columns: &[], wide_columns: &[], shows_its_resource: true };
        let reads = Reads::new(self.resources().iter().map(resource).collect());
        Reflector { name, new_index, reads, storage, display }
    }
}

pub fn value(versions: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut versions: Vec<_> = versions.into_iter().map(|version| version as u8).collect();
    versions.sort_unstable();
    versions
}

#[derive(Default)]
struct Join(BTreeMap<ObjectName, u64>);

impl Join {
    fn touch(&self, name: &ObjectName, changes: &mut Changes) {
        let namespace = split_id(&name.id).0;
        let members = self.0.iter().filter(|(other, _)| split_id(&other.id).0 == namespace);
        let value = Some(value(members.map(|(_, version)| *version))).filter(|value| !value.is_empty());
        changes.values.push((namespace.as_bytes().into(), value.map(Into::into)));
    }
}

impl Index for Join {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        self.0.insert(source_object.name.clone(), object.downcast_ref::<Object>().unwrap().version);
        self.touch(&source_object.name, changes);
        Ok(())
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        self.0.remove(name);
        self.touch(name, changes);
    }
}
