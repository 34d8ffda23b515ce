//! Lists the steps that can be measured.

use std::fmt;

use clap::ValueEnum;

/// The steps run in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Step {
    /// From the start of the process until an empty etcd has every key, beside the floor and the informers
    Cold,
    /// Peak memory through a forced relist (ksr only)
    Relist,
    /// From a change to its key, for 5,000 changes one at a time
    Idle,
    /// From a change to its key, at 500 changes a second
    Loaded,
    /// 5,000 changes, as fast as they can be written
    Burst,
    /// A restart on a full store
    Restart,
    /// etcd comes back with no data
    Refill,
    /// The API server sending the pods whole, in pages, and as a streaming list
    Lists,
    /// The cold sync of a custom reflector with CEL (ksr only)
    Custom,
    /// Other kinds, while objects that are costly for CEL keep coming (ksr only)
    Hostile,
    /// Another namespace's revocations, while a tenant creates costly policies, pods and ConfigMaps (ksr only)
    Tenants,
    /// The firewall with and without 20 cluster-wide policies, and `ksr impact` (ksr only)
    ClusterPolicies,
    /// One firewall agent, beside one with informers (ksr only)
    Agent,
    /// One agent that knows who has every address, beside one with informers (ksr only)
    Addresses,
    /// Many firewall agents under churn and through faults, on a cluster with a node for each (ksr only)
    Fleet,
    /// The largest fleet with TLS on two replicas, of which one is killed (ksr only)
    Replicas,
    /// The firewall, on clusters of its own with many policies (ksr only)
    Firewall,
    /// A packet's verdict and a snapshot after one change, in both clients, with no server (ksr only)
    Verdicts,
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("no step is hidden").get_name())
    }
}
