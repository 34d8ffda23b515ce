//! The kinds that can be watched.

use crate::messages::{decode, v1};

/// A kind of the `v1` schema.
pub trait Resource: prost::Message + Default + PartialEq + serde::de::DeserializeOwned + sealed::Sealed {
    /// Its folder in the key space.
    const PLURAL: &str;

    /// Always present on an object that the client gives.
    fn metadata(&self) -> Option<&v1::Metadata>;
}

/// A kind whose objects are in namespaces.
pub trait Namespaced: Resource {}

mod sealed {
    pub trait Sealed: std::fmt::Debug + 'static {}
}

/// `id` is `namespace/name`, or `name`.
pub fn decode_object<R: Resource>(id: &str, value: Vec<u8>) -> Result<R, String> {
    let object: R = decode(&value)?;
    // Junk often parses as a message with nothing in it.
    if object.metadata().is_none_or(|metadata| id.rsplit('/').next() != Some(&metadata.name)) {
        return Err("it is not the object that its key names".to_owned());
    }
    Ok(object)
}

macro_rules! resources {
    ($($kind:ident $plural:literal $($namespaced:ident)?,)*) => {$(
        impl sealed::Sealed for v1::$kind {}
        impl Resource for v1::$kind {
            const PLURAL: &str = $plural;

            fn metadata(&self) -> Option<&v1::Metadata> {
                self.metadata.as_ref()
            }
        }
        $(impl $namespaced for v1::$kind {})?
    )*};
}

resources! {
    Namespace "namespaces",
    Node "nodes",
    ServiceCidr "servicecidrs",
    Pod "pods" Namespaced,
    Service "services" Namespaced,
    EndpointSlice "endpointslices" Namespaced,
    Endpoints "endpoints" Namespaced,
    NetworkPolicy "networkpolicies" Namespaced,
}
