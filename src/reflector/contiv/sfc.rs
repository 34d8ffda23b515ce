//! Stores the node of each pod that belongs to a service function chain (SFC), for Contiv-VPP's SFC controller.

use super::define::{ContivMessage, Lost, some_objects};
use crate::keyspace::Layout;
use crate::messages::contiv::Sfc;
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::source::slim;

/// Reflects the pods that have the label `sfc=true`.
pub fn reflector() -> Reflector {
    let folder = "sfc-controller/v2/status/network-pod-to-node-map/";
    let left_out = |metadata: &slim::Metadata| {
        let in_chain = metadata.labels.get("sfc").is_some_and(|value| value == "true");
        (!in_chain).then_some("it does not have the label sfc=true")
    };
    some_objects("sfc-pods", folder, Layout::Sfc, left_out, sfc, &[("NODE", "node")])
}

impl ContivMessage for Sfc {}

fn sfc(pod: &slim::Pod, metadata: &slim::Metadata, _: &mut Lost) -> Result<Sfc, String> {
    Ok(Sfc { pod: metadata.name.clone(), node: part(&pod.spec).node_name.clone() })
}
