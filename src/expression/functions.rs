//! Lists the functions that an expression may call, so that a misspelt name is found at compile time, before any object
//! is evaluated.

use std::ops::RangeInclusive;

use crate::spelling::nearest;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// The call has the form `name(…)`.
    Global,
    /// The call has the form `value.name(…)`.
    Method,
}

pub struct Signature {
    pub names: &'static [&'static str],
    pub style: Style,
    /// This many arguments may stand between the parentheses.
    pub arguments: RangeInclusive<usize>,
}

const fn global(arguments: RangeInclusive<usize>, names: &'static [&str]) -> Signature {
    Signature { names, style: Style::Global, arguments }
}

const fn method(arguments: RangeInclusive<usize>, names: &'static [&str]) -> Signature {
    Signature { names, style: Style::Method, arguments }
}

/// The parser expands a correct call of a macro. Macros are listed here only so that an incorrect call gets a helpful
/// message.
pub const SIGNATURES: &[Signature] = &[
    // These functions are standard CEL.
    global(1..=1, &["has", "size", "type", "dyn"]),
    global(1..=1, &["bool", "bytes", "double", "duration", "int", "string", "timestamp", "uint"]),
    global(2..=2, &["matches"]),
    method(0..=0, &["size"]),
    method(1..=1, &["contains", "endsWith", "matches", "startsWith"]),
    method(2..=2, &["all", "exists", "exists_one", "existsOne", "filter"]),
    method(2..=3, &["map"]),
    method(0..=1, &["getFullYear", "getMonth", "getDayOfYear", "getDayOfMonth", "getDate", "getDayOfWeek"]),
    method(0..=1, &["getHours", "getMinutes", "getSeconds", "getMilliseconds"]),
    // These functions work on optionals.
    global(0..=0, &["optional.none"]),
    global(1..=1, &["optional.of", "optional.ofNonZeroValue", "optional.unwrap"]),
    method(0..=0, &["hasValue", "value", "first", "last", "unwrapOpt"]),
    method(1..=1, &["or", "orValue"]),
    method(2..=2, &["optMap", "optFlatMap"]),
    // These functions come from the strings extension.
    global(1..=1, &["strings.quote"]),
    method(0..=0, &["lowerAscii", "upperAscii", "trim", "reverse"]),
    method(0..=1, &["join"]),
    method(1..=1, &["charAt", "format"]),
    method(1..=2, &["indexOf", "lastIndexOf", "split", "substring"]),
    method(2..=3, &["replace"]),
    // These functions come from the lists extension.
    global(1..=1, &["lists.range"]),
    method(0..=0, &["distinct", "sort"]),
    method(0..=1, &["flatten"]),
    method(2..=2, &["slice", "sortBy"]),
    // These functions come from the math extension.
    global(1..=usize::MAX, &["math.greatest", "math.least"]),
    global(1..=1, &["math.abs", "math.sign", "math.sqrt", "math.ceil", "math.floor", "math.round", "math.trunc"]),
    global(1..=1, &["math.isFinite", "math.isInf", "math.isNaN", "math.bitNot"]),
    global(2..=2, &["math.bitAnd", "math.bitOr", "math.bitXor", "math.bitShiftLeft", "math.bitShiftRight"]),
    // These functions come from the encoders and bindings extensions, except `dns.reverseName`, which is ksr's own.
    global(1..=1, &["base64.decode", "base64.encode", "dns.reverseName"]),
    global(3..=3, &["cel.bind"]),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    SIGNATURES.iter().flat_map(|signature| signature.names).copied()
}

/// Checks a call's name, style and number of arguments. The error says how to fix the call.
pub fn check_call(name: &str, style: Style, arguments: usize) -> Result<(), String> {
    let named = || SIGNATURES.iter().filter(|signature| signature.names.contains(&name));
    if let Some(signature) = named().find(|signature| signature.style == style) {
        let wanted = match (*signature.arguments.start(), *signature.arguments.end()) {
            _ if signature.arguments.contains(&arguments) => return Ok(()),
            (1, 1) => "1 argument".to_owned(),
            (least, most) if least == most => format!("{least} arguments"),
            (least, most) => format!("{least} or {most} arguments"),
        };
        return Err(format!("`{name}` takes {wanted}, and is given {arguments}; fix the call"));
    }
    let known: Vec<_> = names().collect();
    Err(match (named().next().map(|signature| signature.style), nearest(name, &known)) {
        (Some(Style::Method), _) => format!("`{name}` is called on a value; write `value.{name}(…)`"),
        (Some(Style::Global), _) => format!("`{name}` is not called on a value; write `{name}(value)`"),
        (None, Some(nearest)) => {
            format!("there is no function `{name}`; did you mean `{nearest}`? docs/custom.md lists them all")
        }
        (None, None) => format!("there is no function `{name}`; use one that docs/custom.md lists"),
    })
}
