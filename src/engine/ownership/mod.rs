//! A reflector can own its keys in three ways, which have one interface.
//!
//! - `exclusive.rs`: the reflector owns its whole prefix, and needs no record of which object produces a key.
//! - `recorded.rs`: it owns its whole prefix, and keeps an owner record for each key and object.
//! - `shared.rs`: other reflectors write under the same prefix, and the owner records decide who has each key.

mod exclusive;
mod interface;
mod key_claims;
mod recorded;
mod shared;

use std::rc::Rc;

pub use interface::Ownership;
pub use key_claims::Holder;

use crate::reflector::{KeyOrigin, Reflector};

pub fn of(reflector: &Rc<Reflector>) -> Box<dyn Ownership> {
    match &reflector.storage.origin {
        KeyOrigin::ByName | KeyOrigin::Derived => Box::new(exclusive::Exclusive),
        KeyOrigin::Recorded(_) => Box::new(recorded::Recorded::new(reflector.clone())),
        KeyOrigin::Shared(sharer) => Box::new(shared::Shared::new(reflector.clone(), sharer.clone())),
    }
}
