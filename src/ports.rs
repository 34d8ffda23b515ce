//! Implements the sets of ports with which the firewall's verdicts are explained.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::PortRange;

const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
const ALL: (u32, u32) = (1, 65535);

/// `Ports` maps each protocol that has any ports to its sorted and merged ranges. A range includes both of its ends.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Ports(BTreeMap<&'static str, Vec<(u32, u32)>>);

impl std::str::FromStr for Ports {
    type Err = String;

    /// Accepts a protocol and a port in either order. The defaults are TCP and all ports.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut protocol = None;
        let mut port = None;
        for part in text.split('/') {
            let known = PROTOCOLS.into_iter().find(|each| each.short_name().eq_ignore_ascii_case(part));
            match (known, part.parse::<u16>()) {
                (Some(_), _) if protocol.is_none() => protocol = known,
                (_, Ok(number)) if number > 0 && port.is_none() => port = Some(u32::from(number)),
                _ => return Err("write TCP, UDP or SCTP, and a port from 1 to 65535, such as TCP/80".to_owned()),
            }
        }
        let range = port.map_or(ALL, |port| (port, port));
        Ok(Self::merged([(protocol.unwrap_or(Protocol::Tcp).short_name(), range)]))
    }
}

impl From<&[PortRange]> for Ports {
    fn from(ranges: &[PortRange]) -> Self {
        Self::merged(ranges.iter().map(|range| (range.protocol().short_name(), (range.first, range.last))))
    }
}

impl Ports {
    pub fn all() -> Self {
        Self::merged(PROTOCOLS.map(|protocol| (protocol.short_name(), ALL)))
    }

    pub fn to_ranges(&self) -> Vec<PortRange> {
        let number = |name| PROTOCOLS.into_iter().find(|each| each.short_name() == name).unwrap_or_default().into();
        self.ranges().map(|(protocol, (first, last))| PortRange { protocol: number(protocol), first, last }).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        *self = Self::merged(self.ranges().chain(other.ranges()));
    }

    pub fn common_with(&self, other: &Self) -> Self {
        let mut common = Vec::new();
        for (protocol, (first, last)) in self.ranges() {
            let theirs = other.0.get(protocol).into_iter().flatten();
            common.extend(theirs.map(|range| (protocol, (first.max(range.0), last.min(range.1)))));
        }
        Self::merged(common)
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut gaps = Vec::new();
        for protocol in self.0.keys() {
            let mut next = ALL.0;
            for (first, last) in other.0.get(protocol).into_iter().flatten() {
                gaps.push((*protocol, (std::mem::replace(&mut next, last + 1), first.saturating_sub(1))));
            }
            gaps.push((*protocol, (next, ALL.1)));
        }
        self.common_with(&Self::merged(gaps))
    }

    fn ranges(&self) -> impl Iterator<Item = (&'static str, (u32, u32))> {
        self.0.iter().flat_map(|(protocol, ranges)| ranges.iter().map(|range| (*protocol, *range)))
    }

    /// A range that ends before it starts is empty.
    fn merged(ranges: impl IntoIterator<Item = (&'static str, (u32, u32))>) -> Self {
        let mut sorted: Vec<_> = ranges.into_iter().filter(|(_, (first, last))| first <= last).collect();
        sorted.sort_unstable();
        let mut ports = Self::default();
        for (protocol, (first, last)) in sorted {
            let ranges = ports.0.entry(protocol).or_default();
            match ranges.last_mut() {
                Some((_, end)) if first <= *end + 1 => *end = last.max(*end),
                _ => ranges.push((first, last)),
            }
        }
        ports
    }
}

/// The text looks like `TCP 80,8000-8100; UDP all`.
impl fmt::Display for Ports {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let range = |range: &(u32, u32)| match *range {
            ALL => "all".to_owned(),
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        let list = |ranges: &[(u32, u32)]| ranges.iter().map(range).collect::<Vec<_>>().join(",");
        let parts: Vec<_> = self.0.iter().map(|(protocol, ranges)| format!("{protocol} {}", list(ranges))).collect();
        out.write_str(&parts.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_merge_meet_and_leave_gaps() {
        let ports =
            Ports::merged([("TCP", (81, 90)), ("TCP", (80, 80)), ("TCP", (85, 86)), ("TCP", (443, 443)), ("UDP", ALL)]);
        assert_eq!(ports.to_string(), "TCP 80-90,443; UDP all");
        assert_eq!(Ports::all().without(&ports).to_string(), "SCTP all; TCP 1-79,91-442,444-65535");
        let asked = |text: &str| text.parse().map(|asked: Ports| asked.common_with(&ports).to_string());
        for (text, common) in
            [("TCP/85", "TCP 85"), ("85/tcp", "TCP 85"), ("85", "TCP 85"), ("udp", "UDP all"), ("91", "")]
        {
            assert_eq!(asked(text).unwrap(), common);
        }
        assert!(["", "TCP/0", "TCP/65536", "ICMP", "TCP/UDP", "80/81"].iter().all(|text| asked(text).is_err()));
    }
}
