//! Tests the selection of objects, and custom reflectors, against real servers.

mod coredns;
mod definitions;
mod dns;
mod dns_random;
mod limits;
mod ownership;
mod recipes;
mod selection;
mod shaping;
mod sharing;
mod start_up;
mod support;
mod tenants;
