//! Holds the inputs of all reflectors. Reflectors that want the same objects share one input, unless they have expressions.

use std::collections::HashMap;
use std::rc::Rc;

use super::ids::{InputId, ReflectorId};
use crate::reflector::Reflector;
use crate::source::{Input, Selection};

/// Each list is indexed by [`InputId`]. Only the states change after the start.
#[derive(Default)]
pub struct Inputs {
    pub selections: Vec<Selection>,
    pub states: Vec<Input>,
    pub subscribers: Vec<Vec<Subscriber>>,
}

/// A reflector that reads an input.
#[derive(Clone, Copy, PartialEq)]
pub struct Subscriber {
    pub reflector: ReflectorId,
    /// This is the position of the input's resource among that reflector's resources.
    pub resource: usize,
}

impl Inputs {
    pub fn new(reflectors: &[Rc<Reflector>]) -> Self {
        let mut inputs = Self::default();
        let mut ids = HashMap::new();
        for (number, reflector) in reflectors.iter().enumerate() {
            for (resource, wanted) in reflector.reads.resources.iter().enumerate() {
                for (place, scope) in wanted.scopes.iter().enumerate() {
                    let target = wanted.target.clone();
                    let owner = wanted.transform.as_ref().and_then(|transform| transform.input_owner());
                    let selection = Selection { target, scope: scope.clone(), is_first: place == 0, owner };
                    let id = *ids.entry(selection.clone()).or_insert_with(|| inputs.add(selection));
                    inputs.subscribers[id].push(Subscriber { reflector: ReflectorId(number), resource });
                }
            }
        }
        inputs
    }

    pub fn ids(&self) -> impl Iterator<Item = InputId> + use<> {
        (0..self.selections.len()).map(InputId)
    }

    /// Returns the inputs that one resource of one reflector has.
    pub fn read_by(&self, reflector: ReflectorId, resource: usize) -> Vec<InputId> {
        self.ids().filter(|id| self.subscribers[*id].contains(&Subscriber { reflector, resource })).collect()
    }

    fn add(&mut self, selection: Selection) -> InputId {
        self.selections.push(selection);
        self.states.push(Input::default());
        self.subscribers.push(Vec::new());
        InputId(self.selections.len() - 1)
    }
}

pub fn input_count(reflectors: &[Rc<Reflector>]) -> usize {
    Inputs::new(reflectors).selections.len()
}
