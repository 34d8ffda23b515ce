//! Defines where every key is in etcd. The writer, the client and the commands all use these definitions.

use std::rc::Rc;
use std::sync::Arc;

/// A key is relative to a reflector's prefix. It is held as bytes, because a stray key need not be text.
pub type Key = Rc<[u8]>;
pub type Value = Arc<[u8]>;
/// Turns a stored value into the bytes that ksr would write for the same message. Returns `None` if the value does not
/// decode.
pub type Canonical = fn(&[u8]) -> Option<Vec<u8>>;

pub const DEFAULT_ROOT: &str = "/ksr";
pub const DEFAULT_CLUSTER: &str = "default";
pub const ADDRESSES: &str = "addresses";
pub const PODS_BY_NODE: &str = "pods-by-node";

/// These are the names of a reflector's marker keys under [`ClusterPrefix::status`].
pub mod marker {
    pub const COMPLETE: &str = "complete";
    pub const LIVE: &str = "live";
    /// This key is there while a change to the firewall is written in several transactions.
    pub const UPDATING: &str = "updating";
    /// A custom reflector claims the prefix that is this key's value.
    pub const CLAIM: &str = "prefix";
    /// This key claims a prefix that the reflector shares. It has its own name because earlier releases would purge the
    /// whole of a prefix that is claimed under [`CLAIM`].
    pub const SHARED_CLAIM: &str = "shared-prefix";
    /// This key records that a custom reflector's resource has been served, which distinguishes a removed resource from
    /// a misspelt name.
    pub const RESOURCE: &str = "resource";
}

/// These are the prefixes of the `firewall` reflector's keys, relative to its folder.
pub mod firewall {
    pub const FOLDER: &str = "firewall";
    /// Keys continue with `<node>/<namespace>/<name>`.
    pub const NODES: &str = "nodes/";
    /// This prefix holds what all nodes share, which is [`POLICIES`] and [`PEERS`].
    pub const SETS: &str = "sets/";
    /// Keys continue with `<set>/<name>`.
    pub const POLICIES: &str = "sets/policies/";
    /// Keys continue with `<set>/<namespace>/<name>`, or with `<set>/<node>`.
    pub const PEERS: &str = "sets/peers/";

    /// A rule's order says which tier it is in, as `firewall.proto` promises.
    pub const ADMIN_ORDERS: std::ops::Range<u32> = 1..NETWORK_POLICY_ORDER;
    pub const NETWORK_POLICY_ORDER: u32 = 1_000_000;
    pub const BASELINE_ORDERS: std::ops::Range<u32> = 2_000_000..3_000_000;
}

/// These are the keys and prefixes of Contiv-VPP.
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

/// An API server keeps its own data under this prefix.
pub const REGISTRY: &str = "/registry/";
/// No root may lie under one of these prefixes.
pub const RESERVED: [&str; 3] = [REGISTRY, contiv::AGENTS, contiv::CLUSTER_PREFIX];

/// Returns the folder that holds every cluster of one root.
pub fn v1_folder(root: &str) -> String {
    format!("{}/v1/", root.trim_end_matches('/'))
}

/// This folder lies beside the clusters of a root. No cluster can have its name.
pub const SHARED: &str = "_shared/";

/// A cluster prefix is the folder of one schema of one cluster. ksr keeps its own records there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterPrefix(String);

impl ClusterPrefix {
    pub fn contiv() -> Self {
        Self(contiv::CLUSTER_PREFIX.to_owned())
    }

    /// Returns `<root>/v1/<cluster>/`, or an error if that prefix could overlap keys that are not this cluster's.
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

    /// Returns the `v1` cluster prefix that a key lies in, under any root.
    pub fn of_key(key: &str) -> Option<Self> {
        let (root, rest) = key.split_once("/v1/")?;
        Self::v1(root, rest.split_once('/')?.0).ok().filter(|cluster_prefix| key.starts_with(cluster_prefix.path()))
    }

    /// Returns the folder that holds the prefixes of this cluster and of the root's other clusters.
    pub fn siblings(&self) -> &str {
        self.0.trim_end_matches('/').trim_end_matches(|char| char != '/')
    }

    /// Returns the prefix of another cluster under the same root.
    pub fn sibling(&self, cluster: &str) -> Result<Self, String> {
        Self::v1(self.siblings().strip_suffix("/v1/").unwrap_or_default(), cluster)
    }

    pub fn cluster(&self) -> &str {
        self.0[self.siblings().len()..].trim_end_matches('/')
    }

    /// Returns the folder for the owner records of all this root's reflectors that share `prefix`.
    pub fn shared(&self, prefix: &str) -> String {
        format!("{}{SHARED}{}/", self.siblings(), prefix.replace('%', "%25").replace('/', "%2F"))
    }

    pub fn path(&self) -> &str {
        &self.0
    }

    /// Returns the prefix for the objects of a `v1` reflector, such as `pods`.
    pub fn objects(&self, folder: &str) -> String {
        format!("{}{folder}/", self.0)
    }

    /// Returns the prefix for the markers of a reflector, such as `pods` or `custom/widgets`.
    pub fn status(&self, folder: &str) -> String {
        format!("{}status/{folder}/", self.0)
    }

    /// Returns the key that says that a reflector, such as `pods`, is behind. The key lies apart from the reflector's
    /// other markers, because released agents read everything again whenever one of those markers is written.
    pub fn behind(&self, folder: &str) -> String {
        format!("{}{folder}", self.status("behind"))
    }

    /// Returns the key of a reflector's heartbeat. It lies apart from the markers that released agents watch, so that
    /// it does not wake them.
    pub fn heartbeat(&self, folder: &str) -> String {
        format!("{}{folder}", self.status("heartbeat"))
    }

    /// Returns the prefix for the markers of all custom reflectors.
    pub fn custom_status(&self) -> String {
        self.status("custom")
    }

    /// If `key` is a custom reflector's claim, returns the reflector's name without `custom/`, and the name of the
    /// marker.
    pub fn claimant<'a>(&self, key: &'a str) -> Option<(&'a str, &'a str)> {
        let found = key.strip_prefix(&self.custom_status())?.split_once('/');
        found.filter(|(_, name)| [marker::CLAIM, marker::SHARED_CLAIM].contains(name))
    }

    /// Returns the key that holds the uid of the cluster that the keys belong to.
    pub fn identity(&self) -> String {
        format!("{}identity", self.0)
    }

    pub fn election(&self) -> String {
        format!("{}election/", self.0)
    }

    /// Returns the prefix for the records of the resource versions that each reflector has been written from.
    pub fn all_progress(&self) -> String {
        format!("{}progress/", self.0)
    }

    pub fn progress(&self, reflector: &str) -> String {
        format!("{}{reflector}/", self.all_progress())
    }

    /// Returns the prefix for the records of each key's source objects. See [`owner_record`].
    pub fn owners(&self, reflector: &str) -> String {
        format!("{}owners/{reflector}/", self.0)
    }

    /// Returns the prefix under which each leader reports its state for `ksr status`.
    pub fn reports(&self) -> String {
        format!("{}reports/", self.0)
    }
}

/// Returns `namespace/name`, or only `name` if the namespace is empty.
pub fn object_id(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { [namespace, "/", name].concat() }
}

/// Splits an object's id into its namespace, which may be empty, and its name.
pub fn split_id(id: &str) -> (&str, &str) {
    id.split_once('/').unwrap_or(("", id))
}

/// Returns the name of the record that says that `object` is a source of `key`. No key contains `//`, so the name
/// splits in only one way.
pub fn owner_record(key: &str, object: &str) -> String {
    [key, "//", object].concat()
}

/// Splits the name of an owner record into the key and the object.
pub fn split_owner_record(record: &str) -> Option<(&str, &str)> {
    record.split_once("//")
}

/// Says how an object's namespace and name map to a key, relative to its reflector's prefix, and how a key maps back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Keys have the form `[<namespace>/]<name>`.
    Plain,
    /// Keys have the form `<node>/<namespace>/<name>`.
    ByNode,
    /// Keys have the form `<name>[/namespace/<namespace>]`.
    Contiv,
    /// Keys have the form `<name>-namespace-<namespace>`.
    Sfc,
    /// The keys do not say which object they come from.
    Free,
}

impl Layout {
    pub fn keys_can_clash(self) -> bool {
        matches!(self, Self::Sfc | Self::Free)
    }

    /// Returns an object's key, or `None` if the key depends on more than the namespace and the name.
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

    /// Returns the ids of all the objects that could have this key. The list is empty if the key does not identify an
    /// object.
    pub fn object_ids(self, key: &str) -> Vec<String> {
        const SEPARATOR: &str = "-namespace-";
        let (namespace, name) = self.split(key);
        match self {
            Self::Free => Vec::new(),
            // Both names and namespaces can contain the separator.
            Self::Sfc if key.contains(SEPARATOR) => {
                let starts = (0..key.len()).filter(|start| key.as_bytes()[*start..].starts_with(SEPARATOR.as_bytes()));
                starts.map(|start| object_id(&key[start + SEPARATOR.len()..], &key[..start])).collect()
            }
            _ => vec![object_id(namespace, name)],
        }
    }

    /// Splits a key into the namespace and the name.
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

/// Returns whether `name` is a DNS subdomain name, as the name of every node and namespace is.
pub fn is_dns_name(name: &str) -> bool {
    let label = |label: &str| {
        let allowed = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        allowed && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(label)
}

/// Returns whether one of two prefixes lies inside the other.
pub fn overlap(one: &str, other: &str) -> bool {
    one.starts_with(other) || other.starts_with(one)
}
