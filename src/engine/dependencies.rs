//! Which inputs a reflector has, which of them an object comes from, and how they stand as a whole.

use std::collections::HashMap;

use super::inputs::Inputs;
use crate::keyspace::split_id;
use crate::reflector::Reflector;
use crate::source::{Failure, Input, Phase};

pub struct Dependencies {
    /// The inputs of each resource.
    by_resource: Vec<Vec<usize>>,
    /// The inputs of the first resource, where there is one for each namespace.
    by_namespace: HashMap<String, usize>,
    /// The input of the first resource that has the objects which no namespace picks.
    default: Option<usize>,
}

/// A summary of a reflector's inputs, so that an ordinary change need not look at thousands.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Overview {
    pub any_listed: bool,
    pub all_listed: bool,
    /// All are listed, and none is behind.
    pub all_current: bool,
    pub all_following: bool,
    /// One is listing or is about to.
    pub any_listing: bool,
    /// One has lost track of the cluster, and has begun a list that is not finished.
    pub any_recovering: bool,
    pub any_replaying: bool,
    pub any_not_served: bool,
    pub any_served: bool,
    pub first_failed: Option<usize>,
}

impl Dependencies {
    pub fn new(inputs: &Inputs, reconciler: usize, reflector: &Reflector) -> Self {
        let by_resource: Vec<_> =
            (0..reflector.resources.len()).map(|resource| inputs.read_by(reconciler, resource)).collect();
        let (mut by_namespace, mut default) = (HashMap::new(), None);
        for number in &by_resource[0] {
            let selection = &inputs.selections[*number];
            by_namespace.extend(selection.scope.namespace.clone().map(|namespace| (namespace, *number)));
            if selection.is_first && !(selection.target.is_namespaces() && selection.scope.namespace.is_some()) {
                default = Some(*number);
            }
        }
        Self { by_resource, by_namespace, default }
    }

    pub fn all(&self) -> impl Iterator<Item = usize> {
        self.by_resource.iter().flatten().copied()
    }

    pub fn of_resource(&self, resource: usize) -> &[usize] {
        &self.by_resource[resource]
    }

    /// The input that would have this object of the first resource. `None` if no scope covers it.
    pub fn input_of(&self, id: &str) -> Option<usize> {
        match split_id(id) {
            _ if self.by_namespace.is_empty() => self.default,
            // A list of namespaces picks Namespace objects by their names.
            ("", name) => self.default.or_else(|| self.by_namespace.get(name).copied()),
            (namespace, _) => self.by_namespace.get(namespace).copied(),
        }
    }

    pub fn overview(&self, inputs: &[Input], was_ever_served: bool) -> Overview {
        let mut all = Overview { all_listed: true, all_current: true, all_following: true, ..Overview::default() };
        for number in self.all() {
            let input = &inputs[number];
            let is_listed = is_listed(input, was_ever_served);
            // A list that a lost permission has cut short will not be finished any time soon.
            let is_mid_list =
                input.has_unfinished_list() && !matches!(input.phase(), Phase::Failed(Failure::Forbidden { .. }));
            all.any_listed |= is_listed;
            all.all_listed &= is_listed;
            all.all_current &= is_listed && !input.is_behind();
            all.all_following &= input.is_following() || *input.phase() == Phase::Idle;
            all.any_listing |= *input.phase() == Phase::Listing || is_mid_list;
            all.any_recovering |= is_mid_list && !input.is_following();
            all.any_replaying |= input.may_be_replaying();
            all.any_not_served |= *input.phase() == Phase::NotServed;
            all.any_served |= input.was_served();
            if let Phase::Failed(_) = input.phase() {
                all.first_failed.get_or_insert(number);
            }
        }
        all
    }
}

/// A resource that was removed has no objects. One that was never there may be misspelt.
pub fn is_listed(input: &Input, was_ever_served: bool) -> bool {
    input.is_listed() && (input.was_served() || was_ever_served)
}
