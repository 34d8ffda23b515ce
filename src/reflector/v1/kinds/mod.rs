//! Lists the built-in kinds of the v1 schema. Each kind has one file, which says where the API server serves the kind
//! and how ksr stores it.

use crate::config::Settings;
use crate::reflector::definition::Reflector;

/// Implements `Slim` for a slim type, given the `BuiltIn` that says where the API server serves it.
macro_rules! impl_slim {
    ($kind:ty, $resource:expr) => {
        impl crate::source::Slim for $kind {
            const RESOURCE: &BuiltIn = &$resource;

            fn metadata(&self) -> Option<&slim::Metadata> {
                self.metadata.as_ref()
            }
        }
    };
}

macro_rules! kinds {
    ($($kind:ident,)*) => {
        $(mod $kind;)*

        pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
            [$($kind::reflectors(settings)),*].into_iter().flatten().collect()
        }
    };
}

kinds! {
    namespace,
    node,
    pod,
    service,
    endpoint_slice,
    endpoints,
    network_policy,
    service_cidr,
}

pub use network_policy::policy as convert_policy;
pub use node::node as convert_node;
pub use pod::pod as convert_pod;
