//! Asks the cluster whether, and at which version, it serves a resource.

use serde_json::Value;

use super::api::Api;
use super::codec::JSON;
use super::failure::Failure;
use super::resource::{Served, Target, version_path};

const MAX_DOCUMENT_BYTES: usize = 8 << 20;

pub async fn resolve(api: &Api, target: &Target) -> Result<Served, Failure> {
    let served = |api_version, kind: &str, namespaced| Served {
        target: target.clone(),
        api_version,
        kind: kind.to_owned(),
        namespaced,
    };
    let versions = match target {
        Target::BuiltIn(kind) if !kind.optional => return Ok(served(target.api_version("v1"), "", kind.namespaced)),
        Target::Named { version: Some(version), .. } => vec![target.api_version(version)],
        Target::Named { group, .. } if !group.is_empty() => versions_of(api, group).await?,
        _ => vec![target.api_version("v1")],
    };
    let find = async |versions: Vec<String>| {
        for api_version in versions {
            let document = document(api, &version_path(&api_version)).await?;
            if let Some(found) = list(&document["resources"]).find(|resource| resource["name"] == target.plural()) {
                if found["verbs"].is_array()
                    && ["list", "watch"].iter().any(|verb| !list(&found["verbs"]).any(|can| can == verb))
                {
                    return Err(Failure::Setup(format!(
                        "the cluster cannot both list and watch {target}, so ksr cannot reflect it; remove its entry"
                    )));
                }
                let kind = found["kind"].as_str().unwrap_or_default();
                return Ok(Some(served(api_version, kind, found["namespaced"] == true)));
            }
        }
        Ok::<_, Failure>(None)
    };
    if let Some(found) = find(versions).await? {
        return Ok(found);
    }
    if let Target::Named { .. } = target
        && let Some(meant) = name_meant(api, target).await
    {
        return Err(Failure::Setup(format!("the cluster has no resource {target}: write `resource: {meant}`")));
    }
    if target.group().is_empty() {
        return Err(Failure::Setup(format!(
            "the core API group has no resource {target}: write its plural name and group, as in widgets.example.com"
        )));
    }
    // If the resource is served at another version, its objects still exist, so it must not count as removed.
    if let Target::Named { group, version: Some(version), .. } = target
        && let Some(Served { api_version, .. }) = find(versions_of(api, group).await?).await?
    {
        return Err(Failure::Setup(format!(
            "the cluster serves {target} at {api_version} and not at {version}: change or remove `version`"
        )));
    }
    // A server that is starting or stopping omits resources from discovery, so only a ready server is believed.
    api.get("/readyz", "*/*").await?;
    Err(Failure::NotServed(target.to_string()))
}

/// Returns the full name of the resource that kubectl would understand `target` to mean.
async fn name_meant(api: &Api, target: &Target) -> Option<String> {
    let name = target.plural();
    let group = target.group();
    let mut groups = vec![group.to_owned()];
    if group.is_empty() {
        let all = document(api, "/apis").await.ok()?;
        groups.extend(list(&all["groups"]).filter_map(|group| group["name"].as_str().map(str::to_owned)));
    } else {
        groups.push(format!("{group}.k8s.io"));
        // kubectl also accepts a version before the group, as in deployments.v1.apps.
        let (first, rest) = group.split_once('.').unwrap_or((group, ""));
        if first.strip_prefix('v').is_some_and(|number| number.starts_with(|char: char| char.is_ascii_digit())) {
            groups.push(rest.to_owned());
        }
    }
    let answers_to = |resource: &&Value| {
        let names = [&resource["name"], &resource["singularName"], &resource["kind"]].into_iter();
        let mut names = names.chain(list(&resource["shortNames"])).filter_map(Value::as_str);
        // Subresources are skipped, because a subresource has the same kind as its parent.
        resource["name"].as_str().is_some_and(|name| !name.contains('/'))
            && names.any(|known| known.eq_ignore_ascii_case(name))
    };
    for group in groups {
        let versions = if group.is_empty() { Ok(vec!["v1".to_owned()]) } else { versions_of(api, &group).await };
        for api_version in versions.unwrap_or_default() {
            let document = document(api, &version_path(&api_version)).await.unwrap_or_default();
            if let Some(plural) = list(&document["resources"]).find(answers_to).and_then(|found| found["name"].as_str())
            {
                let meant =
                    Target::Named { group: group.clone(), plural: plural.to_owned(), version: None }.to_string();
                return Some(meant).filter(|meant| *meant != target.to_string());
            }
        }
    }
    None
}

/// Returns the versions of a group, with the preferred version first.
async fn versions_of(api: &Api, group: &str) -> Result<Vec<String>, Failure> {
    let document = document(api, &format!("/apis/{group}")).await?;
    let preferred = &document["preferredVersion"];
    let versions = [preferred].into_iter().chain(list(&document["versions"]).filter(|version| *version != preferred));
    Ok(versions.filter_map(|version| version["groupVersion"].as_str().map(str::to_owned)).collect())
}

/// Returns the discovery document at `path`, or null if there is none.
async fn document(api: &Api, path: &str) -> Result<Value, Failure> {
    match api.get(path, JSON).await {
        Ok(reply) => reply.json(MAX_DOCUMENT_BYTES).await,
        Err(failure) if failure.code() == Some(404) => Ok(Value::Null),
        Err(failure) => Err(failure),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
