//! Reads the gateway's TLS files again and again, so that a renewal needs no restart.

use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use openssl::asn1::Asn1Time;
use openssl::x509::X509;
use tokio::time::sleep;

use super::state::GatewayState;
use crate::config::Gateway;
use crate::tls::Acceptor;

/// Reading the files costs more than a handshake, so it is not done for each connection.
const RELOAD_PERIOD: Duration = Duration::from_secs(2);
const SECONDS_PER_DAY: i64 = 86_400;

pub struct Certificates {
    settings: Gateway,
    state: Arc<GatewayState>,
    current: RefCell<Trust>,
}

#[derive(Clone)]
pub struct Trust {
    pub acceptor: Acceptor,
    /// This has the writer's earlier certificates too, because its own pod may get a renewal later than this one.
    pub writers: Vec<X509>,
}

impl Certificates {
    pub fn new(settings: Gateway, state: Arc<GatewayState>) -> Result<Self, String> {
        let current = RefCell::new(load(&settings, &state, Vec::new())?);
        Ok(Self { settings, state, current })
    }

    pub fn current(&self) -> Trust {
        self.current.borrow().clone()
    }

    pub async fn keep_loaded(&self) -> Infallible {
        let mut last_error = None;
        loop {
            sleep(RELOAD_PERIOD).await;
            let error =
                load(&self.settings, &self.state, self.current().writers).map(|new| self.current.replace(new)).err();
            if let Some(reason) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!(reason, "the gateway keeps its previous certificates");
            }
            last_error = error;
        }
    }
}

fn load(settings: &Gateway, state: &GatewayState, mut writers: Vec<X509>) -> Result<Trust, String> {
    let files = settings.read_files()?;
    let mut expiries = Vec::new();
    for (file, certificates) in files.certificates {
        expiries.extend(certificates.iter().filter_map(expiry).min().map(|time| (file, time)));
    }
    state.expiries.send_replace(expiries);
    writers.extend(files.writer);
    writers.dedup();
    Ok(Trust { acceptor: files.acceptor, writers })
}

fn expiry(certificate: &X509) -> Option<i64> {
    let since_epoch = Asn1Time::from_unix(0).ok()?.diff(certificate.not_after()).ok()?;
    Some(i64::from(since_epoch.days) * SECONDS_PER_DAY + i64::from(since_epoch.secs))
}
