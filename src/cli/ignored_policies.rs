//! Looks for cluster-wide policies that the firewall does not enforce.

use crate::config::Settings;
use crate::reflector::cluster_policy::{GROUP, PLURAL};
use crate::source::{Api, Failure, Scope, Target, list_once, resolve};

pub struct Ignored {
    pub resource: String,
    pub detail: String,
}

pub async fn ignored_policies(api: &Api, settings: &Settings) -> Vec<Ignored> {
    let convert = "write them as ClusterNetworkPolicies";
    let mut resources = vec![("adminnetworkpolicies", convert), ("baselineadminnetworkpolicies", convert)];
    resources.extend((!settings.cluster_policies).then_some((PLURAL, "set `firewall: {cluster-policies: true}`")));
    let mut all = Vec::new();
    for (plural, advice) in resources {
        let target = Target::Named { group: GROUP.to_owned(), plural: plural.to_owned(), version: None };
        let listed = async { list_once(api, &resolve(api, &target).await?, &Scope::default()).await }.await;
        let detail = match &listed {
            Ok(items) if items.is_empty() => continue,
            Err(Failure::NotServed(_)) => continue,
            Ok(items) => format!(
                "the firewall ignores the cluster's {} {plural}, such as {}; {advice}",
                items.len(),
                items[0].name
            ),
            Err(failure) => format!(
                "the firewall would ignore any {plural}, and cannot look for them ({failure}); if there are some, {advice}"
            ),
        };
        all.push(Ignored { resource: target.to_string(), detail });
    }
    all
}
