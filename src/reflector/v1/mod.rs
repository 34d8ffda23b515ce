//! ksr's own schema. The comments in `proto/ksr/v1/` say what each field means.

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
    kinds::reflectors(settings).into_iter().chain(firewall::reflectors(settings)).collect()
}
