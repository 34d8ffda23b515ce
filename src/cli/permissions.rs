//! Works out the keys that an etcd role must cover, for `ksr check` and `ksr grant`.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::etcd::{Access, KeyRange, Permission};
use crate::keyspace::{PODS_BY_NODE, firewall};
use crate::reflector::{PrefixKind, Reflector, cluster_prefixes};

/// Returns the prefixes that the reflectors read and write.
pub fn written_prefixes(reflectors: &[Rc<Reflector>]) -> Vec<String> {
    let mut prefixes: BTreeSet<_> =
        cluster_prefixes(reflectors).into_iter().map(|cluster_prefix| cluster_prefix.path().to_owned()).collect();
    for reflector in reflectors {
        prefixes.insert(reflector.storage.prefix.clone());
        prefixes.extend(reflector.storage.records().map(str::to_owned));
        let hooks = reflector.storage.hooks;
        prefixes.extend(hooks.before_delete.map(|hook| hook.prefix.to_owned()));
        prefixes.extend(hooks.report.map(|report| report.key.to_owned()));
    }
    // In sorted order, a prefix comes just before the longer prefixes that it covers.
    let mut prefixes = Vec::from_iter(prefixes);
    prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
    prefixes
}

pub fn for_writer(reflectors: &[Rc<Reflector>]) -> BTreeSet<Permission> {
    let mut permissions = BTreeSet::new();
    for prefix in written_prefixes(reflectors) {
        permissions.insert(Permission { keys: KeyRange::Prefix(prefix), access: Access::ReadWrite });
    }
    // A custom reflector must see the claims of the root's other clusters, or two could write one prefix.
    for reflector in reflectors.iter().filter(|reflector| reflector.storage.prefix_kind != PrefixKind::BuiltIn) {
        let keys = KeyRange::Prefix(reflector.storage.cluster_prefix.siblings().to_owned());
        permissions.insert(Permission { keys, access: Access::Read });
    }
    permissions
}

/// With a `node`, the kinds that are stored by node are narrowed to that node's part.
pub fn for_reader(reflectors: &[Rc<Reflector>], node: Option<&str>) -> BTreeSet<Permission> {
    let mut key_ranges = Vec::new();
    for reflector in reflectors {
        let prefix = &reflector.storage.prefix;
        let under = |rest: &str| KeyRange::Prefix(format!("{prefix}{rest}"));
        key_ranges.extend(match (reflector.status_folder(), node) {
            (Some(firewall::FOLDER), Some(node)) => {
                vec![under(&format!("{}{node}/", firewall::NODES)), under(firewall::SETS)]
            }
            (Some(PODS_BY_NODE), Some(node)) => vec![under(&format!("{node}/"))],
            (Some("nodes"), Some(node)) => vec![KeyRange::Key(format!("{prefix}{node}"))],
            _ => vec![under("")],
        });
        if let Some(folder) = reflector.status_folder() {
            let cluster_prefix = &reflector.storage.cluster_prefix;
            key_ranges.push(KeyRange::Prefix(cluster_prefix.status(folder)));
            key_ranges.push(KeyRange::Key(cluster_prefix.heartbeat(folder)));
            // A released Rust client watches this marker of every kind.
            key_ranges.push(KeyRange::Prefix(cluster_prefix.behind("")));
        }
    }
    key_ranges.into_iter().map(|keys| Permission { keys, access: Access::Read }).collect()
}
