//! Finds the custom reflectors that claim keys in a shared prefix but are not running, such as those of a cluster that
//! was renamed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use serde::Serialize;

use crate::etcd::{Connection, Error, unless_denied};
use crate::leader::is_wanted;
use crate::reflector::Reflector;
use crate::sharing::{RecordName, Sharer};

#[derive(Serialize)]
pub struct AbsentOwner {
    cluster: String,
    reflector: String,
    pub prefix: String,
    keys: usize,
}

/// Returns the absent owners in the prefixes that `reflectors` share. The result omits `reflectors` themselves, and any
/// folder that the etcd role may not read.
pub async fn absent_owners(connection: &Connection, reflectors: &[Rc<Reflector>]) -> Result<Vec<AbsentOwner>, Error> {
    let own: Vec<_> =
        reflectors.iter().filter_map(|each| Some((&each.storage.cluster_prefix, each.storage.sharer()?))).collect();
    let prefixes: BTreeMap<_, _> =
        own.iter().map(|(cluster_prefix, sharer)| (&sharer.prefix, *cluster_prefix)).collect();
    let mut absent = Vec::new();
    for (prefix, own_cluster_prefix) in prefixes {
        let folder = own_cluster_prefix.shared(prefix);
        for ((cluster, entry), keys) in claimants_without_presence(connection, &folder).await? {
            let Ok(cluster_prefix) = own_cluster_prefix.sibling(&cluster) else { continue };
            let sharer = Sharer::new(&cluster_prefix, &entry, prefix);
            let is_own = own.iter().any(|(_, own)| own.folder == sharer.folder && own.signature == sharer.signature);
            // A running sharer has no presence record while it is still listing, or while one of its objects fails. It
            // is a candidate in the leader election even then.
            if !is_own && !unless_denied(is_wanted(connection, &cluster_prefix, &sharer.elected_prefix()).await)? {
                let reflector = format!("custom/{entry}");
                absent.push(AbsentOwner { cluster, reflector, prefix: prefix.clone(), keys });
            }
        }
    }
    Ok(absent)
}

/// Returns the number of keys claimed by each sharer that has no presence record, by cluster and entry.
async fn claimants_without_presence(
    connection: &Connection,
    folder: &str,
) -> Result<BTreeMap<(String, String), usize>, Error> {
    let (records, _) = unless_denied(connection.read_all(folder).await)?;
    let mut keys = BTreeMap::<_, BTreeSet<_>>::new();
    let mut present = BTreeSet::new();
    for record in records.iter().filter_map(|kv| RecordName::parse(kv.key_str().ok()?.strip_prefix(folder)?)) {
        match record.key {
            Some(key) => keys.entry((record.cluster, record.entry)).or_default().insert(key),
            None => present.insert((record.cluster, record.entry)),
        };
    }
    keys.retain(|owner, _| !present.contains(owner));
    Ok(keys.into_iter().map(|((cluster, entry), keys)| ((cluster.to_owned(), entry.to_owned()), keys.len())).collect())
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
