//! Converts Services to the contiv schema.

use super::define::{ContivMessage, Lost, annotations, every_object};
use crate::messages::contiv::Service;
use crate::messages::contiv::service::{Port, TargetPort, target_port::Type};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::{affinity_seconds, part};
use crate::source::slim;

pub fn reflector() -> Reflector {
    let columns = &[("TYPE", "service_type"), ("CLUSTER-IP", "cluster_ip"), ("PORTS", "port.port")];
    every_object("k8s/service/", service, columns)
}

impl ContivMessage for Service {}

fn service(service: &slim::Service, metadata: &slim::Metadata, _: &mut Lost) -> Result<Service, String> {
    let spec = part(&service.spec).into_owned();
    let status = part(&service.status);
    Ok(Service {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        session_affinity_timeout: affinity_seconds(&spec),
        port: spec.ports.into_iter().map(port).collect(),
        selector: spec.selector,
        cluster_ip: spec.cluster_ip,
        service_type: spec.r#type,
        external_ips: spec.external_ips,
        lb_ingress_ips: part(&status.load_balancer).ingress.iter().map(|ingress| ingress.ip.clone()).collect(),
        session_affinity: spec.session_affinity,
        loadbalancer_ip: spec.load_balancer_ip,
        loadbalancer_source_ranges: spec.load_balancer_source_ranges,
        external_traffic_policy: spec.external_traffic_policy,
        health_check_node_port: spec.health_check_node_port,
        annotations: annotations(metadata),
    })
}

fn port(port: slim::service::Port) -> Port {
    let target = port.target_port.unwrap_or_default();
    let target = match target.name() {
        Some(name) => TargetPort { r#type: Type::String.into(), string_val: name.clone(), int_val: 0 },
        None => TargetPort { int_val: target.int_val, ..TargetPort::default() },
    };
    Port {
        name: port.name,
        protocol: port.protocol,
        port: port.port,
        target_port: Some(target),
        node_port: port.node_port,
    }
}
