//! Where every key is in etcd, for the writer, the client and the commands alike.

use std::rc::Rc;
use std::sync::Arc;

/// A key, relative to a reflector's prefix. Bytes, because a stray key need not be text.
pub type Key = Rc<[u8]>;
pub type Value = Arc<[u8]>;
/// Turns a stored value into the bytes that ksr would write for the same message, if it decodes.
pub type Canonical = fn(&[u8]) -> Option<Vec<u8>>;

pub const DEFAULT_ROOT: &str = "/ksr";
pub const DEFAULT_CLUSTER: &str = "default";
pub const PODS_BY_NODE: &str = "pods-by-node";

/// The names of a reflector's keys under [`ClusterPrefix::status`].
pub mod marker {
    pub const COMPLETE: &str = "complete";
    pub const LIVE: &str = "live";
    /// A custom reflector's claim on the prefix that is this key's value.
    pub const CLAIM: &str = "prefix";
    /// The same, for a prefix that it shares. Earlier releases would purge all of a prefix under [`CLAIM`].
    pub const SHARED_CLAIM: &str = "shared-prefix";
    /// A custom reflector's resource has been served, which tells one that was removed from a misspelt one.
    pub const RESOURCE: &str = "resource";
}

/// The keys of the `firewall` reflector, within its folder.
pub mod firewall {
    pub const FOLDER: &str = "firewall";
    /// Then `<node>/<namespace>/<name>`.
    pub const NODES: &str = "nodes/";
    /// What all nodes share: the next two.
    pub const SETS: &str = "sets/";
    /// Then `<set>/<name>`.
    pub const POLICIES: &str = "sets/policies/";
    /// Then `<set>/<namespace>/<name>`.
    pub const PEERS: &str = "sets/peers/";
}

/// The keys of Contiv-VPP.
pub mod contiv {
    pub const CLUSTER_PREFIX: &str = "/contiv-ksr/";
    /// Each agent has a folder here.
    pub const AGENTS: &str = "/vnf-agent/";
    pub const OBJECTS: &str = "/vnf-agent/contiv-ksr/";
    pub const NODE_IDS: &str = "/vnf-agent/contiv-ksr/allocatedIDs/";
    pub const GAUGES: &str = "/vnf-agent/contiv-ksr/status/gauges";

    pub fn agent_data(node: &str) -> String {
        format!("{AGENTS}{node}/")
    }
}

/// Where an API server keeps its own data.
pub const REGISTRY: &str = "/registry/";
/// No root lies under one of these.
pub const RESERVED: [&str; 3] = [REGISTRY, contiv::AGENTS, contiv::CLUSTER_PREFIX];

/// The folder that holds every cluster of one root.
pub fn v1_folder(root: &str) -> String {
    format!("{}/v1/", root.trim_end_matches('/'))
}

/// Beside the clusters of a root, and not a name that one can have.
pub const SHARED: &str = "_shared/";

/// The folder of one schema of one cluster, where ksr keeps its own records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterPrefix(String);

impl ClusterPrefix {
    pub fn contiv() -> Self {
        Self(contiv::CLUSTER_PREFIX.to_owned())
    }

    /// `<root>/v1/<cluster>/`, if it cannot overlap another cluster's.
    pub fn v1(root: &str, cluster: &str) -> Result<Self, String> {
        if !is_dns_name(cluster) || cluster.len() > 63 {
            return Err(format!(
                "cluster: {cluster:?} could overlap another cluster's keys; \
                 use up to 63 lower-case letters, digits, '-' and '.', such as \"prod-eu\""
            ));
        }
        let root = root.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(root);
        let plain = |part: &str| {
            !part.trim_matches('.').is_empty()
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if !root.strip_prefix('/').is_some_and(|path| path.split('/').all(plain)) {
            return Err(format!(
                "root: {root:?} must be a path of letters, digits, '-', '_' and '.', such as \"/ksr\""
            ));
        }
        let path = format!("{}{cluster}/", v1_folder(root));
        if root.split('/').any(|part| part == "v1") || RESERVED.iter().any(|reserved| path.starts_with(reserved)) {
            return Err(format!(
                "root: {root:?} could overlap keys that are not this cluster's; \
                 choose one with no \"v1\" part, outside {}",
                RESERVED.join(", ")
            ));
        }
        Ok(Self(path))
    }

    /// The `v1` cluster prefix that a key lies in, under any root.
    pub fn of_key(key: &str) -> Option<Self> {
        let (root, rest) = key.split_once("/v1/")?;
        Self::v1(root, rest.split_once('/')?.0).ok().filter(|cluster_prefix| key.starts_with(cluster_prefix.path()))
    }

    /// The folder that holds this cluster prefix and those of the root's other clusters.
    pub fn siblings(&self) -> &str {
        self.0.trim_end_matches('/').trim_end_matches(|char| char != '/')
    }

    /// The cluster prefix of another cluster under the same root.
    pub fn sibling(&self, cluster: &str) -> Result<Self, String> {
        Self::v1(self.siblings().strip_suffix("/v1/").unwrap_or_default(), cluster)
    }

    pub fn cluster(&self) -> &str {
        self.0[self.siblings().len()..].trim_end_matches('/')
    }

    /// The owner records of all the reflectors of this root that share `prefix`.
    pub fn shared(&self, prefix: &str) -> String {
        format!("{}{SHARED}{}/", self.siblings(), prefix.replace('%', "%25").replace('/', "%2F"))
    }

    pub fn path(&self) -> &str {
        &self.0
    }

    /// The objects of a `v1` reflector, such as `pods`.
    pub fn objects(&self, folder: &str) -> String {
        format!("{}{folder}/", self.0)
    }

    /// The markers of `pods`, or of `custom/widgets`.
    pub fn status(&self, folder: &str) -> String {
        format!("{}status/{folder}/", self.0)
    }

    /// The key that says that `pods` is behind. It lies apart from the other markers, because a released
    /// agent reads everything again whenever one of those is written.
    pub fn behind(&self, folder: &str) -> String {
        format!("{}{folder}", self.status("behind"))
    }

    /// The markers of all custom reflectors.
    pub fn custom_status(&self) -> String {
        self.status("custom")
    }

    /// The name of the custom reflector, without `custom/`, whose claim `key` is, and which marker that is.
    pub fn claimant<'a>(&self, key: &'a str) -> Option<(&'a str, &'a str)> {
        let found = key.strip_prefix(&self.custom_status())?.split_once('/');
        found.filter(|(_, name)| [marker::CLAIM, marker::SHARED_CLAIM].contains(name))
    }

    /// The uid of the cluster that the keys belong to.
    pub fn identity(&self) -> String {
        format!("{}identity", self.0)
    }

    pub fn election(&self) -> String {
        format!("{}election/", self.0)
    }

    /// The resource versions that each reflector has been written from.
    pub fn all_progress(&self) -> String {
        format!("{}progress/", self.0)
    }

    pub fn progress(&self, reflector: &str) -> String {
        format!("{}{reflector}/", self.all_progress())
    }

    /// Which object gives which of a reflector's keys. See [`owner_record`].
    pub fn owners(&self, reflector: &str) -> String {
        format!("{}owners/{reflector}/", self.0)
    }

    /// What each leader says of itself, for `ksr status`.
    pub fn reports(&self) -> String {
        format!("{}reports/", self.0)
    }
}

/// `namespace/name`, or `name`.
pub fn object_id(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { [namespace, "/", name].concat() }
}

/// The namespace, which may be empty, and the name.
pub fn split_id(id: &str) -> (&str, &str) {
    id.split_once('/').unwrap_or(("", id))
}

/// The name of the record that `object` gives `key`. No key has an empty part, so it splits only one way.
pub fn owner_record(key: &str, object: &str) -> String {
    [key, "//", object].concat()
}

/// The key and the object.
pub fn split_owner_record(record: &str) -> Option<(&str, &str)> {
    record.split_once("//")
}

/// How an object's namespace and name make a key, relative to its reflector's prefix, and back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// `[<namespace>/]<name>`
    Plain,
    /// `<node>/<namespace>/<name>`
    ByNode,
    /// `<name>[/namespace/<namespace>]`
    Contiv,
    /// `<name>-namespace-<namespace>`
    Sfc,
    /// The keys do not say which object they come from.
    Free,
}

impl Layout {
    pub fn keys_can_clash(self) -> bool {
        matches!(self, Self::Sfc | Self::Free)
    }

    /// `None` where the key takes more than the names.
    pub fn key(self, namespace: &str, name: &str) -> Option<String> {
        match self {
            Self::ByNode | Self::Free => None,
            _ if namespace.is_empty() => Some(name.to_owned()),
            Self::Plain => Some([namespace, "/", name].concat()),
            Self::Contiv => Some([name, "/namespace/", namespace].concat()),
            Self::Sfc => Some([name, "-namespace-", namespace].concat()),
        }
    }

    pub fn key_by_node(node: &str, namespace: &str, name: &str) -> String {
        [node, "/", namespace, "/", name].concat()
    }

    /// The ids of all the objects that could have this key. Empty if the key does not say.
    pub fn object_ids(self, key: &str) -> Vec<String> {
        const SEPARATOR: &str = "-namespace-";
        let (namespace, name) = self.split(key);
        match self {
            Self::Free => Vec::new(),
            // Names and namespaces can both have the separator in them.
            Self::Sfc if key.contains(SEPARATOR) => {
                let starts = (0..key.len()).filter(|start| key.as_bytes()[*start..].starts_with(SEPARATOR.as_bytes()));
                starts.map(|start| object_id(&key[start + SEPARATOR.len()..], &key[..start])).collect()
            }
            _ => vec![object_id(namespace, name)],
        }
    }

    /// The namespace and the name.
    pub fn split(self, key: &str) -> (&str, &str) {
        let name_first = |separator| key.rsplit_once(separator).map(|(name, namespace)| (namespace, name));
        let parts = match self {
            Self::Plain => key.split_once('/'),
            Self::ByNode => key.split_once('/').and_then(|(_, rest)| rest.split_once('/')),
            Self::Contiv => name_first("/namespace/"),
            Self::Sfc => name_first("-namespace-"),
            Self::Free => None,
        };
        parts.unwrap_or(("", key))
    }
}

/// Whether Kubernetes would take it as the name of a node or a namespace.
pub fn is_dns_name(name: &str) -> bool {
    let label = |label: &str| {
        let allowed = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        allowed && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(label)
}

/// Whether one of two prefixes lies inside the other.
pub fn overlap(one: &str, other: &str) -> bool {
    one.starts_with(other) || other.starts_with(one)
}
