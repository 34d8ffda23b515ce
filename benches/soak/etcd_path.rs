//! Leads one client of etcd to each member through a relay.

use harness::{Etcd, Relay};

pub struct EtcdPath([Relay; 3]);

impl EtcdPath {
    pub async fn to(members: [&Etcd; 3]) -> Self {
        Self([Relay::to(members[0].port).await, Relay::to(members[1].port).await, Relay::to(members[2].port).await])
    }

    pub fn relays(&self) -> &[Relay; 3] {
        &self.0
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.0.iter().map(Relay::endpoint).collect()
    }

    pub fn cut_all_but_last(&self) {
        self.0[..2].iter().for_each(Relay::cut);
    }
}
