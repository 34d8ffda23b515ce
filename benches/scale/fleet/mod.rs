//! Measures firewall agents, on ksr's client and on informers.

mod agents;
mod churn;
mod churn_run;
mod faults;
mod growth;
mod informers;
mod single;
mod site;

pub use agents::Language;
pub use growth::{Plan, grow};
pub use single::{be_agent, compare_one};
pub use site::Route;
