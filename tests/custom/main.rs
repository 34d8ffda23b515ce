//! Selecting objects, and reflectors that the configuration defines, against real servers.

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
