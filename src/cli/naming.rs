//! Finds the reflectors that a word on the command line stands for.

use std::rc::Rc;

use anyhow::{Error, Result, anyhow, ensure};

use crate::config::{Schema, Settings};
use crate::reflector::{Reflector, every_built_in};
use crate::source::Target;
use crate::spelling::suggestion;

/// Splits an argument such as `pod/web-0` into a resource and a name. A reflector's name, such as `v1/pods`, is not
/// split.
pub fn split_name(
    reflectors: &[Rc<Reflector>],
    resource: &str,
    name: Option<&str>,
) -> Result<(String, Option<String>)> {
    match resource.split_once('/').filter(|_| reflectors.iter().all(|reflector| reflector.name != resource)) {
        Some((resource, given)) => {
            ensure!(name.is_none(), "give the name once: `{resource}/{given}` or `{resource} {given}`");
            Ok((resource.to_lowercase(), Some(given.to_owned())))
        }
        None => Ok((resource.to_lowercase(), name.map(str::to_owned))),
    }
}

/// Returns the reflectors that are named `word`, or that read a resource named `word`.
pub fn matching(settings: &Settings, reflectors: &[Rc<Reflector>], word: &str) -> Vec<Rc<Reflector>> {
    let is_meant = |reflector: &&Rc<Reflector>| resource_meant(settings, reflector, word).is_some();
    reflectors.iter().filter(is_meant).cloned().collect()
}

/// Returns the one reflector whose keys `word` stands for.
pub fn one(settings: &Settings, reflectors: &[Rc<Reflector>], word: &str) -> Result<Rc<Reflector>> {
    let is_named = |each: &Reflector| each.short_name() == word || each.name == word;
    let mut found = matching(settings, reflectors, word);
    found.retain(|each| each.display.shows_its_resource || is_named(each));
    let is_main =
        |each: &&Rc<Reflector>| matches!(each.target(), Target::BuiltIn(kind) if kind.plural == each.short_name());
    // If both schemas are written, the v1 reflector comes later in the list and is preferred.
    let by_name = found.iter().rfind(|each| is_named(each));
    let reflector = by_name.or_else(|| found.iter().rfind(is_main)).or(found.first());
    reflector.cloned().ok_or_else(|| unknown(reflectors, word))
}

/// Returns the index of the reflector's resource that `word` names. The reflector's own name stands for its first
/// resource.
pub fn resource_meant(settings: &Settings, reflector: &Reflector, word: &str) -> Option<usize> {
    let word = word.to_lowercase();
    let has_alias = |target: &Target| matches!(target, Target::BuiltIn(kind) if kind.aliases.contains(&&*word));
    let built_in = every_built_in(Schema::V1, settings).into_iter().find(|reflector| has_alias(reflector.target()));
    let resource = built_in.map_or_else(|| word.clone(), |reflector| reflector.target().to_string());
    let (name, group) = resource.split_once('.').map_or((&*resource, None), |(name, group)| (name, Some(group)));
    let is_meant =
        |target: &Target| is_plural_of(target.plural(), name) && group.is_none_or(|group| group == target.group());
    let is_named = reflector.name == word || reflector.short_name() == word;
    reflector.targets().position(is_meant).or(is_named.then_some(0))
}

/// Returns the reflectors that `words` name, or all reflectors if `words` is empty.
pub fn choose(settings: &Settings, reflectors: &[Rc<Reflector>], words: &[String]) -> Result<Vec<Rc<Reflector>>> {
    let mut names = Vec::new();
    for word in words.iter().flat_map(|words| words.split(',')) {
        let found = matching(settings, reflectors, word);
        ensure!(!found.is_empty(), unknown(reflectors, word));
        names.extend(found.iter().map(|reflector| reflector.name.clone()));
    }
    Ok(reflectors.iter().filter(|reflector| words.is_empty() || names.contains(&reflector.name)).cloned().collect())
}

pub fn unknown(reflectors: &[Rc<Reflector>], word: &str) -> Error {
    let mut known: Vec<_> = reflectors.iter().map(|reflector| reflector.short_name()).collect();
    known.sort_unstable();
    known.dedup();
    anyhow!("no reflector of these settings is called {word:?}; {}", suggestion(word, &known))
}

/// Returns whether `plural` is `name` itself or its regular English plural. Nearly every resource has a regular plural.
pub fn is_plural_of(plural: &str, name: &str) -> bool {
    let is_regular = plural.strip_prefix(name).is_some_and(|ending| ["", "s", "es"].contains(&ending));
    is_regular || name.strip_suffix('y').is_some_and(|stem| plural.strip_suffix("ies") == Some(stem))
}
