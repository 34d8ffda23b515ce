//! The files of this repository import each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// This is a module's path from the root of its crate.
type Module = Vec<String>;

/// Tests may import whatever they check.
fn is_test(path: &Path) -> bool {
    ["tests", "model", "chart", "simulation"].iter().any(|name| path.file_stem().is_some_and(|stem| stem == *name))
}

fn collect(path: PathBuf, module: Module, files: &mut BTreeMap<Module, String>) {
    for entry in path.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|entry| !is_test(entry)) {
        let name = entry.file_stem().unwrap().to_str().unwrap().to_owned();
        let inner =
            if ["mod", "lib", "main"].contains(&&*name) { module.clone() } else { [&module[..], &[name]].concat() };
        if entry.is_dir() {
            collect(entry, inner, files);
        } else {
            let text = std::fs::read_to_string(entry).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            files
                .entry(inner)
                .or_default()
                .extend(code.filter(|line| !line.trim().starts_with("//")).flat_map(|line| [line, "\n"]));
        }
    }
}

/// Returns the paths at the start of `text`: one for `a::b`, and two for `a::{b, c::d}`.
fn paths(text: &str) -> Vec<Module> {
    let end = text.find(|char: char| !(char.is_alphanumeric() || "_:".contains(char))).unwrap_or(text.len());
    let stem: Module = text[..end].split_terminator("::").map(str::to_owned).collect();
    match text[end..].strip_prefix('{').and_then(|rest| rest.split_once('}')) {
        Some((list, _)) => {
            list.split(',').flat_map(|item| paths(item.trim())).map(|rest| [&stem[..], &rest].concat()).collect()
        }
        None => vec![stem],
    }
}

/// Returns the modules that a module refers to or declares.
fn imports(module: &Module, files: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let code = &files[module];
    let parent = &module[..module.len().saturating_sub(1)];
    let mut found: BTreeSet<_> =
        files.keys().filter(|other| other.split_last().is_some_and(|(_, up)| up == module)).cloned().collect();
    for (word, base) in [("crate::", &[][..]), ("super::", parent)] {
        for (at, _) in code.match_indices(word) {
            for path in paths(&code[at + word.len()..]) {
                let mut path = [base, &path].concat();
                while !files.contains_key(&path) {
                    path.pop();
                }
                found.insert(path);
            }
        }
    }
    found.remove(module);
    found
}

#[test]
fn no_imports_go_in_a_circle() {
    for root in ["src", "benches/scale", "benches/soak"] {
        let mut files = BTreeMap::new();
        collect(harness::repository().join(root), Module::new(), &mut files);
        let mut graph: BTreeMap<_, _> = files.keys().map(|module| (module.clone(), imports(module, &files))).collect();
        assert!(graph.values().filter(|imports| !imports.is_empty()).count() > 2, "no imports were found in {root}");
        // A module is in no cycle if it imports no remaining module, or if no remaining module imports it.
        while let Some(module) = graph.iter().find_map(|(module, imports)| {
            let is_imported = graph.values().any(|imports| imports.contains(module));
            (!is_imported || imports.iter().all(|other| !graph.contains_key(other))).then(|| module.clone())
        }) {
            graph.remove(&module);
        }
        let circle: Vec<_> = graph.keys().map(|module| module.join("::")).collect();
        assert!(circle.is_empty(), "in {root}, these import each other: {circle:?}");
    }
}
