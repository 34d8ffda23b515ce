//! Converts Pods to the contiv schema.

use super::define::{Kind, Lost, annotations, labels, protocol};
use crate::messages::contiv::pod::{Container, Port};
use crate::messages::contiv::{Label, Pod};
use crate::reflector::definition::Columns;
use crate::reflector::fields::part;
use crate::source::slim;

pub struct Pods;

impl Kind for Pods {
    type Object = slim::Pod;
    type Message = Pod;
    const FOLDER: &str = "k8s/pod/";
    const COLUMNS: Columns = &[("IP", "ip_address"), ("HOST-IP", "host_ip_address")];
    const WIDE_COLUMNS: Columns = &[("LABELS", "label")];

    fn convert(pod: &slim::Pod, metadata: &slim::Metadata, lost: &mut Lost) -> Result<Option<Pod>, String> {
        let status = part(&pod.status);
        Ok(Some(Pod {
            name: metadata.name.clone(),
            namespace: metadata.namespace.clone(),
            label: labels(&metadata.labels),
            ip_address: status.pod_ip.clone(),
            host_ip_address: status.host_ip.clone(),
            container: part(&pod.spec).containers.iter().map(|each| container(each, lost)).collect(),
            annotations: annotations(metadata),
            labels: metadata.labels.clone(),
        }))
    }

    fn labels(pod: &mut Pod) -> &mut [Label] {
        &mut pod.label
    }
}

fn container(container: &slim::pod::Container, lost: &mut Lost) -> Container {
    let ports = container.ports.iter().map(|port| Port {
        name: port.name.clone(),
        host_port: port.host_port,
        container_port: port.container_port,
        protocol: protocol(&port.protocol, lost),
        host_ip_address: port.host_ip.clone(),
    });
    Container { name: container.name.clone(), port: ports.collect() }
}
