//! Implements the type conversions in which the `cel` crate differs from cel-go.

use super::budget::{Budget, Fault, Outcome};
use super::time::{format_duration, format_timestamp, parse_duration, parse_timestamp};
use super::value::Value;

/// Parsing or printing a number or a time costs this many steps.
const CONVERSION_STEPS: usize = 30;
const PARSED_BYTES_PER_STEP: usize = 8;

pub const NAMES: [&str; 7] = ["bool", "double", "duration", "int", "string", "timestamp", "uint"];

/// Applies the conversion `name`. Returns `None` if the library should convert this value instead.
pub fn apply<'a>(name: &str, value: &Value<'a>, budget: &'a Budget) -> Outcome<Option<Value<'a>>> {
    let print = |text: String| budget.spend(CONVERSION_STEPS).and_then(|()| Value::joined(budget, &[&text]));
    let pay_to_parse = |text: &str| budget.spend(CONVERSION_STEPS + text.len() / PARSED_BYTES_PER_STEP);
    Ok(Some(match (name, value, value.text()) {
        ("bool", _, Some("T")) => Value::Bool(true),
        ("bool", _, Some("F")) => Value::Bool(false),
        ("double", _, Some(text)) => Value::Double(pay_to_parse(text).and_then(|()| parse_double(text))?),
        ("duration", _, Some(text)) => Value::Duration(pay_to_parse(text).and_then(|()| parse_duration(text))?),
        ("timestamp", _, Some(text)) => Value::Timestamp(pay_to_parse(text).and_then(|()| parse_timestamp(text))?),
        ("uint", _, Some(text)) if text.starts_with('+') => {
            return Err(Fault::new(format_args!("uint needs digits with no sign, and got {text:?}")));
        }
        ("int", Value::Duration(nanoseconds), _) => Value::Int(*nanoseconds),
        ("string", Value::Double(number), _) => print(format_double(*number))?,
        ("string", Value::Duration(nanoseconds), _) => print(format_duration(*nanoseconds))?,
        ("string", Value::Timestamp(time), _) => print(format_timestamp(time))?,
        _ => return Ok(None),
    }))
}

fn parse_double(text: &str) -> Outcome<f64> {
    let has_digits = text.contains(|char: char| char.is_ascii_digit());
    match text.parse::<f64>() {
        // Rust reads a number that is too large as infinity, and accepts a sign before NaN. Go refuses both.
        Ok(number) if !(number.is_infinite() && has_digits || number.is_nan() && text.starts_with(['+', '-'])) => {
            Ok(number)
        }
        _ => Err(Fault::new(format_args!("double needs a decimal number that fits, and got {text:?}"))),
    }
}

/// Formats a number like Go's `%g`: with the fewest digits that parse back to the same number, and with an exponent if
/// the number is very small or very large.
fn format_double(number: f64) -> String {
    if number.is_infinite() {
        return if number > 0.0 { "+Inf" } else { "-Inf" }.to_owned();
    }
    let scientific = format!("{number:e}");
    match scientific.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) if !(-4..6).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => number.to_string(),
    }
}
