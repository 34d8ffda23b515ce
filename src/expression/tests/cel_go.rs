//! Compares ksr with cel-go, which `scripts/test` builds from `tests/cel-go`. `KSR_EXPRESSIONS` sets how many random
//! expressions and how many random patterns are tried.

use std::io::{Seek, Write};
use std::process::Command;

use fastrand::Rng;
use serde_json::json;

use super::{Json, generate, run, with_large_stack};
use crate::expression::functions;

/// Returns whether `docs/custom.md` lists this error as a case that cel-go accepts and ksr refuses.
fn is_documented_refusal(why: &str) -> bool {
    const PARTS: [&str; 5] = [
        "cannot be a map's key",
        "a map has two keys that are the same as text",
        "is not an index",
        "named time zones are known up to",
        "repetition operator missing expression",
    ];
    PARTS.iter().any(|part| why.contains(part))
        || (why.starts_with("a map has the key") && why.ends_with("twice"))
        || (why.starts_with("double needs a decimal number") && why.contains('_'))
        || (why.contains("can not be compared") && why.contains("Float(NaN)"))
}

#[derive(Debug, Default)]
struct Tally {
    values: usize,
    errors: usize,
    refusals: usize,
}

fn ask_cel_go(questions: &[(String, Json)]) -> Vec<Json> {
    let mut input = tempfile::tempfile().unwrap();
    for (source, object) in questions {
        input.write_all(json!({"source": source, "object": object}).to_string().as_bytes()).unwrap();
    }
    input.rewind().unwrap();
    let output = Command::new(harness::tool("cel-go")).stdin(input).output().unwrap();
    let answers: Vec<Json> = serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect();
    assert_eq!(answers.len(), questions.len(), "{}", String::from_utf8_lossy(&output.stderr));
    answers
}

fn compare(questions: &[(String, Json)]) -> Tally {
    let mut tally = Tally::default();
    let mut differences = Vec::new();
    for ((source, object), theirs) in questions.iter().zip(ask_cel_go(questions)) {
        match (with_large_stack(|| run(source, object)), theirs.get("value")) {
            (Ok(ours), Some(theirs)) if ours == *theirs => tally.values += 1,
            (Err(_), None) => tally.errors += 1,
            (Err(why), Some(_)) if is_documented_refusal(&why) => tally.refusals += 1,
            (ours, _) => {
                let pattern = object["pattern"].as_str().unwrap_or_default();
                differences.push(format!("{source} {pattern}\n     ksr: {ours:?}\n  cel-go: {theirs}"));
            }
        }
    }
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences[..differences.len().min(40)].join("\n")
    );
    println!("{tally:?}");
    tally
}

fn count() -> usize {
    std::env::var("KSR_EXPRESSIONS").map_or(4000, |count| count.parse().unwrap())
}

#[test]
fn random_expressions_give_what_cel_go_gives() {
    let mut random = Rng::with_seed(1);
    let questions: Vec<_> = (0..count()).map(|_| (generate::expression(&mut random), generate::object())).collect();
    let tally = compare(&questions);
    assert!(tally.values > count() / 2 && tally.errors > count() / 10 && tally.refusals < count() / 50, "{tally:?}");
    for name in functions::names().filter(|name| *name != "dns.reverseName") {
        assert!(questions.iter().any(|(source, _)| source.contains(&format!("{name}("))), "none calls {name}");
    }
}

#[test]
fn random_patterns_match_what_they_do_in_cel_go() {
    let mut random = Rng::with_seed(1);
    let question = |number: usize| {
        let pattern = generate::pattern(&mut random);
        // A literal pattern runs on a different engine from a pattern that comes from the object, so both are tested.
        let argument = if number.is_multiple_of(4) { format!("r'{pattern}'") } else { "object.pattern".to_owned() };
        (
            format!("object.texts.filter(text, text.matches({argument}))"),
            json!({"pattern": pattern, "texts": generate::TEXTS}),
        )
    };
    let tally = compare(&Vec::from_iter((0..count()).map(question)));
    assert!(tally.values > count() / 3 && tally.errors > count() / 10 && tally.refusals < count() / 50, "{tally:?}");
}

#[test]
fn what_the_cel_crate_gets_wrong_is_right() {
    let object = json!({"spec": {"host": "web", "ports": [{"name": "http"}]}});
    let cases = [
        (r#"{"k": object.spec.?host}"#, Some(json!({"k": "web"}))),
        (r#"{"k": object.spec.?absent}"#, None),
        (r#"["８０".matches(r"^\d+$"), "café".matches(r"^\w+$")]"#, Some(json!([false, false]))),
        (
            r#"["-".matches(r"[\w-.]"), "/{id}".matches("/{id}$"), "a.b".matches(r"\Qa.b\E")]"#,
            Some(json!([true, true, true])),
        ),
        ("base64.decode('YQ=')", None),
        ("[1].map(x, .x)", None),
        ("[1].map(__result__, 1)", None),
        ("cel.bind(math, -1, [math.abs(math), [1].map(object, .object.spec.host)])", Some(json!([1, ["web"]]))),
        (r#"duration("1h 30m")"#, None),
        (r#"duration("6mo")"#, None),
        (r#"duration("4.1h").getMinutes()"#, Some(json!(246))),
        (r#"timestamp("2026-01-01T01:00:00+02:00").getHours()"#, Some(json!(23))),
        (r#"[duration("90s"), timestamp(0), 1.0 / 0.0]"#, Some(json!(["90s", "1970-01-01T00:00:00Z", "Infinity"]))),
        (r#"object.spec.ports.?name.orValue("none")"#, None),
        (
            "[[1, 2].first(), [1, 2].last(), optional.unwrap([object.?z, object.spec.?host])]",
            Some(json!([1, 2, ["web"]])),
        ),
    ];
    for (source, expected) in &cases {
        assert_eq!(run(source, &object).ok(), *expected, "{source}");
    }
    assert_eq!(compare(&cases.map(|(source, _)| (source.to_owned(), object.clone()))).refusals, 0);
}
