//! Tests that no expression or object costs more than the budget allows.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use super::{Json, run, with_large_stack};
use crate::expression::budget::MAX_BYTES;
use crate::expression::{Budget, Program, read_object};

#[test]
fn each_way_to_blow_up_meets_the_budget() {
    with_large_stack(try_each_way_to_blow_up);
}

fn try_each_way_to_blow_up() {
    let hosts: Vec<_> = (0..5000).map(|index| format!("host-{index}.example.com")).collect();
    let object = json!({"hosts": hosts, "text": "a".repeat(100_000), "n": 999_999});
    let doubled = |start: &str, step: &str, end: &str| {
        format!("cel.bind(x, {start}, {}{end}{}", format!("cel.bind(x, {step}, ").repeat(30), ")".repeat(31))
    };
    for source in [
        "object.hosts.all(a, object.hosts.exists_one(b, a == b))".to_owned(),
        "object.hosts.all(a, object.hosts.exists_one(b, a == b)) || true".to_owned(),
        "object.hosts.map(a, object.text + a)".to_owned(),
        "object.hosts.map(a, object.hosts).flatten()".to_owned(),
        "object.hosts.map(a, object.hosts).reverse()".to_owned(),
        "object.hosts.distinct()".to_owned(),
        "object.hosts.join(object.text)".to_owned(),
        "object.text.replace('', object.text)".to_owned(),
        "[1, 2, 3, 4, 5].map(n, object.text.split(''))".to_owned(),
        "object.text.indexOf(object.text.substring(50000) + 'b')".to_owned(),
        "lists.range(object.n)".to_owned(),
        "'%s'.format([object.hosts.map(a, object.text)])".to_owned(),
        "object.text.matches('(a{1,30}){1,30}' + 'b')".to_owned(),
        "'a'.matches(object.text)".to_owned(),
        r"object.hosts.exists(a, a.matches('(?i)\\p{Any}\\p{Any}\\p{Any}' + a))".to_owned(),
        r"'a'.matches('(?si)' + lists.range(20).map(n, '\\p{Any}').join(''))".to_owned(),
        doubled("'a'", "x + x", "x"),
        doubled("1", "[x, x]", "x == x"),
        doubled("[]", "[x, x]", "x.flatten(99)"),
        doubled("1", "[x, x]", "x"),
    ] {
        let why = run(&source, &object).unwrap_err();
        assert!(why.starts_with("it needs more than"), "{source}: {why}");
    }
}

/// Returns strategies for an expression whose value is a list, and for an expression whose value is text. The variable
/// `x` is text.
fn expressions(depth: u32) -> (BoxedStrategy<String>, BoxedStrategy<String>) {
    let one_of = |choices: &'static [&str]| prop::sample::select(choices).prop_map(str::to_owned).boxed();
    if depth == 0 {
        return (one_of(&["object.list", "[x, 'b']"]), one_of(&["object.text", "x", "''", "'a'"]));
    }
    let (list, text) = expressions(depth - 1);
    let fill = |forms| {
        (one_of(forms), list.clone(), list.clone(), text.clone(), text.clone())
            .prop_map(|(form, l, m, t, u)| form.replace("$L", &l).replace("$M", &m).replace("$T", &t).replace("$U", &u))
            .boxed()
    };
    let lists = fill(&[
        "($L + $M)",
        "$L.map(x, $T)",
        "$L.map(x, $M).flatten()",
        "$L.filter(x, x in $M)",
        "$L.filter(x, $M.exists(y, x < y || $T == y))",
        "$L.distinct()",
        "$L.sort()",
        "$L.sortBy(x, $T)",
        "$T.split($U)",
        "lists.range(size($T)).map(n, string(n))",
    ]);
    let texts = fill(&[
        "($T + $U)",
        "$L.join($T)",
        "$T.replace($U, x + x)",
        "'%s'.format([$L])",
        "base64.encode(bytes($T))",
        "string($T.indexOf($U))",
        "($T.matches($U) ? $U : x)",
        "$L[?0].orValue($T)",
    ]);
    (lists, texts)
}

fn objects(most_items: usize, most_letters: usize) -> impl Strategy<Value = Json> {
    (0..most_items, 0..most_letters, 1..50usize).prop_map(|(items, letters, kinds)| {
        let list: Vec<_> = (0..items).map(|index| format!("a{}", index % (kinds * kinds))).collect();
        json!({"list": list, "text": "ab".repeat(letters / 2)})
    })
}

/// The test counts this thread's allocations alone. The kernel's count of memory would include the pages of the test's
/// own code, which vary from run to run.
#[test]
fn generated_expressions_and_objects_stay_within_the_budget() {
    let config = Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcomes = std::cell::RefCell::new([0; 2]);
    let cases = (expressions(3).0, objects(3000, 100_000));
    let outcome = TestRunner::new(config).run(&cases, |(source, object)| {
        let source = format!("cel.bind(x, 'x', size({source}))");
        let program = Program::compile(&source, &["object"]).unwrap();
        let bytes = object.to_string();
        let heap = allocation_counter::measure(|| {
            let budget = Budget::default();
            let object = read_object(bytes.as_bytes(), "v1", "Thing", &budget).unwrap();
            let is_over = program.run(&[object], &budget).is_err() && budget.check().is_err();
            outcomes.borrow_mut()[usize::from(is_over)] += 1;
        });
        // The limit has a margin, because a growing list has spare capacity, and briefly an old copy too.
        prop_assert!(heap.bytes_max < MAX_BYTES as u64 * 3 / 2, "{} bytes", heap.bytes_max);
        prop_assert_eq!(run(&source, &object), run(&source, &object));
        Ok(())
    });
    outcome.unwrap();
    assert!(outcomes.borrow().iter().all(|count| *count >= 20), "too few on one side of the budget: {outcomes:?}");
}
