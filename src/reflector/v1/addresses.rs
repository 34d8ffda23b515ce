//! Puts IP addresses and CIDR ranges in canonical form, and parses them as Kubernetes does.
//!
//! Kubernetes reads a number with leading zeros as decimal, whereas C reads it as octal. Kubernetes also treats an
//! IPv4-mapped IPv6 address as an IPv4 address.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

/// Returns the canonical form of an address. Text that is not an address is returned unchanged.
pub fn ip(text: impl AsRef<str>) -> String {
    let text = text.as_ref();
    match text.parse::<Ipv4Addr>() {
        // The standard IPv4 parser accepts only the canonical form, so the text needs no change.
        Ok(_) => text.to_owned(),
        Err(_) => parse_address(text).map_or_else(|| text.to_owned(), |address| address.to_string()),
    }
}

/// Returns `None` for text that is not an address.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| parse(text.trim())).map(|address: IpAddr| address.to_canonical())
}

/// Returns the canonical form of a range, with its host bits cleared. Text that is not a range is returned unchanged.
pub fn cidr(text: impl AsRef<str>) -> String {
    let text = text.as_ref();
    parse_cidr(text.trim()).map_or_else(|| text.to_owned(), |(network, length)| format!("{network}/{length}"))
}

fn parse(text: &str) -> Option<IpAddr> {
    let mut plain = String::with_capacity(text.len());
    for mut part in text.split_inclusive(['.', ':']) {
        while part.starts_with('0') && part[1..].starts_with(|next: char| next.is_ascii_hexdigit()) {
            part = &part[1..];
        }
        plain.push_str(part);
    }
    plain.parse().ok()
}

fn parse_cidr(text: &str) -> Option<(IpAddr, u8)> {
    let (address, length) = text.split_once('/').filter(|(_, length)| !length.starts_with('+'))?;
    let range = IpNet::new(parse(address)?, length.parse().ok()?).ok()?;
    let network = range.network().to_canonical();
    let is_mapped = network != range.network();
    Some((network, if is_mapped { range.prefix_len() - 96 } else { range.prefix_len() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_ranges_read_as_in_kubernetes() {
        for (written, meant) in [
            ("10.96.020.030", "10.96.20.30"),
            ("000.0.00.0001", "0.0.0.1"),
            ("::ffff:10.01.2.3", "10.1.2.3"),
            ("::FFFF:a01:203", "10.1.2.3"),
            ("FD00:0:0:0:00001:0:0:0A0", "fd00::1:0:0:a0"),
            ("", ""),
            ("10.0.0.256", "10.0.0.256"),
            ("0é.example", "0é.example"),
        ] {
            assert_eq!(ip(written), meant);
        }
        for (written, meant) in [
            (" 010.1.2.3/08 ", "10.0.0.0/8"),
            ("1.2.3.4/0", "0.0.0.0/0"),
            ("1.2.3.4/32", "1.2.3.4/32"),
            ("::ffff:10.1.2.3/120", "10.1.2.0/24"),
            ("::ffff:10.1.2.3/64", "::/64"),
            ("FD00:00::1/64", "fd00::/64"),
            ("1.2.3.4/33", "1.2.3.4/33"),
        ] {
            assert_eq!(cidr(written), meant);
        }
    }
}
