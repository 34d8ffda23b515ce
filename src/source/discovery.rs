//! Asks the cluster whether, and at which version, it serves a resource.

use serde_json::Value;

use super::api::Api;
use super::codec::JSON;
use super::failure::{Failure, malformed};
use super::resource::{Served, Target, version_path};

const MAX_DOCUMENT_BYTES: usize = 8 << 20;

pub async fn resolve(api: &Api, target: &Target) -> Result<Served, Failure> {
    let qualified = |version| target.api_version(version);
    let served = |api_version, kind: &str, namespaced| Served {
        target: target.clone(),
        api_version,
        kind: kind.to_owned(),
        namespaced,
    };
    let versions = match target {
        Target::BuiltIn(kind) if !kind.optional => return Ok(served(qualified("v1"), "", kind.namespaced)),
        Target::Named { version: Some(version), .. } => vec![qualified(version)],
        Target::Named { group, .. } if !group.is_empty() => versions_of(api, group).await?,
        _ => vec![qualified("v1")],
    };
    let find = async |versions: Vec<String>| {
        for api_version in versions {
            let document = document(api, &version_path(&api_version)).await?;
            if let Some(found) = list(&document["resources"]).find(|resource| resource["name"] == target.plural()) {
                let kind = found["kind"].as_str().unwrap_or_default();
                return Ok(Some(served(api_version, kind, found["namespaced"] == true)));
            }
        }
        Ok::<_, Failure>(None)
    };
    if let Some(found) = find(versions).await? {
        return Ok(found);
    }
    if target.group().is_empty() {
        return Err(Failure::Setup(format!(
            "the core API group has no resource {target}: write its plural name and group, as in widgets.example.com"
        )));
    }
    // The objects are still there, so this must not count as a resource that was removed.
    if let Target::Named { group, version: Some(version), .. } = target
        && let Some(Served { api_version, .. }) = find(versions_of(api, group).await?).await?
    {
        return Err(Failure::Setup(format!(
            "the cluster serves {target} at {api_version} and not at {version}: change or remove `version`"
        )));
    }
    // A server that is starting or stopping has gaps in its discovery.
    api.get("/readyz", "*/*").await?;
    Err(Failure::NotServed(target.to_string()))
}

/// The preferred one first.
async fn versions_of(api: &Api, group: &str) -> Result<Vec<String>, Failure> {
    let document = document(api, &format!("/apis/{group}")).await?;
    let preferred = &document["preferredVersion"];
    let versions = [preferred].into_iter().chain(list(&document["versions"]).filter(|version| *version != preferred));
    Ok(versions.filter_map(|version| version["groupVersion"].as_str().map(str::to_owned)).collect())
}

/// Null if it is not there.
async fn document(api: &Api, path: &str) -> Result<Value, Failure> {
    match api.get(path, JSON).await {
        Ok(reply) => serde_json::from_slice(&reply.whole(MAX_DOCUMENT_BYTES).await?).map_err(malformed),
        Err(failure) if failure.code() == Some(404) => Ok(Value::Null),
        Err(failure) => Err(failure),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
