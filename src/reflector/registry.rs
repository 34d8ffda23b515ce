//! Lists the built-in reflectors, and picks those that the settings ask for.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::definition::{Coverage, Reflector};
use super::{contiv, custom, v1};
use crate::config::{Namespaces, Schema, Settings};
use crate::source::Target;
use crate::spelling::suggestion;

/// Returns every reflector of a schema, whether it is enabled or not.
pub fn every_built_in(schema: Schema, settings: &Settings) -> Vec<Reflector> {
    match schema {
        Schema::Contiv => contiv::reflectors(),
        Schema::V1 => v1::reflectors(settings),
    }
}

/// Returns the built-in and custom reflectors that the settings enable.
pub fn reflectors(settings: &Settings) -> Result<Vec<Rc<Reflector>>> {
    check_resource_names(settings).with_context(|| settings.origin())?;
    let built_in = settings.schemas.iter().flat_map(|schema| every_built_in(*schema, settings));
    let mut chosen: Vec<_> = built_in.filter(|reflector| is_on(reflector, settings)).collect();
    let everywhere = Namespaces::default();
    for reflector in &mut chosen {
        if reflector.reads.coverage == Coverage::EveryObject {
            check_sees_everything(reflector, settings).with_context(|| settings.origin())?;
        }
        for resource in &mut reflector.reads.resources {
            let choice = settings.resources.get(resource.target.plural()).cloned().unwrap_or_default();
            let has_namespaces = matches!(resource.target, Target::BuiltIn(kind) if kind.namespaced);
            let namespaces =
                if has_namespaces || resource.target.is_namespaces() { &settings.namespaces } else { &everywhere };
            resource.scopes = namespaces.scopes(&choice.label_selector, &choice.field_selector);
            // An object that stops matching a selector may still exist, so its delete must not remove any other keys.
            reflector.storage.hooks.before_delete.take_if(|_| choice.has_selector());
        }
    }
    for (index, entry) in settings.custom.iter().enumerate() {
        let reflector = custom::reflector(entry, settings, &chosen)
            .with_context(|| format!("{}: custom[{index}] ({:?})", settings.origin(), entry.name))?;
        chosen.push(reflector);
    }
    ensure!(
        !chosen.is_empty(),
        "{}: nothing is left to reflect; turn on a resource of a chosen schema",
        settings.origin()
    );
    Ok(chosen.into_iter().map(Rc::new).collect())
}

/// Returns true if the settings enable the reflector. The chart's `_access.tpl` follows the same rule.
fn is_on(reflector: &Reflector, settings: &Settings) -> bool {
    let choice = |name| settings.resources.get(name).map(|choice| choice.enabled);
    let name = reflector.short_name();
    if let Some(only) = &settings.only_resources {
        return only.iter().any(|only| only == name);
    }
    choice(name).unwrap_or_else(|| match reflector.target() {
        _ if !reflector.reads.is_on_by_default => false,
        // Cluster-scoped kinds need a ClusterRole, so they are off by default if only some namespaces are included.
        Target::BuiltIn(kind) if !kind.namespaced => settings.namespaces.include.is_empty(),
        target => choice(target.plural()).unwrap_or(true),
    })
}

fn check_resource_names(settings: &Settings) -> Result<()> {
    let all: Vec<_> =
        [Schema::V1, Schema::Contiv].into_iter().flat_map(|schema| every_built_in(schema, settings)).collect();
    let mut known: Vec<_> = all.iter().map(Reflector::short_name).collect();
    known.sort_unstable();
    known.dedup();
    for name in settings.resources.keys().chain(settings.only_resources.iter().flatten()) {
        ensure!(known.contains(&name.as_str()), "resources: {name:?} is not built in; {}", suggestion(name, &known));
    }
    for reflector in &all {
        let name = reflector.short_name();
        let watched = reflector.target().plural();
        if name != watched && settings.resources.get(name).is_some_and(|choice| choice.has_selector()) {
            ensure!(
                reflector.reads.coverage == Coverage::Selected,
                "resources.{name}: it must see every object, so write true or false"
            );
            bail!("resources.{name}: it shares the watch of {watched}, so put the selector on resources.{watched}");
        }
    }
    Ok(())
}

/// Rejects settings that hide objects from the reflector. For the firewall, a hidden policy would leave pods
/// unprotected, and traffic from a hidden pod would be denied.
fn check_sees_everything(reflector: &Reflector, settings: &Settings) -> Result<()> {
    let name = reflector.short_name();
    let harm = format!(
        "hide objects from the {name}; remove it, or run the {name} in an instance of its own, with `--resources {name}`"
    );
    for (field, names) in [("include", &settings.namespaces.include), ("exclude", &settings.namespaces.exclude)] {
        ensure!(names.is_empty(), "namespaces.{field}: it would {harm}");
    }
    for plural in reflector.targets().map(Target::plural) {
        let has_selector = settings.resources.get(plural).is_some_and(|choice| choice.has_selector());
        ensure!(!has_selector, "resources.{plural}: its selector would {harm}");
    }
    Ok(())
}
