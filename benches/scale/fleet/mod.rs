//! Measures firewall agents, on ksr's client and on informers.

mod agents;
mod churn;
mod churn_run;
mod faults;
mod growth;
mod informers;
mod replicas;
mod single;
mod site;

pub use agents::Language;
pub use growth::{Plan, grow};
pub use replicas::lose_a_replica;
pub use single::{be_agent, compare_one};
pub use site::Route;
