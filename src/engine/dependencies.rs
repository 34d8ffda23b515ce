//! Tracks the inputs that one reflector depends on: which they are, which of them has a given object, and their state.

use std::collections::{BTreeSet, HashMap};

use super::ids::{InputId, ReflectorId};
use super::inputs::Inputs;
use crate::keyspace::split_id;
use crate::reflector::Reflector;
use crate::source::{Failure, Input, Phase};

#[derive(Default)]
pub struct Dependencies {
    /// These are the inputs of each resource, in the reflector's order.
    pub by_resource: Vec<Vec<InputId>>,
    /// These are the inputs of the first resource, if it has one for each namespace.
    by_namespace: HashMap<String, InputId>,
    /// This input of the first resource covers the objects that have no input for their namespace.
    default: Option<InputId>,
    /// These are the inputs of the other resources, by namespace. Those for the whole cluster are under the empty name.
    joined: HashMap<String, Vec<InputId>>,
    optional: BTreeSet<InputId>,

    pub overview: Overview,
    /// The resource has been served, to this process or, by the record in etcd, to an earlier one.
    pub was_ever_served: bool,
    /// These inputs have held back a key since the last tick, by being older than etcd.
    pub awaited: BTreeSet<InputId>,
    /// A key that depends on every input has been held back since the last tick.
    pub awaits_all: bool,
}

/// A summary of a reflector's inputs, so that an ordinary change need not look at thousands of them.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Overview {
    pub any_listed: bool,
    pub all_listed: bool,
    /// All are listed, and none is older than etcd.
    pub all_current: bool,
    pub any_following: bool,
    pub all_following: bool,
    /// An input is listing, or is about to.
    pub any_listing: bool,
    /// An input has lost track of the cluster, and has begun a list that is not finished.
    pub any_recovering: bool,
    pub any_replaying: bool,
    /// The cluster does not serve a resource that is not optional.
    pub any_not_served: bool,
    pub any_served: bool,
    pub first_failed: Option<InputId>,
}

impl Dependencies {
    pub fn new(inputs: &Inputs, id: ReflectorId, reflector: &Reflector) -> Self {
        let mut dependencies = Self::default();
        for (position, resource) in reflector.reads.resources.iter().enumerate() {
            let ids = inputs.read_by(id, position);
            dependencies.optional.extend(ids.iter().filter(|_| resource.is_optional));
            dependencies.by_resource.push(ids);
        }
        for input in &dependencies.by_resource[0] {
            let selection = &inputs.selections[*input];
            dependencies.by_namespace.extend(selection.scope.namespace.clone().map(|namespace| (namespace, *input)));
            if selection.is_first && !(selection.target.is_namespaces() && selection.scope.namespace.is_some()) {
                dependencies.default = Some(*input);
            }
        }
        for input in dependencies.by_resource[1..].iter().flatten() {
            let namespace = inputs.selections[*input].scope.namespace.clone().unwrap_or_default();
            dependencies.joined.entry(namespace).or_default().push(*input);
        }
        dependencies
    }

    pub fn all(&self) -> impl Iterator<Item = InputId> {
        self.by_resource.iter().flatten().copied()
    }

    /// Returns the input that would have this object of the first resource, or `None` if no scope covers it.
    pub fn input_of(&self, id: &str) -> Option<InputId> {
        match split_id(id) {
            _ if self.by_namespace.is_empty() => self.default,
            // A list of included namespaces selects Namespace objects by their names.
            ("", name) => self.default.or_else(|| self.by_namespace.get(name).copied()),
            (namespace, _) => self.by_namespace.get(namespace).copied(),
        }
    }

    /// Returns the inputs of the other resources that cover the namespace of this object.
    pub fn joined_inputs_of(&self, id: &str) -> impl Iterator<Item = InputId> {
        ["", split_id(id).0].into_iter().filter_map(|namespace| self.joined.get(namespace)).flatten().copied()
    }

    /// A resource that was removed counts as listed and empty. One that was never served does not, because its
    /// name may be misspelt, and its keys would then be deleted.
    pub fn is_listed(&self, input: &Input) -> bool {
        input.is_listed() && (input.was_served() || self.was_ever_served)
    }

    /// Returns the inputs that have held back a key since the last call.
    pub fn take_awaited(&mut self) -> Vec<InputId> {
        let awaited = std::mem::take(&mut self.awaited);
        if std::mem::take(&mut self.awaits_all) { self.all().collect() } else { awaited.into_iter().collect() }
    }

    pub fn summarise(&self, inputs: &Inputs) -> Overview {
        let mut all = Overview { all_listed: true, all_current: true, all_following: true, ..Overview::default() };
        for id in self.all() {
            let input = &inputs.states[id];
            let is_not_served = *input.phase() == Phase::NotServed;
            let counts_as_empty = is_not_served && self.optional.contains(&id);
            let is_listed = self.is_listed(input) || counts_as_empty;
            // A list that a lost permission has cut short will not be finished any time soon.
            let is_mid_list =
                input.has_unfinished_list() && !matches!(input.phase(), Phase::Failed(Failure::Forbidden { .. }));
            all.any_listed |= is_listed;
            all.all_listed &= is_listed;
            all.all_current &= is_listed && !input.is_behind();
            all.any_following |= input.is_following();
            all.all_following &= input.is_following() || *input.phase() == Phase::Idle || counts_as_empty;
            all.any_listing |= *input.phase() == Phase::Listing || is_mid_list;
            all.any_recovering |= is_mid_list && !input.is_following();
            all.any_replaying |= input.may_be_replaying();
            all.any_not_served |= is_not_served && !counts_as_empty;
            all.any_served |= input.was_served();
            if let Phase::Failed(_) = input.phase() {
                all.first_failed.get_or_insert(id);
            }
        }
        all
    }
}
