//! Tests the certificates, credentials and servers that people really have. kubectl and etcdctl are the controls.

mod certificates;
mod gateway;
mod grant;
mod kubeconfig;
mod logins;
mod network;
mod support;
mod values;
