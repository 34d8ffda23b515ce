//! Names the reflectors, the inputs and the folders that the engine's parts pass between them.

use std::ops::{Index, IndexMut};

/// One of the prefixes that a reflector writes in etcd. Each has a ledger of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Folder {
    Markers,
    Owners,
    Objects,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FolderId {
    pub reflector: ReflectorId,
    pub folder: Folder,
}

/// Defines a position in a list, as a type that cannot be mixed up with a position in another list.
macro_rules! position {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub usize);

        impl<T> Index<$name> for Vec<T> {
            type Output = T;

            fn index(&self, id: $name) -> &T {
                &self[id.0]
            }
        }

        impl<T> IndexMut<$name> for Vec<T> {
            fn index_mut(&mut self, id: $name) -> &mut T {
                &mut self[id.0]
            }
        }
    };
}

position!(InputId);
position!(ReflectorId);
