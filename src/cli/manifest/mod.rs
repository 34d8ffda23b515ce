//! Reads the objects in a file for `ksr preview` and for dry runs. It validates them, fills in their defaults and applies
//! selectors, as the API server would.

mod defaults;
mod documents;
mod namespaces;
mod object;
mod status;
mod validation;
mod workloads;
mod yaml;

use std::path::Path;

use anyhow::{Context, Result, bail};
pub use namespaces::fill_in_namespaces;
pub use object::Manifest;
use object::text;
use serde_json::Value;
pub use workloads::{WORKLOADS, take_templates_for_pods};

use crate::engine::Router;
use crate::source::Event;

/// Returns the objects of every document in a file or a folder. A list is replaced by its items.
pub fn read(path: &Path) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for file in documents::files_at(path).with_context(|| path.display().to_string())? {
        let documents = documents::read_documents(&file).with_context(|| file.display().to_string())?;
        for (index, document) in documents.into_iter().enumerate() {
            add(document, &Value::Null, format!("{}: document {}", file.display(), index + 1), &mut manifests)?;
        }
    }
    Ok(manifests)
}

/// Gives the router the objects, as if it had listed them. Returns for each whether any input has it.
pub fn list(router: &mut Router, manifests: &[Manifest]) -> Result<Vec<bool>> {
    let mut is_selected = vec![false; manifests.len()];
    for (input, selection) in router.inputs.ids().zip(&router.inputs.selections.clone()) {
        router.receive(input, &Event::Init(0));
        for (manifest, is_selected) in manifests.iter().zip(&mut is_selected) {
            if manifest.is_in(selection)? {
                router.receive(input, &Event::InitApply(manifest.item(&selection.target)));
                *is_selected = true;
            }
        }
        router.receive(input, &Event::InitDone);
    }
    router.finish_work();
    Ok(is_selected)
}

/// Adds an object, or each item of a list, to `manifests`. The items of a list such as a PodList may omit their version
/// and kind, which then come from `list`.
fn add(mut object: Value, list: &Value, origin: String, manifests: &mut Vec<Manifest>) -> Result<()> {
    if object.is_null() {
        return Ok(());
    }
    let kind = text(&object["kind"]).or_else(|| text(&list["kind"].as_str()?.strip_suffix("List")?.into()));
    let (Some(kind), Some(api_version)) = (kind, text(&object["apiVersion"]).or_else(|| text(&list["apiVersion"])))
    else {
        bail!("{origin}: it is not a Kubernetes object; give it `apiVersion` and `kind`");
    };
    if let Some(items) = object.get_mut("items").filter(|_| kind.ends_with("List")).map(Value::take) {
        let items = if let Value::Array(items) = items { items } else { Vec::new() };
        for (index, item) in items.into_iter().enumerate() {
            add(item, &object, format!("{origin}: items[{index}]"), manifests)?;
        }
        return Ok(());
    }
    manifests.push(Manifest { object, api_version, kind, origin });
    Ok(())
}
