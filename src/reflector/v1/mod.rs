//! ksr's own schema. The comments in `proto/ksr/v1/` say what each field means.

mod addresses;
mod define;
mod kinds;
mod values;

pub use kinds::reflectors;
