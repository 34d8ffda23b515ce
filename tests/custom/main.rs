//! Tests the selection of objects, and custom reflectors, against real servers.

mod definitions;
mod dns;
mod limits;
mod ownership;
mod recipes;
mod selection;
mod shaping;
mod sharing;
mod start_up;
mod support;
mod tenants;
