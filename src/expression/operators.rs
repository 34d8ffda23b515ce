//! Implements the operators and functions that are common, or whose cost cannot be known before they run.

use std::cmp::Ordering;
use std::net::IpAddr;

use cel::common::ast::operators;

use super::budget::{Budget, Fault, Outcome};
use super::value::{Held, Value};
use super::{conversions, time};

/// A search within text can be this many times slower than a copy.
const SEARCH_COST: usize = 4;

#[derive(Clone, Copy)]
pub enum Operator {
    Not,
    Equals,
    NotEquals,
    Compare(fn(Ordering) -> bool),
    Add,
    In,
    Size,
    StartsWith,
    EndsWith,
    Contains,
    Flatten,
    Distinct,
    Some,
    None,
    HasValue,
    Unwrap,
    UnwrapAll,
    UnlessZero,
    First,
    Last,
    Negate,
    Subtract,
    IndexOf,
    DecodeBase64,
    /// The text is one of [`conversions::NAMES`].
    Convert(&'static str),
    /// This operator implements `getHours`, `getMinutes` and `getSeconds` for a duration. The number is the unit in
    /// nanoseconds.
    WholeUnits(i64),
    ReverseName,
}

impl Operator {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            operators::LOGICAL_NOT => Self::Not,
            operators::EQUALS => Self::Equals,
            operators::NOT_EQUALS => Self::NotEquals,
            operators::LESS => Self::Compare(Ordering::is_lt),
            operators::LESS_EQUALS => Self::Compare(Ordering::is_le),
            operators::GREATER => Self::Compare(Ordering::is_gt),
            operators::GREATER_EQUALS => Self::Compare(Ordering::is_ge),
            operators::ADD => Self::Add,
            operators::IN => Self::In,
            "size" => Self::Size,
            "startsWith" => Self::StartsWith,
            "endsWith" => Self::EndsWith,
            "contains" => Self::Contains,
            "flatten" => Self::Flatten,
            "distinct" => Self::Distinct,
            "optional.of" => Self::Some,
            "optional.none" => Self::None,
            "hasValue" => Self::HasValue,
            "value" => Self::Unwrap,
            "optional.unwrap" | "unwrapOpt" => Self::UnwrapAll,
            "optional.ofNonZeroValue" => Self::UnlessZero,
            "first" => Self::First,
            "last" => Self::Last,
            operators::SUBSTRACT => Self::Subtract,
            operators::NEGATE => Self::Negate,
            "indexOf" | "lastIndexOf" => Self::IndexOf,
            "base64.decode" => Self::DecodeBase64,
            "getHours" => Self::WholeUnits(3600 * time::SECOND),
            "getMinutes" => Self::WholeUnits(60 * time::SECOND),
            "getSeconds" => Self::WholeUnits(time::SECOND),
            "dns.reverseName" => Self::ReverseName,
            _ => Self::Convert(conversions::NAMES.into_iter().find(|known| *known == name)?),
        })
    }

    /// Returns `None` if the library should handle these arguments instead, which includes arguments of the wrong type.
    pub fn apply<'a>(self, arguments: &[Value<'a>], budget: &'a Budget) -> Outcome<Option<Value<'a>>> {
        use Value::{Bool, Double, Duration, Int, List, Map, Optional, Timestamp, UInt};
        Ok(Some(match (self, arguments) {
            (Self::Not, [Bool(value)]) => Bool(!value),
            (Self::Equals, [one, other]) => Bool(equals(one, other, budget)?),
            (Self::NotEquals, [one, other]) => Bool(!equals(one, other, budget)?),
            (Self::Compare(holds), [Int(one), Int(other)]) => Bool(holds(one.cmp(other))),
            (Self::Compare(_), [UInt(_), Double(nan)] | [Double(nan), UInt(_)]) if nan.is_nan() => Bool(false),
            (Self::Add, [Int(one), Int(other)]) => return Ok(one.checked_add(*other).map(Int)),
            (Self::Add, [List(_), List(_)]) => flatten(arguments, 1, budget)?,
            (Self::In, [item, List(items)]) => Bool(contains(items, item, budget)?),
            (Self::In, [key, map @ Map(_)]) => Bool(map.get(key, budget)?.is_some()),
            (Self::Size, [List(items)]) => Int(items.len() as i64),
            (Self::Size, [Map(entries)]) => Int(entries.len() as i64),
            (Self::Flatten, [List(items)]) => flatten(items, 1, budget)?,
            (Self::Flatten, [List(items), Int(depth @ 0..)]) => flatten(items, *depth, budget)?,
            (Self::Distinct, [List(items)]) => distinct(items, budget)?,
            (Self::Some, [value]) => Value::optional(budget, Some(value.clone()))?,
            (Self::None, []) => Optional(None),
            (Self::HasValue, [Optional(inner)]) => Bool(inner.is_some()),
            (Self::Unwrap, [Optional(Some(inner))]) => (***inner).clone(),
            (Self::UnwrapAll, [List(items)]) => unwrap_all(items, budget)?,
            (Self::First, [List(items)]) => Value::optional(budget, items.first().cloned())?,
            (Self::Last, [List(items)]) => Value::optional(budget, items.last().cloned())?,
            (Self::UnwrapAll | Self::First | Self::Last, [other]) => {
                let got = other.type_name();
                return Err(Fault::new(format_args!("first, last and unwrap need a list, and got {got}")));
            }
            (Self::UnlessZero, [value @ Timestamp(time)]) => {
                Value::optional(budget, (!time::is_zero(time)).then(|| value.clone()))?
            }
            (Self::Negate, [Duration(nanoseconds)]) => return Ok(nanoseconds.checked_neg().map(Duration)),
            (Self::Subtract, [Timestamp(_), Duration(i64::MIN)]) => return Err(Fault::new("the duration overflows")),
            (Self::IndexOf, [text, wanted, Int(from)]) => return starts_past_end(text, wanted, *from, budget),
            (Self::DecodeBase64, [text]) => {
                return check_padding(text.text().unwrap_or_default(), budget).map(|()| None);
            }
            (Self::Convert(name), [value]) => return conversions::apply(name, value, budget),
            (Self::WholeUnits(unit), [Duration(nanoseconds)]) => Int(time::in_units(*nanoseconds, unit) as i64),
            (Self::ReverseName, [address]) => reverse_name(address, budget)?,
            (Self::Size, [value]) => {
                let Some(text) = value.text() else { return Ok(None) };
                budget.scan(text.len())?;
                Int(text.chars().count() as i64)
            }
            (_, [one, other]) => {
                let (Some(one), Some(other)) = (one.text(), other.text()) else { return Ok(None) };
                return self.apply_to_text(one, other, budget);
            }
            _ => return Ok(None),
        }))
    }

    fn apply_to_text<'a>(self, one: &str, other: &str, budget: &'a Budget) -> Outcome<Option<Value<'a>>> {
        budget.scan(one.len().min(other.len()))?;
        Ok(Some(match self {
            Self::Add => Value::joined(budget, &[one, other])?,
            Self::Compare(holds) => Value::Bool(holds(one.cmp(other))),
            Self::StartsWith => Value::Bool(one.starts_with(other)),
            Self::EndsWith => Value::Bool(one.ends_with(other)),
            Self::Contains => {
                budget.scan((one.len() + other.len()) * SEARCH_COST)?;
                Value::Bool(one.contains(other))
            }
            _ => return Ok(None),
        }))
    }
}

fn equals(one: &Value, other: &Value, budget: &Budget) -> Outcome<bool> {
    use Value::{Bytes, Double, Duration, Int, List, Map, Null, Optional, Timestamp, Type, UInt};
    budget.spend(1)?;
    Ok(match (one, other) {
        (Null, Null) | (Optional(None), Optional(None)) => true,
        (Double(one), Double(other)) => one == other,
        (Double(one), Int(other)) | (Int(other), Double(one)) => *one == *other as f64,
        (Double(one), UInt(other)) | (UInt(other), Double(one)) => *one == *other as f64,
        (Bytes(one), Bytes(other)) => budget.scan(one.len()).map(|()| ***one == ***other)?,
        (Optional(Some(one)), Optional(Some(other))) => equals(one, other, budget)?,
        (Timestamp(one), Timestamp(other)) => one == other,
        (Duration(one), Duration(other)) => one == other,
        (Type(one), Type(other)) => one == other,
        (List(one), List(other)) if one.len() == other.len() => all_equal(one.iter().zip(other.iter()), budget)?,
        (Map(one), Map(other)) if one.len() == other.len() => {
            let pairs = one.iter().zip(other.iter()).flat_map(|(one, other)| [(&one.0, &other.0), (&one.1, &other.1)]);
            all_equal(pairs, budget)?
        }
        _ => {
            if let Some(text) = one.text().filter(|text| text.len() > 32) {
                budget.scan(text.len().min(other.text().map_or(0, str::len)))?;
            }
            one.key().is_some_and(|key| Some(key) == other.key())
        }
    })
}

fn all_equal<'v, 'a: 'v, 'b: 'v>(
    pairs: impl Iterator<Item = (&'v Value<'a>, &'v Value<'b>)>,
    budget: &Budget,
) -> Outcome<bool> {
    for (one, other) in pairs {
        if !equals(one, other, budget)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn contains(items: &[Value], wanted: &Value, budget: &Budget) -> Outcome<bool> {
    for item in items {
        if equals(item, wanted, budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn distinct<'a>(items: &[Value<'a>], budget: &'a Budget) -> Outcome<Value<'a>> {
    let mut unique = Held::empty(budget)?;
    for item in items {
        if !contains(&unique, item, budget)? {
            unique.push(item.clone())?;
        }
    }
    Ok(unique.into_list())
}

fn flatten<'a>(items: &[Value<'a>], depth: i64, budget: &'a Budget) -> Outcome<Value<'a>> {
    fn add<'a>(items: &[Value<'a>], depth: i64, flat: &mut Held<'a, Vec<Value<'a>>>, budget: &Budget) -> Outcome<()> {
        budget.spend(1)?;
        items.iter().try_for_each(|item| match item {
            Value::List(inner) if depth > 0 => add(inner, depth - 1, flat, budget),
            _ => flat.push(item.clone()),
        })
    }
    let mut flat = Held::empty(budget)?;
    add(items, depth, &mut flat, budget)?;
    Ok(flat.into_list())
}

fn unwrap_all<'a>(optionals: &[Value<'a>], budget: &'a Budget) -> Outcome<Value<'a>> {
    budget.spend(optionals.len())?;
    let mut values = Held::empty(budget)?;
    for optional in optionals {
        match optional {
            Value::Optional(Some(value)) => values.push((***value).clone())?,
            Value::Optional(None) => {}
            other => return Err(Fault::new(format_args!("unwrap needs optionals, and got {}", other.type_name()))),
        }
    }
    Ok(values.into_list())
}

/// Returns -1 for a search that starts past the end of the text, where the library would fail.
fn starts_past_end<'a>(text: &Value, wanted: &Value, from: i64, budget: &Budget) -> Outcome<Option<Value<'a>>> {
    let (Some(text), Some(wanted)) = (text.text(), wanted.text()) else { return Ok(None) };
    budget.scan(text.len())?;
    Ok((!wanted.is_empty() && from >= text.chars().count() as i64).then_some(Value::Int(-1)))
}

/// Checks that base64 text has all of its padding or none, because the library also accepts partial padding.
fn check_padding(text: &str, budget: &Budget) -> Outcome<()> {
    budget.scan(text.len() * SEARCH_COST)?;
    let length = text.bytes().filter(|byte| !b"\r\n".contains(byte)).count();
    if text.contains('=') && !length.is_multiple_of(4) {
        return Err(Fault::new("base64.decode got text whose padding is cut short"));
    }
    Ok(())
}

/// Returns the name that a PTR query for the address asks about.
fn reverse_name<'a>(address: &Value, budget: &'a Budget) -> Outcome<Value<'a>> {
    let text = address.text().unwrap_or(address.type_name());
    budget.scan(text.len() + 1000)?;
    let name = match text.parse() {
        Ok(IpAddr::V4(address)) => {
            let [a, b, c, d] = address.octets();
            format!("{d}.{c}.{b}.{a}.in-addr.arpa")
        }
        Ok(IpAddr::V6(address)) => {
            let digits = format!("{:032x}", address.to_bits());
            digits.chars().rev().flat_map(|digit| [digit, '.']).chain("ip6.arpa".chars()).collect()
        }
        Err(_) => return Err(Fault::new(format_args!("dns.reverseName needs an IP address, and got {text}"))),
    };
    Value::joined(budget, &[&name])
}
