//! The inputs of all reflectors. Those that want the same objects share one.

use std::collections::HashMap;
use std::rc::Rc;

use crate::reflector::Reflector;
use crate::source::{Input, Selection};

/// Each list is indexed by an input's number. Only the states change after the start.
#[derive(Default)]
pub struct Inputs {
    pub selections: Vec<Selection>,
    pub states: Vec<Input>,
    pub readers: Vec<Vec<Reader>>,
}

#[derive(Clone, Copy)]
pub struct Reader {
    pub reconciler: usize,
    /// Which of that reflector's resources the input is of.
    pub resource: usize,
}

impl Inputs {
    pub fn new(reflectors: &[Rc<Reflector>]) -> Self {
        let (mut inputs, mut numbers) = (Self::default(), HashMap::new());
        for (reconciler, reflector) in reflectors.iter().enumerate() {
            for (resource, wanted) in reflector.resources.iter().enumerate() {
                for (place, scope) in wanted.scopes.iter().enumerate() {
                    let selection =
                        Selection { target: wanted.target.clone(), scope: scope.clone(), is_first: place == 0 };
                    let number = *numbers.entry(selection.clone()).or_insert_with(|| inputs.add(selection));
                    inputs.readers[number].push(Reader { reconciler, resource });
                }
            }
        }
        inputs
    }

    /// The numbers of the inputs that one resource of one reflector has.
    pub fn read_by(&self, reconciler: usize, resource: usize) -> Vec<usize> {
        let is_it = |reader: &Reader| (reader.reconciler, reader.resource) == (reconciler, resource);
        (0..self.readers.len()).filter(|number| self.readers[*number].iter().any(is_it)).collect()
    }

    fn add(&mut self, selection: Selection) -> usize {
        self.selections.push(selection);
        self.states.push(Input::default());
        self.readers.push(Vec::new());
        self.selections.len() - 1
    }
}

pub fn input_count(reflectors: &[Rc<Reflector>]) -> usize {
    Inputs::new(reflectors).selections.len()
}
