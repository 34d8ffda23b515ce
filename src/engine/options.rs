//! Defines the settings that the engine needs.

use std::num::NonZeroU32;

use prometheus::HistogramVec;

pub struct Options {
    /// This is the name by which other instances know this one.
    pub instance: String,
    pub writes_per_second: Option<NonZeroU32>,
    pub commit_seconds: HistogramVec,
}
