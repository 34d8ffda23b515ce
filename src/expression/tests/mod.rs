use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::budget::MAX_BYTES;
use super::library::ENV;
use super::*;

type Json = serde_json::Value;

/// The result as JSON, or why there is none.
fn run(source: &str, object: &Json) -> Result<Json, String> {
    let (program, bytes, budget) = (Program::compile(source, &["object"])?, object.to_string(), Budget::default());
    let outcome = read_object(bytes.as_bytes(), "v1", "Thing", &budget)
        .and_then(|object| program.run(&[object], &budget))
        .and_then(|value| write_json(&value, 8 << 20, &budget));
    assert_eq!(budget.bytes_held(), 0, "{source} still holds memory");
    Ok(serde_json::from_slice(&outcome.map_err(|fault| fault.0)?.ok_or("too long")?).unwrap())
}

/// As the `cel` crate's own interpreter has it.
fn run_unbounded(source: &str, object: &Json) -> Option<Json> {
    fn convert(json: &Json) -> cel::Value {
        match json {
            Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap().into(), Into::into),
            Json::Array(items) => items.iter().map(convert).collect::<Vec<_>>().into(),
            Json::Object(fields) => fields
                .iter()
                .map(|(name, value)| (name.clone(), convert(value)))
                .collect::<std::collections::HashMap<_, _>>()
                .into(),
            other => cel::to_value(other).unwrap(),
        }
    }
    let mut context = cel::Context::with_env(ENV.clone());
    context.add_variable_from_value("object", convert(object));
    ENV.compile(source).unwrap().execute(&context).ok()?.json().ok()
}

fn sample() -> Json {
    json!({"s": "a,b é", "n": 3, "d": 1.5, "none": null, "l": [3, 1, 2, 1], "t": ["b", "a"], "m": {"k": {"x": 1}}})
}

#[test]
fn it_agrees_with_the_library_interpreter() {
    for source in [
        "[object.n + 1, object.n - 5, object.n * 2, 7 / 2, 7 % 2, -object.n, object.d + 1.0, 1u + 2u, b'a' + b'b']",
        "[1 == 1.0, 1u == 1, 1.5 == 1, 'a' == 1, null == null, object.none != null, [1, [2]] == [1.0, [2u]]]",
        "[{1: 'a'} == {1u: 'a'}, {'a': 1} == {'b': 1}, optional.of(1) == optional.of(1), b'a' == b'a', true == 1]",
        "[1 < 2, 'a' >= 'b', 1 <= 1.5, 2u > 1, 1 in object.l, 'k' in object.m, 1.0 in {1: 0}, 1.5 in {1: 0}]",
        "{2: 'a', 10: 'b', true: 'c', 'x': 'd', ?'y': object.?absent, ?'z': object.?n}",
        "[object.l[0], object.l[1u], object.l[2.0], object.m['k'].x, object.l[?9].orValue(0), ?object.?n, ?object.?z]",
        "[has(object.n), has(object.z), has(object.none), has(object.?z.x), has(object.?m.k), object.?m.k.x.value()]",
        "[object.?z.or(object.?n).value(), object.?n.optMap(n, n + 1).value(), object.?z.optFlatMap(z, z).hasValue()]",
        "[object.?none.hasValue(), optional.ofNonZeroValue('').hasValue(), optional.none().orValue(1), object.?n]",
        "[object.l.map(x, x * 2), object.l.map(x, x > 1, x), object.l.filter(x, x == 1), object.m.map(k, k)]",
        "[object.l.all(x, x > 0), object.l.exists(x, x > 2), object.l.exists_one(x, x == 1), [].all(x, x)]",
        "[object.z || true, false && object.z, object.z && false, [0, 1].exists(x, 1 / x == 1), 1 || true]",
        "[object.l.sort(), object.l.distinct(), object.l.reverse(), object.l.slice(1, 3), object.t.sortBy(t, t)]",
        "[[1, [2, [3]]].flatten(), [1, [2, [3]]].flatten(2), lists.range(3), object.l + [9], [{'a': 1}].reverse()]",
        "[size(object.s), object.s.size(), size(object.m), object.s.split(','), object.t.join('-'), size(b'ab')]",
        "[object.s.contains(',b'), object.s.startsWith('b'), object.s.endsWith('é'), object.s.replace('a', 'xx')]",
        "[object.s.upperAscii(), object.s.indexOf('b'), object.s.substring(1, 3), strings.quote('\"'), ' a '.trim()]",
        "['%s %d %.2f %x'.format([object.m, 1, 0.5, 'a']), string(base64.decode('YQ==')), base64.encode(b'a')]",
        r"[object.s.matches('^a.b \\w$'), matches('x', 'y'), 'a b'.matches('\\bb'), 'A'.matches('(?i)' + 'a')]",
        "[math.greatest(1, 2.5), math.least(object.l), math.abs(-1), int('3'), double(1), string(1.5), dyn(1)]",
        "[type(1) == int, type(object) == map, type('a'), type(timestamp(0)) == google.protobuf.Timestamp]",
        "[timestamp('2020-01-02T03:04:05Z') + duration('1h'), duration('1s'), timestamp(0).getFullYear()]",
        "object.l.map(object, object.string_of_int_is_no_field || true).size() + [1].map(lists, lists)[0]",
        "object.z",
        "object.n.x",
        "object.l[4]",
        "has(object.none.x)",
        "object.z || false",
        "[0].all(x, 1 / x == 1)",
        "[1, 0].exists_one(x, 1 / x == 1)",
        "9223372036854775807 + 1",
        "{'a': 1, 'a': 2}",
        "{1.0: 1}",
        "1 ? 2 : 3",
        "object.n.orValue(1)",
        "object.none.map(x, x)",
        "'a'.matches('(')",
        "nothing.at.all",
        "nothing(1)",
        "Thing{a: 1}",
    ] {
        assert_eq!(run(source, &sample()).ok(), run_unbounded(source, &sample()), "{source}");
        assert_eq!(run(source, &sample()).is_ok(), source.len() > 60, "{source}");
    }
}

#[test]
fn a_null_takes_the_default_and_is_still_a_null() {
    let source = "[object.?none.orValue([]), object.?none.x.orValue(1), object[?'none'].or(object.?n).value(), \
                  object.none != null, object.n != null, has(object.none)]";
    assert_eq!(run(source, &sample()), Ok(json!([[], 1, 3, false, true, true])));
}

#[test]
fn a_bound_name_has_its_value_and_fails_only_where_it_is_used() {
    assert_eq!(run("cel.bind(a, object.n, cel.bind(a, a + 1, [a, a]) + [a])", &sample()), Ok(json!([4, 4, 3])));
    assert_eq!(run("cel.bind(a, object.z, has(object.z) ? a : 0)", &sample()), Ok(json!(0)));
    assert_eq!(run("cel.bind(a, object.z, a)", &sample()), Err("No such key: z".to_owned()));
    assert!(run("cel.bind(a.b, 1, 2)", &sample()).unwrap_err().contains("plain name"));
}

#[test]
fn an_address_has_a_reverse_name() {
    let six = format!("1.{}8.b.d.0.1.0.0.2.ip6.arpa", "0.".repeat(23));
    let source = "['192.0.2.1', '2001:db8::1'].map(ip, dns.reverseName(ip))";
    assert_eq!(run(source, &sample()), Ok(json!(["1.2.0.192.in-addr.arpa", six])));
    assert!(run("dns.reverseName('None')", &sample()).unwrap_err().contains("IP address"));
}

#[test]
fn each_way_to_blow_up_meets_the_budget() {
    // The parser of a debug build needs more stack than a test has.
    std::thread::Builder::new().stack_size(32 << 20).spawn(try_each_way_to_blow_up).unwrap().join().unwrap();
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
        "object.text.matches('(a{1,50}){1,50}' + 'b')".to_owned(),
        "'a'.matches(object.text)".to_owned(),
        r"object.hosts.exists(a, a.matches('(?i)\\p{Any}\\p{Any}\\p{Any}' + a))".to_owned(),
        r"'a'.matches('(?x)( ?i)' + lists.range(20).map(n, '\\p{Any}').join(''))".to_owned(),
        doubled("'a'", "x + x", "x"),
        doubled("1", "[x, x]", "x == x"),
        doubled("[]", "[x, x]", "x.flatten(99)"),
        doubled("1", "[x, x]", "x"),
    ] {
        let why = run(&source, &object).unwrap_err();
        assert!(why.starts_with("it needs more than"), "{source}: {why}");
    }
}

/// An expression that gives a list, and one that gives text. `x` is text.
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

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The most memory that this process has had, in bytes.
fn peak_memory() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn generated_expressions_mean_what_they_do_in_the_library(source in expressions(2).0, object in objects(5, 8)) {
        let source = format!("['x'].map(x, {source})");
        prop_assert_eq!(run(&source, &object).ok(), run_unbounded(&source, &object));
    }
}

/// The kernel's count of memory does not depend on the budget's own, so this runs in a process of its own.
#[test]
fn generated_expressions_and_objects_stay_within_the_budget() {
    const ALONE: &str = "KSR_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let name = "expression::tests::generated_expressions_and_objects_stay_within_the_budget";
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", name, "--nocapture"]).env(ALONE, "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        return assert!(output.status.success() && said.contains("1 passed"), "{said}");
    }
    let (before, verdicts) = (peak_memory(), std::cell::RefCell::new([0; 2]));
    let cases = (expressions(3).0, objects(3000, 100_000));
    let outcome = proptest::test_runner::TestRunner::new(seeded(100)).run(&cases, |(source, object)| {
        let source = format!("cel.bind(x, 'x', size({source}))");
        let outcome = run(&source, &object);
        prop_assert!(peak_memory() - before < 2 * MAX_BYTES, "{} bytes more", peak_memory() - before);
        prop_assert_eq!(&outcome, &run(&source, &object));
        verdicts.borrow_mut()[usize::from(outcome.is_err_and(|why| why.starts_with("it needs more than")))] += 1;
        Ok(())
    });
    outcome.unwrap();
    assert!(verdicts.borrow().iter().all(|count| *count >= 20), "too few on one side of the budget: {verdicts:?}");
}
