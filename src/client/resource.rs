//! The kinds that the client can watch, and how their objects are decoded.

use crate::messages::{decode, v1};

/// Every kind of the `v1` schema implements this trait.
pub trait Resource: prost::Message + Default + PartialEq + serde::de::DeserializeOwned + sealed::Sealed {
    /// The kind's keys are in the folder of this name.
    const PLURAL: &str;

    /// Returns the metadata, which is always present on an object that comes from the client.
    fn metadata(&self) -> Option<&v1::Metadata>;
}

/// This trait marks the kinds whose objects are in namespaces.
pub trait Namespaced: Resource {}

mod sealed {
    pub trait Sealed: std::fmt::Debug + 'static {
        const IS_NAMESPACED: bool;
    }
}

/// Decodes an object and checks its name against `id`, which is `namespace/name` or `name`.
pub fn decode_object<R: Resource>(id: &str, value: Vec<u8>) -> Result<R, String> {
    let object: R = decode(&value)?;
    // Arbitrary bytes often parse as an empty message.
    if object.metadata().is_none_or(|metadata| id.rsplit('/').next() != Some(&metadata.name)) {
        return Err("it is not the object that its key names".to_owned());
    }
    Ok(object)
}

macro_rules! resources {
    ($($kind:ident $plural:literal $($namespaced:ident)?,)*) => {$(
        impl sealed::Sealed for v1::$kind {
            const IS_NAMESPACED: bool = !stringify!($($namespaced)?).is_empty();
        }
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
