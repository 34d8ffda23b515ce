//! Names the labels that Kubernetes gives a meaning.

/// A node has this label.
pub const ZONE: &str = "topology.kubernetes.io/zone";
/// An endpoint slice has this label.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
