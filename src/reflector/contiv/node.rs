//! Converts Nodes to the contiv schema.

use super::define::{ContivMessage, Lost, every_object};
use super::node_cleanup;
use crate::messages::contiv::Node;
use crate::messages::contiv::node::{Address, Info, address::Type};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::source::slim;

pub fn reflector() -> Reflector {
    let columns = &[("POD-CIDR", "pod_CIDR"), ("ADDRESSES", "addresses.address")];
    let mut reflector = every_object(node_cleanup::FOLDER, node, columns);
    reflector.storage.hooks.before_delete = Some(node_cleanup::HOOK);
    reflector
}

impl ContivMessage for Node {}

fn node(node: &slim::Node, metadata: &slim::Metadata, _: &mut Lost) -> Result<Node, String> {
    let spec = part(&node.spec);
    let status = part(&node.status);
    let info = part(&status.node_info).into_owned();
    Ok(Node {
        name: metadata.name.clone(),
        pod_cidr: spec.pod_cidr.clone(),
        provider_id: spec.provider_id.clone(),
        addresses: status.addresses.iter().filter_map(address).collect(),
        node_info: Some(Info {
            machine_id: info.machine_id,
            system_uuid: info.system_uuid,
            boot_id: info.boot_id,
            kernel_version: info.kernel_version,
            os_image: info.os_image,
            container_runtime_version: info.container_runtime_version,
            kubelet_version: info.kubelet_version,
            kube_proxy_version: info.kube_proxy_version,
            operating_system: info.operating_system,
            architecture: info.architecture,
        }),
    })
}

fn address(address: &slim::node::Address) -> Option<Address> {
    let kind = match address.r#type.as_str() {
        "Hostname" => Type::NodeHostName,
        "ExternalIP" => Type::NodeExternalIp,
        "InternalIP" => Type::NodeInternalIp,
        "ExternalDNS" => Type::NodeExternalDns,
        "InternalDNS" => Type::NodeInternalDns,
        _ => return None,
    };
    Some(Address { r#type: kind.into(), address: address.address.clone() })
}
