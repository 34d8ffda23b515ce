//! Finds the entries that have keys in a shared prefix and are not running, such as a renamed cluster's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use serde::Serialize;

use crate::etcd::{Connection, Error};
use crate::keyspace::ClusterPrefix;
use crate::leader::{Candidacy, candidates};
use crate::reflector::Reflector;
use crate::sharing::{Record, Sharer};

#[derive(Serialize)]
pub struct AbsentOwner {
    cluster: String,
    reflector: String,
    pub prefix: String,
    keys: usize,
}

/// Leaves out `reflectors` themselves, and what the etcd role may not read.
pub async fn absent_owners(connection: &Connection, reflectors: &[Rc<Reflector>]) -> Result<Vec<AbsentOwner>, Error> {
    let own: Vec<_> =
        reflectors.iter().filter_map(|each| Some((&each.storage.cluster_prefix, each.storage.sharer()?))).collect();
    let prefixes: BTreeMap<_, _> =
        own.iter().map(|(cluster_prefix, sharer)| (&sharer.prefix, *cluster_prefix)).collect();
    let mut absent = Vec::new();
    for (prefix, own_cluster_prefix) in prefixes {
        for ((cluster, entry), keys) in
            claimants_without_presence(connection, &own_cluster_prefix.shared(prefix)).await?
        {
            let Ok(cluster_prefix) = own_cluster_prefix.sibling(&cluster) else { continue };
            let sharer = Sharer::new(&cluster_prefix, &entry, prefix);
            let is_own = own.iter().any(|(_, own)| own.folder == sharer.folder && own.signature == sharer.signature);
            if !is_own && !is_in_election(connection, &cluster_prefix, &sharer).await? {
                absent.push(AbsentOwner {
                    cluster,
                    reflector: format!("custom/{entry}"),
                    prefix: prefix.clone(),
                    keys,
                });
            }
        }
    }
    Ok(absent)
}

/// By cluster and entry, with how many keys each gives.
async fn claimants_without_presence(
    connection: &Connection,
    folder: &str,
) -> Result<BTreeMap<(String, String), usize>, Error> {
    let records = match connection.read_all(folder).await {
        Err(Error::Denied) => Vec::new(),
        outcome => outcome?.0,
    };
    let (mut keys, mut present) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
    for record in records.iter().filter_map(|kv| Record::parse(kv.key_str().ok()?.strip_prefix(folder)?)) {
        match record.key {
            Some(key) => keys.entry((record.cluster, record.entry)).or_default().insert(key),
            None => present.insert((record.cluster, record.entry)),
        };
    }
    keys.retain(|owner, _| !present.contains(owner));
    Ok(keys.into_iter().map(|((cluster, entry), keys)| ((cluster.to_owned(), entry.to_owned()), keys.len())).collect())
}

/// One that is still listing, or has an object that fails, runs without a record of its presence.
async fn is_in_election(
    connection: &Connection,
    cluster_prefix: &ClusterPrefix,
    sharer: &Sharer,
) -> Result<bool, Error> {
    match candidates(connection, std::slice::from_ref(cluster_prefix)).await {
        Ok((keys, _)) => Ok(keys.iter().filter_map(Candidacy::of).any(|each| each.wants(&sharer.elected_prefix()))),
        Err(Error::Denied) => Ok(false),
        Err(error) => Err(error),
    }
}

impl fmt::Display for AbsentOwner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { cluster, reflector, prefix, keys } = self;
        write!(
            out,
            "{reflector} of cluster {cluster} seems not running, and gives {keys} of the keys under {prefix}; \
             if it is gone for good, run `ksr purge {reflector} --cluster {cluster} --yes`"
        )
    }
}
