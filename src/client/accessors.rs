//! Helper methods on the `v1` messages, which every agent would otherwise write for itself. The methods that parse
//! addresses skip any text that is not an IP address.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::messages::v1::selector::Operator;
use crate::messages::v1::{
    Node, Pod, Protocol, Selector, Service, address, endpoint_slice, firewall_entry, network_policy,
};

pub(crate) fn addresses<'a>(texts: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = IpAddr> {
    texts.into_iter().filter_map(|text| text.parse().ok())
}

impl Protocol {
    /// Returns the name as Kubernetes writes it, such as `TCP`.
    pub fn short_name(self) -> &'static str {
        self.as_str_name().trim_start_matches("PROTOCOL_")
    }
}

impl address::Kind {
    /// Returns the name in lower case, such as `pod`.
    pub fn short_name(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Service => "service",
            Self::Node => "node",
            Self::Contested => "contested",
            Self::Unrecognized => "unrecognized",
        }
    }
}

impl Selector {
    /// Returns whether the labels satisfy the selector. A requirement with an unknown operator matches nothing.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| {
                let value = labels.get(&requirement.key);
                let is_listed = value.is_some_and(|value| requirement.values.contains(value));
                match requirement.operator() {
                    Operator::In => is_listed,
                    Operator::NotIn => !is_listed,
                    Operator::Exists => value.is_some(),
                    Operator::DoesNotExist => value.is_none(),
                    Operator::Unrecognized => false,
                }
            })
    }
}

impl network_policy::IpBlock {
    /// Returns whether the address is in `cidr` and in none of the `except` ranges. A block that cannot be parsed
    /// contains nothing.
    pub fn contains(&self, address: IpAddr) -> bool {
        let covers = |range: &String| range.parse::<IpNet>().map(|range| range.contains(&address.to_canonical()));
        covers(&self.cidr) == Ok(true) && self.except.iter().all(|hole| covers(hole) == Ok(false))
    }
}

impl Pod {
    /// Returns the parsed addresses in `ips`.
    pub fn ip_addrs(&self) -> impl Iterator<Item = IpAddr> {
        addresses(&self.ips)
    }

    /// Returns the parsed addresses in `host_ips`.
    pub fn host_ip_addrs(&self) -> impl Iterator<Item = IpAddr> {
        addresses(&self.host_ips)
    }
}

impl firewall_entry::Pod {
    /// Returns the parsed addresses in `ips`.
    pub fn ip_addrs(&self) -> impl Iterator<Item = IpAddr> {
        addresses(&self.ips)
    }
}

impl Service {
    /// Returns the parsed addresses in `cluster_ips`.
    pub fn cluster_ip_addrs(&self) -> impl Iterator<Item = IpAddr> {
        addresses(&self.cluster_ips)
    }

    /// Returns the parsed addresses in `external_ips`.
    pub fn external_ip_addrs(&self) -> impl Iterator<Item = IpAddr> {
        addresses(&self.external_ips)
    }
}

impl endpoint_slice::Endpoint {
    /// Returns the first entry of `addresses`, which is the address that traffic should go to.
    pub fn ip_addr(&self) -> Option<IpAddr> {
        self.addresses.first()?.parse().ok()
    }
}

impl Node {
    /// Returns the IP addresses in `addresses`, and skips the host names.
    pub fn ip_addrs(&self) -> impl Iterator<Item = IpAddr> {
        addresses(self.addresses.iter().map(|each| &each.address))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_selector_matches_as_in_kubernetes() {
        let labels = [("app".to_owned(), "web".to_owned())].into();
        let matches = |selector: Value| from_value::<Selector>(selector).unwrap().matches(&labels);
        let test = |key: &str, operator: &str| {
            matches(
                json!({"matchExpressions": [{"key": key, "operator": format!("OPERATOR_{operator}"), "values": ["web"]}]}),
            )
        };
        assert!(matches(json!({})) && matches(json!({"matchLabels": {"app": "web"}})));
        assert!(!matches(json!({"matchLabels": {"app": "web", "tier": ""}})));
        let operators = ["IN", "NOT_IN", "EXISTS", "DOES_NOT_EXIST", "NEW"];
        assert_eq!(operators.map(|operator| test("app", operator)), [true, false, true, false, false]);
        assert_eq!(operators.map(|operator| test("tier", operator)), [false, true, false, true, false]);
    }

    #[test]
    fn a_block_has_holes_and_one_family() {
        let block = |hole: &str| network_policy::IpBlock { cidr: "10.0.0.0/8".into(), except: vec![hole.into()] };
        let addresses =
            ["10.2.0.1", "::ffff:10.2.0.1", "10.1.0.1", "11.0.0.1", "::1"].map(|text| text.parse().unwrap());
        assert_eq!(addresses.map(|address| block("10.1.0.0/16").contains(address)), [true, true, false, false, false]);
        assert!(!block("junk").contains(addresses[0]));
    }

    #[test]
    fn a_node_returns_its_addresses_and_not_its_names() {
        let node: Node = from_value(json!({"addresses": [{"address": "n1"}, {"address": "fd00::1"}]})).unwrap();
        assert_eq!(node.ip_addrs().collect::<Vec<_>>(), ["fd00::1".parse::<IpAddr>().unwrap()]);
    }
}
