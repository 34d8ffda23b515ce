//! Where things are in etcd, for the reflector and its readers alike.

pub const DEFAULT_ROOT: &str = "/ksr";
pub const DEFAULT_CLUSTER: &str = "default";
pub const PODS_BY_NODE: &str = "pods-by-node";
pub const COMPLETE: &str = "complete";
pub const LIVE: &str = "live";

/// Prefixes that belong to the API server and to Contiv-VPP.
const RESERVED: [&str; 3] = ["/registry/", "/vnf-agent/", "/contiv-ksr/"];

/// `<root>/v1/<cluster>/`, if it cannot overlap another cluster's.
pub fn cluster_prefix(root: &str, cluster: &str) -> Result<String, String> {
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
        return Err(format!("root: {root:?} must be a path of letters, digits, '-', '_' and '.', such as \"/ksr\""));
    }
    let prefix = format!("{root}/v1/{cluster}/");
    if root.split('/').any(|part| part == "v1") || RESERVED.iter().any(|reserved| prefix.starts_with(reserved)) {
        return Err(format!(
            "root: {root:?} could overlap keys that are not this cluster's; \
             choose one with no \"v1\" part, outside {}",
            RESERVED.join(", ")
        ));
    }
    Ok(prefix)
}

pub fn status_prefix(cluster_prefix: &str, resource: &str) -> String {
    format!("{cluster_prefix}status/{resource}/")
}

/// Whether Kubernetes would take it as the name of a node or a namespace.
pub fn is_dns_name(name: &str) -> bool {
    let label = |label: &str| {
        let allowed = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        allowed && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(label)
}
