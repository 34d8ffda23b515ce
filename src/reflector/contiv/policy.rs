//! Converts NetworkPolicies to the contiv schema.

use super::define::{ContivMessage, Lost, every_object, labels, protocol};
use crate::messages::contiv::policy::{
    EgressRule, Expression, IngressRule, IpBlock, Peer, Port, PortId, Selector, Type, expression::Operator, port_id,
};
use crate::messages::contiv::{Label, Policy};
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::source::slim::{self, network_policy as source};

pub fn reflector() -> Reflector {
    every_object("k8s/policy/", policy, &[("TYPE", "policy_type")]).with_wide_columns(&[("LABELS", "label")])
}

impl ContivMessage for Policy {
    fn labels(&mut self) -> &mut [Label] {
        &mut self.label
    }
}

fn policy(policy: &slim::NetworkPolicy, metadata: &slim::Metadata, lost: &mut Lost) -> Result<Policy, String> {
    let spec = part(&policy.spec);
    let has = |direction| spec.policy_types.iter().any(|each| each == direction);
    let policy_type = match (has("Ingress"), has("Egress")) {
        (false, false) => Type::Default,
        (true, false) => Type::Ingress,
        (false, true) => Type::Egress,
        (true, true) => Type::IngressAndEgress,
    };
    let mut message = Policy {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        label: labels(&metadata.labels),
        pods: Some(selector(&part(&spec.pod_selector))?),
        policy_type: policy_type.into(),
        ..Policy::default()
    };
    for rule in &spec.ingress {
        message.ingress_rule.push(IngressRule { port: ports(&rule.ports, lost), from: peers(&rule.from, lost)? });
    }
    for rule in &spec.egress {
        message.egress_rule.push(EgressRule { port: ports(&rule.ports, lost), to: peers(&rule.to, lost)? });
    }
    Ok(message)
}

fn selector(selector: &source::Selector) -> Result<Selector, String> {
    let expressions = selector.match_expressions.iter().map(|requirement| {
        let operator = match requirement.operator.as_str() {
            "In" => Operator::In,
            "NotIn" => Operator::NotIn,
            "Exists" => Operator::Exists,
            "DoesNotExist" => Operator::DoesNotExist,
            // An unknown operator is an error, because a guess could allow traffic that the policy denies.
            other => return Err(format!("the contiv schema has no selector operator {other:?}")),
        };
        Ok(Expression { key: requirement.key.clone(), operator: operator.into(), value: requirement.values.clone() })
    });
    Ok(Selector {
        match_label: labels(&selector.match_labels),
        match_expression: expressions.collect::<Result<_, _>>()?,
    })
}

fn ports(ports: &[source::Port], lost: &mut Lost) -> Vec<Port> {
    let id = |port: &slim::IntOrString| match port.name() {
        Some(name) => PortId { r#type: port_id::Type::Name.into(), name: name.clone(), number: 0 },
        None => PortId { number: port.int_val, ..PortId::default() },
    };
    if ports.iter().any(|port| port.end_port.is_some()) {
        lost.push("a port range is stored as its first port");
    }
    ports
        .iter()
        .map(|port| Port { port: port.port.as_ref().map(id), protocol: protocol(&port.protocol, lost) })
        .collect()
}

fn peers(peers: &[source::Peer], lost: &mut Lost) -> Result<Vec<Peer>, String> {
    let convert = |peer: &source::Peer| {
        let mut message = Peer::default();
        if let Some(pods) = &peer.pod_selector {
            message.pods = Some(selector(pods)?);
            lost.extend(
                peer.namespace_selector.as_ref().map(|_| "a peer with both selectors loses its namespace selector"),
            );
        } else if let Some(namespaces) = &peer.namespace_selector {
            message.namespaces = Some(selector(namespaces)?);
        } else {
            message.ip_block = peer.ip_block.clone().map(|block| IpBlock { cidr: block.cidr, except: block.except });
        }
        Ok(message)
    };
    peers.iter().map(convert).collect()
}
