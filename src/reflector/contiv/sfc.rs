//! Stores the node of each pod that belongs to a service function chain (SFC), for Contiv-VPP's SFC controller.

use super::define::{Kind, Lost};
use crate::keyspace::Layout;
use crate::messages::contiv::Sfc;
use crate::reflector::definition::Columns;
use crate::reflector::fields::part;
use crate::source::slim;

/// Reflects the pods that have the label `sfc=true`.
pub struct SfcPods;

impl Kind for SfcPods {
    type Object = slim::Pod;
    type Message = Sfc;
    const NAME: &str = "sfc-pods";
    const FOLDER: &str = "sfc-controller/v2/status/network-pod-to-node-map/";
    const LAYOUT: Layout = Layout::Sfc;
    const COLUMNS: Columns = &[("NODE", "node")];
    const NO_KEY: &str = "it does not have the label sfc=true";

    fn convert(pod: &slim::Pod, metadata: &slim::Metadata, _: &mut Lost) -> Result<Option<Sfc>, String> {
        let in_chain = metadata.labels.get("sfc").is_some_and(|value| value == "true");
        Ok(in_chain.then(|| Sfc { pod: metadata.name.clone(), node: part(&pod.spec).node_name.clone() }))
    }
}
