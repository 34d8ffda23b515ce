//! Holds what a view knows about the object that has an address, in one allocation.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::messages::decode;
use crate::messages::v1::Address;
use crate::messages::v1::address::Kind;

/// An owner is the pod, service or node that has an address. A field that does not apply to its kind is empty.
/// It prints as `pod/shop/web-0` or `node/node-1`, and is cheap to clone.
#[derive(Clone, PartialEq)]
pub struct Owner {
    /// This has the fields one after another, and then a line `key=value` for each label.
    text: Arc<str>,
    lengths: [u8; 8],
    since: u32,
    kind: u8,
    since_is_exact: bool,
    is_external: bool,
}

pub fn decode_address(bytes: &[u8]) -> Result<Address, String> {
    let value: Address = decode(bytes)?;
    // Arbitrary bytes often parse as an empty message.
    if value.name.is_empty() && value.kind() != Kind::Contested {
        return Err("it names no object".to_owned());
    }
    Ok(value)
}

impl Owner {
    pub(super) fn new(value: &Address) -> Result<Self, String> {
        let Address { namespace, name, uid, node, zone, workload_kind, workload_name, service_account, .. } = value;
        let mut text = String::new();
        let mut lengths = [0; 8];
        let fields = [namespace, name, uid, node, zone, workload_kind, workload_name, service_account];
        for (length, field) in lengths.iter_mut().zip(fields) {
            *length = field.len().try_into().map_err(|_| "it has a name that is too long")?;
            text += field;
        }
        for (key, value) in &value.labels {
            text.extend([key, "=", value, "\n"]);
        }
        Ok(Self {
            text: text.into(),
            lengths,
            since: value.since_unix.clamp(0, u32::MAX.into()) as u32,
            kind: value.kind() as u8,
            since_is_exact: value.since_is_exact,
            is_external: value.external,
        })
    }

    /// Stands for a value that cannot be decoded. Like a contested address, it names nobody.
    pub(super) fn undecodable() -> Self {
        Self::new(&Address { kind: Kind::Contested.into(), ..Address::default() }).expect("it needs no name")
    }

    pub fn kind(&self) -> Kind {
        Kind::try_from(i32::from(self.kind)).unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.field(0)
    }

    pub fn name(&self) -> &str {
        self.field(1)
    }

    pub fn uid(&self) -> &str {
        self.field(2)
    }

    /// Returns a pod's node, or a node's own name.
    pub fn node(&self) -> &str {
        self.field(3)
    }

    pub fn zone(&self) -> &str {
        self.field(4)
    }

    /// Returns the kind of a pod's controller, such as `Deployment`.
    pub fn workload_kind(&self) -> &str {
        self.field(5)
    }

    pub fn workload_name(&self) -> &str {
        self.field(6)
    }

    pub fn service_account(&self) -> &str {
        self.field(7)
    }

    /// Returns those of the object's labels that the reflector's `addresses.labels` lists, sorted by their keys.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text[self.range(7).end..].lines().filter_map(|line| line.split_once('='))
    }

    /// Returns when the object got the address. Unless [`Self::since_is_exact`], it may have got it later.
    pub fn since(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.since.into())
    }

    pub fn since_is_exact(&self) -> bool {
        self.since_is_exact
    }

    /// Returns whether this is a service's external IP or load balancer address, which Kubernetes does not check.
    pub fn is_external(&self) -> bool {
        self.is_external
    }

    /// Returns whether both are the same object, which has had the address without a break.
    pub(super) fn continues(&self, earlier: &Self) -> bool {
        (self.kind, self.since, self.name(), self.uid()) == (earlier.kind, earlier.since, earlier.name(), earlier.uid())
    }

    fn field(&self, index: usize) -> &str {
        &self.text[self.range(index)]
    }

    fn range(&self, index: usize) -> Range<usize> {
        let start = self.lengths[..index].iter().map(|length| usize::from(*length)).sum();
        start..start + usize::from(self.lengths[index])
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.kind().short_name())?;
        [self.namespace(), self.name()]
            .iter()
            .filter(|part| !part.is_empty())
            .try_for_each(|part| write!(out, "/{part}"))
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
