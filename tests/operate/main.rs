//! Tests the commands and the admin port, as an operator uses them.

mod admin;
mod browser;
mod check;
mod demo;
mod diff;
mod explain;
mod get;
mod manifests;
mod page;
mod preview;
mod purge;
mod status;
mod support;
mod usage;
