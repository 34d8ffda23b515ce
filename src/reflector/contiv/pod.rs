//! Converts Pods to the contiv schema.

use super::define::{ContivMessage, Lost, annotations, every_object, labels, protocol};
use crate::messages::contiv::pod::{Container, Port};
use crate::messages::contiv::{Label, Pod};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::source::slim;

pub fn reflector() -> Reflector {
    let columns = &[("IP", "ip_address"), ("HOST-IP", "host_ip_address")];
    every_object("k8s/pod/", pod, columns).with_wide_columns(&[("LABELS", "label")])
}

impl ContivMessage for Pod {
    fn labels(&mut self) -> &mut [Label] {
        &mut self.label
    }
}

fn pod(pod: &slim::Pod, metadata: &slim::Metadata, lost: &mut Lost) -> Result<Pod, String> {
    let status = part(&pod.status);
    Ok(Pod {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        label: labels(&metadata.labels),
        ip_address: status.pod_ip.clone(),
        host_ip_address: status.host_ip.clone(),
        container: part(&pod.spec).containers.iter().map(|each| container(each, lost)).collect(),
        annotations: annotations(metadata),
        labels: metadata.labels.clone(),
    })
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
