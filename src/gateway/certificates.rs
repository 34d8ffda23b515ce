//! Reads the gateway's TLS files again and again, so that a renewal needs no restart.

use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use openssl::x509::X509;
use tokio::time::{Instant, sleep};

use super::state::GatewayState;
use crate::config::Gateway;
use crate::tls::Acceptor;

/// Reading the files costs more than a handshake, so it is not done for each connection.
const RELOAD_PERIOD: Duration = Duration::from_secs(2);
/// A replaced certificate of the writer counts for this long, because the writer's own pod may get the new one later.
const WRITER_OVERLAP: Duration = Duration::from_secs(600);

pub struct Certificates {
    settings: Gateway,
    state: Arc<GatewayState>,
    current: RefCell<Trust>,
}

#[derive(Clone)]
pub struct Trust {
    pub acceptor: Acceptor,
    /// Each of the writer's certificates is paired with the last time at which its file held it.
    writers: Vec<(X509, Instant)>,
}

impl Trust {
    pub fn is_writer(&self, certificate: &X509) -> bool {
        self.writers.iter().any(|(writer, _)| writer == certificate)
    }
}

impl Certificates {
    pub fn new(settings: Gateway, state: Arc<GatewayState>) -> Result<Self, String> {
        let current = RefCell::new(Trust { acceptor: settings.read_files()?.acceptor, writers: Vec::new() });
        let certificates = Self { settings, state, current };
        certificates.reload();
        Ok(certificates)
    }

    pub fn current(&self) -> Trust {
        self.current.borrow().clone()
    }

    pub async fn keep_loaded(&self) -> Infallible {
        let mut last_problem = None;
        loop {
            let problem = self.reload();
            if let Some(reason) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::warn!(reason, "check the gateway's certificates");
            }
            last_problem = problem;
            sleep(RELOAD_PERIOD).await;
        }
    }

    /// Returns what is wrong with the files, if anything.
    fn reload(&self) -> Option<String> {
        let files = match self.settings.read_files() {
            Ok(files) => files,
            Err(why) => return Some(format!("{why}; the previous files stay in use")),
        };
        let expired = files.expired();
        self.state.expiries.send_replace(files.expiries);
        let Trust { acceptor, writers } = &mut *self.current.borrow_mut();
        *acceptor = files.acceptor;
        writers.retain(|(writer, seen)| seen.elapsed() < WRITER_OVERLAP && Some(writer) != files.writer.as_ref());
        writers.extend(files.writer.map(|writer| (writer, Instant::now())));
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Flags, Settings};

    #[tokio::test(start_paused = true)]
    async fn a_replaced_certificate_of_the_writer_counts_for_a_while() {
        let files = harness::Certificates::issue();
        let path = |name| files.folder().join(name);
        let yaml = files.gateway_settings(0).replace('}', ", writer-cert-file: tls.crt}");
        std::fs::write(path("ksr.yaml"), yaml).unwrap();
        let mut flags = Flags::default();
        flags.config = Some(path("ksr.yaml"));
        let certificates = Certificates::new(Settings::load(flags).unwrap().gateway.unwrap(), Arc::default()).unwrap();
        let read = |name| X509::from_pem(&std::fs::read(path(name)).unwrap()).unwrap();
        let old = read("tls.crt");
        files.replace();
        let all = [old, read("tls.crt"), read("gateway.crt")];
        for (wait, expected) in [(RELOAD_PERIOD * 2, [true, true, false]), (WRITER_OVERLAP, [false, true, false])] {
            let _ = tokio::time::timeout(wait, certificates.keep_loaded()).await;
            assert_eq!(all.each_ref().map(|each| certificates.current().is_writer(each)), expected);
        }
    }
}
