//! Checks that the Helm chart, the clients and the manual list the same built-in reflectors as the code.
//!
//! These tests also generate the chart's lists, when `scripts/manifests` runs them with `KSR_UPDATE_CHART` set.

use harness::repository;
use serde_json::json;

use super::definition::Reflector;
use super::registry::every_built_in;
use crate::config::{Flags, Schema, Settings};
use crate::source::Target;

fn built_in(schemas: &[Schema]) -> Vec<Reflector> {
    let settings = Settings::load(Flags::default()).unwrap();
    schemas.iter().flat_map(|schema| every_built_in(*schema, &settings)).collect()
}

fn is_namespaced(reflector: &Reflector) -> bool {
    matches!(reflector.target(), Target::BuiltIn(kind) if kind.namespaced)
}

/// A reflector with any other name shares another reflector's watch, so it takes no selectors, and the clients need not
/// list it as a kind.
fn is_named_for_its_resource(reflector: &Reflector) -> bool {
    reflector.short_name() == reflector.target().plural()
}

fn read(file: &str) -> String {
    std::fs::read_to_string(repository().join(file)).unwrap_or_default()
}

fn check_or_update(file: &str, expected: &str) {
    if std::env::var_os("KSR_UPDATE_CHART").is_some() {
        std::fs::write(repository().join(file), expected).unwrap();
    }
    assert!(read(file) == expected, "{file} is out of step with the built-in reflectors; run scripts/manifests");
}

#[test]
fn the_chart_knows_what_each_reflector_watches() {
    let mut lines = Vec::new();
    for reflector in built_in(&[Schema::Contiv, Schema::V1]) {
        let resource = reflector.target().to_string();
        let namespaced = is_namespaced(&reflector);
        let mut facts =
            json!({"resource": resource, "namespaced": namespaced, "default": reflector.reads.is_on_by_default});
        let others: Vec<_> = reflector.targets().skip(1).map(ToString::to_string).collect();
        if !others.is_empty() {
            facts["also"] = others.into();
        }
        lines.push(format!("  {:?}: {facts}", reflector.name));
    }
    check_or_update("deploy/helm/ksr/files/reflectors.json", &format!("{{\n{}\n}}\n", lines.join(",\n")));
}

#[test]
fn the_charts_schema_takes_each_reflector() {
    const FILE: &str = "deploy/helm/ksr/values.schema.json";
    let mut lines = Vec::new();
    for reflector in built_in(&[Schema::Contiv, Schema::V1]) {
        let schema = match is_named_for_its_resource(&reflector) {
            true => r##"{"$ref": "#/definitions/choice"}"##,
            false => r#"{"type": "boolean"}"#,
        };
        lines.push(format!("            {:?}: {schema}", reflector.short_name()));
    }
    lines.sort();
    lines.dedup();
    let mut schema = read(FILE);
    let after = |from: usize, text: &str| from + schema[from..].find(text).unwrap() + text.len();
    let start = after(after(after(0, "\"config\": {"), "\"resources\": {"), "\"properties\": {\n");
    let end = start + schema[start..].find("\n          }").unwrap();
    schema.replace_range(start..end, &lines.join(",\n"));
    check_or_update(FILE, &schema);
}

#[test]
fn the_client_and_the_manual_have_each_kind() {
    let client = read("src/client/resource.rs");
    let manual = read("docs/schema-v1.md");
    for reflector in built_in(&[Schema::V1]) {
        let name = reflector.short_name();
        assert!(manual.contains(&format!("| `{name}/")), "add a row for `{name}/` to docs/schema-v1.md");
        let is_in_go =
            read("go/internal/kinds/kinds.go").contains(&format!("{{{name:?}, {}}}", is_namespaced(&reflector)));
        assert!(is_in_go || !is_named_for_its_resource(&reflector), "add {name:?} to go/internal/kinds/kinds.go");
        let line = format!("{name:?}{},", if is_namespaced(&reflector) { " Namespaced" } else { "" });
        assert!(
            client.contains(&line) || !is_named_for_its_resource(&reflector),
            "add `<its message> {line}` to `resources!` in src/client/resource.rs"
        );
    }
}
