//! Turns an IP block with holes into plain ranges. The client does so for agents, and ksr does so to count the ranges.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

/// Returns the fewest sorted ranges that cover `cidr` without `except`, or `None` if any of them cannot be parsed.
pub fn subtract(cidr: &str, except: &[String]) -> Option<impl Iterator<Item = IpNet> + use<>> {
    let block: IpNet = cidr.parse().ok()?;
    let mut holes = except.iter().map(|hole| hole.parse::<IpNet>().ok()).collect::<Option<Vec<_>>>()?;
    holes.retain(|hole| block.contains(hole) || hole.contains(&block));
    holes.sort_by_key(IpNet::network);

    let (first, last) = bounds(block);
    let mut gaps = Vec::new();
    // This is `None` once a hole has reached the highest address.
    let mut next = Some(first);
    for (hole_first, hole_last) in holes.into_iter().map(bounds) {
        let Some(start) = next else { break };
        if hole_first > start {
            gaps.push((start, hole_first - 1));
        }
        next = hole_last.checked_add(1).map(|after| after.max(start));
    }
    gaps.extend(next.filter(|start| *start <= last).map(|start| (start, last)));
    Some(gaps.into_iter().flat_map(move |(first, last)| match block {
        IpNet::V4(_) => {
            IpSubnets::V4(Ipv4Subnets::new(Ipv4Addr::from_bits(first as u32), Ipv4Addr::from_bits(last as u32), 0))
        }
        IpNet::V6(_) => IpSubnets::V6(Ipv6Subnets::new(Ipv6Addr::from_bits(first), Ipv6Addr::from_bits(last), 0)),
    }))
}

fn bounds(range: IpNet) -> (u128, u128) {
    match range {
        IpNet::V4(range) => (range.network().to_bits().into(), range.broadcast().to_bits().into()),
        IpNet::V6(range) => (range.network().to_bits(), range.broadcast().to_bits()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn the_ranges_hold_exactly_the_addresses_of_the_block_that_are_in_no_hole() {
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (stem, bits) = random.choice([("0.0.0.", 32), ("255.255.255.", 32), ("::0.0.0.", 128)]).unwrap();
            let stem = if bits == 128 && random.bool() { "ffff:ffff:ffff:ffff:ffff:ffff:255.255.255." } else { stem };
            let mut range = || {
                let length = if random.u8(..12) == 0 { 0 } else { bits - random.u8(..9) };
                format!("{stem}{}/{length}", random.u8(..))
            };
            let cidr = range();
            let except: Vec<_> = (0..seed % 6).map(|_| range()).collect();
            let ranges: Vec<_> = subtract(&cidr, &except).unwrap().collect();
            assert!(ranges.is_sorted(), "seed {seed}");
            for address in (0..=255).map(|last| format!("{stem}{last}").parse::<IpAddr>().unwrap()) {
                let has = |range: &String| range.parse::<IpNet>().unwrap().contains(&address);
                let expected = usize::from(has(&cidr) && !except.iter().any(has));
                assert_eq!(ranges.iter().filter(|range| range.contains(&address)).count(), expected, "seed {seed}");
            }
        }
    }
}
