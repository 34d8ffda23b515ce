//! Makes the DNS records of services and endpoints for CoreDNS's etcd plugin, for a custom entry with `dns-domain`.
//! The answers are those of CoreDNS's `kubernetes` plugin, apart from what `docs/dns.md` lists.
//!
//! Services and slices have an entry each, because an owner record names an object without its kind.

mod endpoints;
mod pointers;
mod records;

use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use endpoints::{Endpoints, Slice};
use records::{Service, Zone};

use super::definition::Resource;
use super::fields::downcast;
use super::index::{NewIndex, NoKey};
use super::limited_index::limited_index;
use super::per_object::{Converted, Keys, per_object};
use super::size_limits::Cost;
use crate::config::{CustomEntry, Namespaces};
use crate::keyspace::is_dns_name;
use crate::source::{Slim, Target, slim};

/// Toward the entry's limits, each key counts as this many bytes. That is about the memory that it takes.
const BYTES_PER_KEY: usize = 768;

/// Returns the resources that the entry reads, and a function that makes its index.
pub fn define(
    entry: &CustomEntry,
    domain: &str,
    cluster: &str,
    namespaces: &Namespaces,
) -> Result<(Vec<Resource>, NewIndex)> {
    let domain = domain.trim().trim_matches('.').to_lowercase();
    ensure!(is_dns_name(&domain), "dns-domain: give the cluster's domain, such as cluster.local");
    ensure!(
        entry.entries.is_none() && entry.filter.is_none() && entry.version.is_none(),
        "dns-domain: it takes the place of `entries`, `filter` and `version`; remove those"
    );
    let zone = Rc::new(Zone { domain, cluster: cluster.to_owned() });
    let [services, slices] = [slim::Service::RESOURCE, slim::EndpointSlice::RESOURCE].map(Target::BuiltIn);
    let selected = |target| Resource {
        scopes: namespaces.scopes(&entry.label_selector, &entry.field_selector),
        ..Resource::all(target)
    };
    if entry.resource == services.to_string() {
        Ok((vec![selected(services)], services_index(entry, zone)))
    } else if entry.resource == slices.to_string() {
        let services = Resource { scopes: namespaces.scopes("", ""), ..Resource::all(services) };
        Ok((vec![selected(slices), services], endpoints_index(entry, zone)))
    } else {
        bail!("resource: with `dns-domain`, give {services} or {slices}")
    }
}

fn services_index(entry: &CustomEntry, zone: Rc<Zone>) -> NewIndex {
    let inner = per_object(Keys::ByContents, move |object| {
        let entries = zone.service_records(&Service::new(downcast(object)?));
        let no_key =
            entries.is_empty().then_some(NoKey::Rule("it has no cluster IP, and no external name that is a host name"));
        Ok(Converted { entries, no_key, ..Converted::default() })
    });
    limited_index(entry, inner, |object| Ok(Some(cost(Service::new(downcast(object)?).most_keys()))))
}

fn endpoints_index(entry: &CustomEntry, zone: Rc<Zone>) -> NewIndex {
    let inner: NewIndex = Box::new(move || Box::new(Endpoints::new(zone.clone())));
    limited_index(entry, inner, |object| Ok(Slice::new(downcast(object)?).map(|slice| cost(slice.most_keys()))))
}

/// The cost is known before the keys are made, so an object that is over a limit takes neither time nor memory.
fn cost(keys: usize) -> Cost {
    let bytes = u32::try_from(keys * BYTES_PER_KEY).unwrap_or(u32::MAX);
    Cost { in_namespace: bytes, in_total: bytes }
}
