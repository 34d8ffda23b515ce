//! Converts ServiceCIDRs to the v1 schema.

use crate::config::Settings;
use crate::messages::v1::ServiceCidr;
use crate::reflector::definition::Reflector;
use crate::reflector::fields::part;
use crate::reflector::v1::addresses::cidr;
use crate::reflector::v1::define::reflector;
use crate::reflector::v1::values::is_ready;
use crate::source::{BuiltIn, slim};

impl_slim!(
    slim::ServiceCidr,
    BuiltIn::cluster_scoped::<Self>("networking.k8s.io", "servicecidrs", &["servicecidr"]).optional()
);

pub fn reflectors(settings: &Settings) -> Vec<Reflector> {
    let service_cidr = |range: &slim::ServiceCidr, metadata| ServiceCidr {
        metadata: Some(metadata),
        cidrs: part(&range.spec).cidrs.iter().map(cidr).collect(),
        ready: is_ready(&part(&range.status).conditions),
    };
    vec![reflector(settings, service_cidr, &[("READY", "ready"), ("CIDRS", "cidrs")]).on_by_default()]
}
