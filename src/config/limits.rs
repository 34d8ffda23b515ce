//! Defines the firewall's limits. `docs/firewall.md` explains each of them.

use serde::{Deserialize, Deserializer};

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct FirewallLimits {
    #[serde(deserialize_with = "number")]
    pub broad_selectors: usize,
    #[serde(deserialize_with = "number")]
    pub selectors_per_label: usize,
    #[serde(deserialize_with = "number")]
    pub matches: usize,
    #[serde(deserialize_with = "number")]
    pub matches_per_pod: usize,
    #[serde(deserialize_with = "number")]
    pub ranges: usize,
    #[serde(deserialize_with = "number")]
    pub size_mib: usize,
    #[serde(deserialize_with = "number")]
    pub labels: usize,
    #[serde(deserialize_with = "number")]
    pub total_matches: usize,
    #[serde(deserialize_with = "number")]
    pub total_matches_per_pod: usize,
    #[serde(deserialize_with = "number")]
    pub total_size_mib: usize,
    #[serde(deserialize_with = "number")]
    pub cluster_broad_selectors: usize,
}

impl Default for FirewallLimits {
    fn default() -> Self {
        Self {
            broad_selectors: 12,
            selectors_per_label: 100,
            matches: 20_000,
            matches_per_pod: 16,
            ranges: 100_000,
            size_mib: 16,
            labels: 500,
            total_matches: 100_000,
            total_matches_per_pod: 24,
            total_size_mib: 128,
            cluster_broad_selectors: 64,
        }
    }
}

/// A limit has at most 32 bits, so that it can be multiplied by a number of pods or bytes without overflow.
fn number<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    u32::deserialize(input).map(|number| number as usize)
}
