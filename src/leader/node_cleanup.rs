//! Removes what Contiv-VPP's agents stored for a node that has left the cluster. This is the only
//! place where ksr touches keys that it does not own.

use super::error::Error;
use super::fence::{Leadership, Operation};
use crate::keyspace::{contiv, is_dns_name};

/// Run before the nodes' own keys under `prefix` are deleted: they are the evidence if ksr dies
/// halfway. Each node comes with whether it was seen to go.
pub async fn clean_up_nodes(leadership: &Leadership, prefix: &str, nodes: &[(String, bool)]) -> Result<(), Error> {
    if nodes.is_empty() {
        return Ok(());
    }
    let (allocations, _) = leadership.connection.read_all(contiv::NODE_IDS).await?;
    let allocations: Vec<_> = allocations.iter().filter_map(|kv| Some((name_in(kv.value())?, kv.key()))).collect();
    for (node, seen_to_go) in nodes.iter().filter(|(node, _)| is_dns_name(node)) {
        let ids: Vec<_> = allocations.iter().filter(|(name, _)| name == node).collect();
        if !seen_to_go && ids.is_empty() {
            // A stray key that merely looks like a node's must not cost some agent its data.
            let stored = leadership.connection.get(format!("{prefix}{node}")).await?;
            if stored.and_then(|kv| name_in(kv.value())).as_ref() != Some(node) {
                continue;
            }
        }
        let agent_data = contiv::agent_data(node);
        if agent_data != contiv::OBJECTS {
            leadership.write([Operation::DeletePrefix(agent_data.into())]).await?;
        }
        for (_, key) in ids {
            leadership.write([Operation::Delete(key.to_vec())]).await?;
        }
    }
    Ok(())
}

fn name_in(value: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<serde_json::Value>(value).ok()?.get("name")?.as_str()?.to_owned())
}
