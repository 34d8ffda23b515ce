//! The built-in kinds, a file each. A file says where the API server has the kind, and how it is stored.

use crate::config::Settings;
use crate::reflector::definition::Reflector;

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
pub use pod::pod as convert_pod;
