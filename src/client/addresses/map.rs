//! A map by address, whose clones share their contents. A cluster's addresses lie close together, so neighbours share
//! one entry of the tree and one allocation.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use imbl::OrdMap;

const BLOCK_SIZE: u128 = u64::BITS as u128;

#[derive(Clone, Debug)]
pub struct AddressMap<T> {
    /// The key is the number of the block.
    blocks: OrdMap<u128, Block<T>>,
}

#[derive(Clone, Debug)]
struct Block<T> {
    /// This has a bit for each address of the block that has a value.
    present: u64,
    /// The values are in the order of those bits.
    values: Arc<[T]>,
}

impl<T: Clone> AddressMap<T> {
    pub fn new() -> Self {
        Self { blocks: OrdMap::new() }
    }

    pub fn get(&self, address: IpAddr) -> Option<&T> {
        let (number, bit) = locate(address);
        let block = self.blocks.get(&number).filter(|block| block.present & bit != 0)?;
        Some(&block.values[count_below(block.present, bit)])
    }

    /// Replaces the value of an address. `None` removes it.
    pub fn set(&mut self, address: IpAddr, value: Option<T>) {
        let (number, bit) = locate(address);
        let (present, values) = self.blocks.get(&number).map_or((0, &[][..]), |block| (block.present, &block.values));
        let start = count_below(present, bit);
        let end = start + usize::from(present & bit != 0);
        let present = if value.is_some() { present | bit } else { present & !bit };
        let values = values[..start].iter().cloned().chain(value).chain(values[end..].iter().cloned()).collect();
        match present {
            0 => self.blocks.remove(&number),
            _ => self.blocks.insert(number, Block { present, values }),
        };
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.blocks.iter().flat_map(|(number, block)| {
            let offsets = (0..BLOCK_SIZE).filter(|offset| block.present & (1 << offset) != 0);
            offsets.map(move |offset| Ipv6Addr::from_bits(number * BLOCK_SIZE + offset).to_canonical())
        })
    }
}

/// Returns the number of an address's block, and its bit there. An IPv4 address is the same as its IPv4-mapped form,
/// which a dual-stack socket reports.
fn locate(address: IpAddr) -> (u128, u64) {
    let bits = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    };
    (bits / BLOCK_SIZE, 1 << (bits % BLOCK_SIZE))
}

fn count_below(present: u64, bit: u64) -> usize {
    (present & (bit - 1)).count_ones() as usize
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn it_and_its_clones_hold_what_plain_maps_hold() {
        let v4 = (0..=130).map(|last| IpAddr::from(Ipv4Addr::new(10, 0, 0, last)));
        let v6 = [0, 63, 64, u128::MAX].map(|bits| IpAddr::from(Ipv6Addr::from_bits(bits)));
        let all = Vec::from_iter(v4.chain(v6));
        let mut random = fastrand::Rng::with_seed(1);
        let mut map = AddressMap::new();
        let mut plain = BTreeMap::new();
        let mut clones = Vec::new();
        // The blocks fill up, are half full, and end empty.
        for share in [1.0, 0.5, 0.0] {
            for step in 0..2000 {
                let address = *random.choice(&all).unwrap();
                let value = (random.f64() < share).then_some(step);
                map.set(address, value);
                match value {
                    Some(value) => plain.insert(address, value),
                    None => plain.remove(&address),
                };
                clones.extend((step % 100 == 0).then(|| (map.clone(), plain.clone())));
            }
        }
        assert!(map.blocks.is_empty());
        for (map, plain) in clones {
            assert!(all.iter().all(|address| map.get(*address) == plain.get(address)));
            assert_eq!(BTreeMap::from_iter(map.addresses().map(|each| (each, *map.get(each).unwrap()))), plain);
        }
    }
}
