//! Writes the keys that describe the leader's status, for `ksr status` and for Contiv-VPP's tools.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use super::error::Error;
use super::fence::{Leadership, Operation};
use crate::etcd;
use crate::reflector::StatusReport;
use crate::status::{Report, State, Status};

const PERIOD: Duration = Duration::from_secs(1);

/// Writes each report whenever its value has changed. ksr's own reports are attached to the leader's lease, and the
/// `extra` reports are not.
pub async fn keep_reporting(
    leadership: &Leadership,
    extra: &[StatusReport],
    status: impl Fn() -> Status,
) -> Result<Infallible, Error> {
    let mut written = HashMap::new();
    loop {
        let status = status();
        let unleased = extra.iter().map(|report| (report.key.to_owned(), (report.value)(&status)));
        for (key, value) in reports(&status, leadership.lease).into_iter().chain(unleased) {
            if written.get(&key) == Some(&value) {
                continue;
            }
            let put = if extra.iter().any(|report| report.key == key) { Operation::Put } else { Operation::PutLeased };
            match leadership.write([put(key.clone().into(), value.clone())]).await {
                Ok(_) => _ = written.insert(key, value),
                // These errors are ignored, because the objects' keys do not depend on the report.
                Err(Error::Etcd(etcd::Error::Denied | etcd::Error::TooLarge)) => {}
                Err(error) => return Err(error),
            }
        }
        sleep(PERIOD).await;
    }
}

/// Returns the key and the value of the report for each cluster prefix.
fn reports(status: &Status, lease: i64) -> Vec<(String, Vec<u8>)> {
    let mut summaries = BTreeMap::<_, Vec<_>>::new();
    for reflector in &status.reflectors {
        let mut summary = reflector.summary.clone();
        // A reflector that is behind is reported as syncing, so that `ksr status` of any release reports that it is not
        // synced. The readiness probe is not affected, because a restart would not help.
        if summary.behind && summary.state == State::Synced {
            summary.state = State::Syncing;
        }
        summaries.entry(&reflector.cluster_prefix).or_default().push(summary);
    }
    let mut reports = Vec::new();
    for (cluster_prefix, reflectors) in summaries {
        let report = Report { identity: status.identity.clone(), version: status.version.to_owned(), reflectors };
        reports
            .push((format!("{}{lease:x}", cluster_prefix.reports()), serde_json::to_vec(&report).unwrap_or_default()));
    }
    reports
}
