//! Warns about a node that the cluster does not have, whose view would otherwise look current and empty.

use super::attempt::Attempt;
use crate::client::resource::Resource;
use crate::etcd::{Error, KeyRange, Member, unless_denied};
use crate::keyspace::ClusterPrefix;
use crate::keyspace::marker::COMPLETE;
use crate::messages::v1::Node;

impl<M: Member> Attempt<'_, M> {
    /// Checks each node once. Only a node without keys of its own costs a read.
    pub async fn check_node_names(&mut self, cluster_prefix: &ClusterPrefix) -> Result<(), Error> {
        while let Some((node, key_ranges)) = self.mirror.unchecked_nodes.first_key_value() {
            if !key_ranges.iter().any(|key_range| self.mirror.keys().has_key_in(key_range)) {
                self.check_node_name(cluster_prefix, node).await?;
            }
            self.mirror.unchecked_nodes.pop_first();
        }
        Ok(())
    }

    async fn check_node_name(&self, cluster_prefix: &ClusterPrefix, node: &str) -> Result<(), Error> {
        let key = KeyRange::Key(cluster_prefix.objects(Node::PLURAL) + node);
        let complete = KeyRange::Key(cluster_prefix.status(Node::PLURAL) + COMPLETE);
        let (records, _) = unless_denied(self.read([&key, &complete], 0).await)?;
        let has = |key_range: &KeyRange| records.iter().any(|record| key_range.contains(&record.key));
        let cluster = cluster_prefix.cluster();
        let finding = match (has(&key), has(&complete)) {
            (true, _) => return Ok(()),
            (false, true) => format!("the cluster {cluster:?} has no node {node:?}"),
            (false, false) => {
                format!("the cluster {cluster:?} has no pod on a node {node:?}, and its nodes cannot be read")
            }
        };
        self.mailbox.log.warn(&format!("{finding}; check the node's name"));
        Ok(())
    }
}
