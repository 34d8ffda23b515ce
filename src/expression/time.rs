//! Parses and formats timestamps and durations, in the forms that Go reads and writes.

use chrono::{DateTime, FixedOffset, SecondsFormat, Timelike};

use super::budget::{Fault, Outcome};

pub type Timestamp = DateTime<FixedOffset>;

pub const SECOND: i64 = 1_000_000_000;
/// These Unix times cover the years 1 to 9999.
const UNIX_TIMES: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;

pub fn parse_timestamp(text: &str) -> Outcome<Timestamp> {
    // chrono also accepts a space, lower case, a Unicode minus and a leap second. CEL does not.
    let is_strict = text.bytes().all(|byte| byte.is_ascii_digit() || b"TZ:.+-".contains(&byte));
    match DateTime::parse_from_rfc3339(text) {
        Ok(time) if is_strict && i64::from(time.nanosecond()) < SECOND && UNIX_TIMES.contains(&time.timestamp()) => {
            Ok(time)
        }
        _ => Err(Fault::new(format_args!("timestamp needs text such as 2026-01-02T03:04:05Z, and got {text:?}"))),
    }
}

/// CEL's zero timestamp is the start of the year 1.
pub fn is_zero(time: &Timestamp) -> bool {
    time.timestamp() == *UNIX_TIMES.start() && time.nanosecond() == 0
}

/// The text keeps the timestamp's offset, and its fraction has no trailing zeros.
pub fn format_timestamp(time: &Timestamp) -> String {
    let text = time.to_rfc3339_opts(SecondsFormat::Nanos, true);
    let (seconds, rest) = text.split_once('.').unwrap_or((&text, ""));
    let (fraction, offset) = split_digits(rest);
    match fraction.trim_end_matches('0') {
        "" => format!("{seconds}{offset}"),
        fraction => format!("{seconds}.{fraction}{offset}"),
    }
}

/// Returns the duration in nanoseconds.
pub fn parse_duration(text: &str) -> Outcome<i64> {
    let (sign, terms) = match text.strip_prefix('-') {
        Some(terms) => (-1, terms),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let nanoseconds = sum_terms(terms).and_then(|sum| i64::try_from(sign * sum).ok());
    nanoseconds.ok_or_else(|| {
        Fault::new(format_args!("duration needs text such as 1h30m or 250ms, within 292 years, and got {text:?}"))
    })
}

/// Returns the sum of a duration's terms in nanoseconds. Each term is a number and a unit.
fn sum_terms(mut rest: &str) -> Option<i128> {
    if rest == "0" {
        return Some(0);
    }
    let mut sum: i128 = 0;
    loop {
        let (whole, after_whole) = split_digits(rest);
        let (fraction, after_number) = after_whole.strip_prefix('.').map_or(("", after_whole), split_digits);
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let unit_end = after_number.find(|char: char| char.is_ascii_digit() || char == '.');
        let (unit, after_unit) = after_number.split_at(unit_end.unwrap_or(after_number.len()));
        let unit = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3600 * SECOND,
            _ => return None,
        };
        let whole = if whole.is_empty() { 0 } else { whole.parse::<u64>().ok()? };
        sum = sum.checked_add(i128::from(whole) * i128::from(unit) + part_of(unit, fraction))?;
        if after_unit.is_empty() {
            return Some(sum);
        }
        rest = after_unit;
    }
}

/// Returns a fraction of `unit`, where `fraction` is the digits after the decimal point. The result is rounded as in
/// Go, because another method can differ by a nanosecond.
fn part_of(unit: i64, fraction: &str) -> i128 {
    let mut numerator = 0_i64;
    let mut denominator = 1.0;
    for digit in fraction.bytes() {
        let Some(longer) = numerator.checked_mul(10).and_then(|tens| tens.checked_add(i64::from(digit - b'0'))) else {
            break;
        };
        numerator = longer;
        denominator *= 10.0;
    }
    (numerator as f64 * (unit as f64 / denominator)) as i128
}

pub fn format_duration(nanoseconds: i64) -> String {
    format!("{}s", in_units(nanoseconds, SECOND))
}

/// Converts a duration to a number of units. `unit` is also in nanoseconds.
pub fn in_units(nanoseconds: i64, unit: i64) -> f64 {
    (nanoseconds / unit) as f64 + (nanoseconds % unit) as f64 / unit as f64
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.find(|char: char| !char.is_ascii_digit()).unwrap_or(text.len()))
}
