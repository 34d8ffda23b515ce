//! ksr's own schema. The comments in `proto/ksr/v1/` say what each field means.

mod address_index;
mod address_owners;
mod addresses;
mod define;
pub mod firewall;
mod kinds;
mod values;

pub use addresses::parse_address;
pub use values::cluster_ips;

use super::definition::Reflector;
use crate::config::Settings;

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let joins = firewall::reflectors(settings).into_iter().chain([address_index::reflector(settings)]);
    kinds::reflectors(settings).into_iter().chain(joins).collect()
}
