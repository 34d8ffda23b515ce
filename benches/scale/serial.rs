//! Handles the serial number that a change puts in a pod's label.

pub const SERIAL_LABEL: &str = "change";
const SERIAL_PREFIX: &str = "serial-";
const SERIAL_DIGITS: usize = 8;

pub fn serial_text(serial: u64) -> String {
    format!("{SERIAL_PREFIX}{serial:0SERIAL_DIGITS$}")
}

pub fn serial_in(value: &[u8]) -> Option<u64> {
    let digits = value.get(serial_offset(value)? + SERIAL_PREFIX.len()..)?.get(..SERIAL_DIGITS)?;
    str::from_utf8(digits).ok()?.parse().ok()
}

pub fn serial_offset(value: &[u8]) -> Option<usize> {
    value.windows(SERIAL_PREFIX.len()).position(|window| window == SERIAL_PREFIX.as_bytes())
}
