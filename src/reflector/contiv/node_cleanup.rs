//! Finds what Contiv-VPP's agents stored for a node that has left the cluster, so that it is deleted too.
//!
//! This is the only place where ksr touches keys that it does not own. The node's own key is deleted last. So if a
//! leader dies halfway, the next leader finds that key and finishes the cleanup.

use crate::etcd::{Connection, Error, KeyRange};
use crate::keyspace::{contiv, is_dns_name};
use crate::reflector::hooks::{BeforeDelete, DeletedKey};

pub const FOLDER: &str = "k8s/node/";
pub const HOOK: BeforeDelete =
    BeforeDelete { prefix: contiv::AGENTS, find: |connection, deleted| Box::pin(agents_keys(connection, deleted)) };

async fn agents_keys(connection: &Connection, deleted: &[DeletedKey]) -> Result<Vec<KeyRange>, Error> {
    let (allocations, _) = connection.read_all(contiv::NODE_IDS).await?;
    let allocations: Vec<_> =
        allocations.iter().filter_map(|kv| Some((name_in(kv.value())?, kv.key_str().ok()?))).collect();
    let mut found = Vec::new();
    for DeletedKey { key, had_object } in deleted {
        let node = &key[contiv::OBJECTS.len() + FOLDER.len()..];
        let ids: Vec<_> = allocations.iter().filter(|(name, _)| name == node).collect();
        // A stray key that only looks like a node's key must not cause an agent's data to be deleted.
        let is_node = *had_object
            || !ids.is_empty()
            || connection.get(key.as_str()).await?.and_then(|kv| name_in(kv.value())).as_deref() == Some(node);
        if is_node && is_dns_name(node) {
            found.extend(Some(contiv::agent_data(node)).filter(|data| data != contiv::OBJECTS).map(KeyRange::Prefix));
            found.extend(ids.iter().map(|(_, key)| KeyRange::Key((*key).to_owned())));
        }
    }
    Ok(found)
}

fn name_in(value: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<serde_json::Value>(value).ok()?.get("name")?.as_str()?.to_owned())
}
