//! Tests how expressions are compiled and evaluated, and holds the functions that the other tests share.

mod budget;
mod cel_go;
mod generate;

use std::collections::BTreeSet;

use generate::object;
use serde_json::json;

use super::*;

type Json = serde_json::Value;

/// Returns the expression's result as JSON, or the reason why it has no result.
fn run(source: &str, object: &Json) -> Result<Json, String> {
    let program = Program::compile(source, &["object"])?;
    let bytes = object.to_string();
    let budget = Budget::default();
    let outcome = read_object(bytes.as_bytes(), "v1", "Thing", &budget)
        .and_then(|object| program.run(&[object], &budget))
        .and_then(|value| write_json(&value, 8 << 20, &budget));
    assert_eq!(budget.bytes_held(), 0, "{source} still holds memory");
    Ok(serde_json::from_slice(&outcome.map_err(|fault| fault.0)?.ok_or("too long")?).unwrap())
}

/// The parser of a debug build needs more stack than a test has.
fn with_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(32 << 20).spawn_scoped(scope, work).unwrap().join().unwrap()
    })
}

#[test]
fn an_unknown_name_is_refused_before_any_object_is_seen() {
    for (source, expected) in [
        ("isIP(object.s)", "there is no function `isIP`"),
        ("true || object.s.startswith('a')", "there is no function `startswith`; did you mean `startsWith`?"),
        ("math.flor(1.5)", "did you mean `math.floor`?"),
        ("sets.contains([1], [1])", "there is no function `sets.contains`"),
        ("url.parse('a')", "there is no function `url.parse`"),
        ("objet.s", "there is no variable `objet`; did you mean `object`?"),
        ("objet.s.size()", "did you mean `object`?"),
        ("has(self.s)", "there is no variable `self`; use one of: object"),
        ("object.l.map(item, 1) + [item]", "there is no variable `item`"),
        ("object.l.all(index, item, true)", "`all` takes 2 arguments, and is given 3"),
        ("object.s.split()", "`split` takes 1 or 2 arguments"),
        ("startsWith(object.s, 'a')", "write `value.startsWith(…)`"),
        ("object.n.string()", "write `string(value)`"),
        ("Thing{a: 1}", "there is no message type `Thing`"),
        ("object.s.matches('(?=a)')", "matches cannot use its pattern: RE2 has no such group"),
    ] {
        let why = Program::compile(source, &["object"]).err().unwrap_or_default();
        assert!(why.contains(expected), "{source}: {why}");
    }
}

#[test]
fn the_manual_lists_exactly_the_functions_that_there_are() {
    let manual = std::fs::read_to_string(harness::repository().join("docs/custom.md")).unwrap();
    let section = manual.split_once("### Functions").unwrap().1.split_once("\n#").unwrap().0;
    let table: String = section.lines().filter(|line| line.starts_with('|')).collect();
    let listed: BTreeSet<_> = table.split('`').skip(1).step_by(2).collect();
    assert_eq!(listed, functions::names().collect());
}

#[test]
fn a_null_takes_the_default_and_is_still_a_null() {
    let source = "[object.?none.orValue([]), object.?none.x.orValue(1), object[?'none'].or(object.?n).value(), \
                  object.none != null, object.n != null, has(object.none)]";
    assert_eq!(run(source, &object()), Ok(json!([[], 1, 3, false, true, true])));
}

#[test]
fn a_bound_name_has_its_value_and_fails_only_where_it_is_used() {
    assert_eq!(run("cel.bind(a, object.n, cel.bind(a, a + 1, [a, a]) + [a])", &object()), Ok(json!([4, 4, 3])));
    assert_eq!(run("cel.bind(a, object.z, has(object.z) ? a : 0)", &object()), Ok(json!(0)));
    assert_eq!(run("cel.bind(a, object.z, a)", &object()), Err("No such key: z".to_owned()));
    assert!(run("cel.bind(a.b, 1, 2)", &object()).unwrap_err().contains("plain name"));
}

#[test]
fn an_address_has_a_reverse_name() {
    let six = format!("1.{}8.b.d.0.1.0.0.2.ip6.arpa", "0.".repeat(23));
    let source = "['192.0.2.1', '2001:db8::1'].map(ip, dns.reverseName(ip))";
    assert_eq!(run(source, &object()), Ok(json!(["1.2.0.192.in-addr.arpa", six])));
    assert!(run("dns.reverseName('None')", &object()).unwrap_err().contains("IP address"));
}
