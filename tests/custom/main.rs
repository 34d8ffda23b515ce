//! Selecting objects, and reflectors that the configuration defines, against real servers.

mod definitions;
mod ownership;
mod recipes;
mod selection;
mod shaping;
mod start_up;
mod support;
