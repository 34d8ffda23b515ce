//! Tests indirect routes to the API server.

use std::sync::{Arc, Mutex};

use harness::Tenant;
use harness::objects::with;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::{KSR, Pods};

/// Checks that ksr follows the cluster with these changes to the kubeconfig's cluster.
async fn follows_with(tenant: &Tenant, changes: Value, pod: &str) {
    let file = tenant.api.kubeconfig();
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    *cluster = with(cluster.take(), changes);
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let mut ksr = tenant.ksr().env("KSR_KUBECONFIG", file).ready().await;
    tenant.add(pod).await;
    tenant.arrives(pod, 0).await;
    ksr.terminate().await;
}

/// Starts a proxy that speaks HTTP or SOCKS5, and connects every request to `port`. Returns its address and the bytes
/// that it has read.
async fn proxy(port: u16) -> (String, Arc<Mutex<Vec<u8>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let requests = Arc::<Mutex<Vec<u8>>>::default();
    let address = listener.local_addr().unwrap().to_string();
    let seen = requests.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut request = Vec::with_capacity(1024);
            client.read_buf(&mut request).await.unwrap();
            if request[0] == 5 {
                client.write_all(&[5, 0]).await.unwrap();
                client.read_buf(&mut request).await.unwrap();
                client.write_all(&[5, 0, 0, 1, 127, 0, 0, 1, 0, 0]).await.unwrap();
            } else {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            }
            seen.lock().unwrap().extend(request);
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    (address, requests)
}

#[tokio::test]
async fn it_goes_through_a_proxy_with_its_login_and_checks_the_name_that_it_is_given() {
    let tenant = Tenant::start(KSR).await;
    let (address, requests) = proxy(tenant.api.port).await;
    // Nothing listens there, so only the proxy leads to the server.
    let server = format!("localhost:{}", harness::free_port());
    let via = |url| json!({"server": format!("https://{server}"), "tls-server-name": "127.0.0.1", "proxy-url": url});
    let has_read = |text: &str| String::from_utf8_lossy(&std::mem::take(&mut *requests.lock().unwrap())).contains(text);

    follows_with(&tenant, via(format!("http://me:p%40ss@{address}")), "by-http").await;
    assert!(has_read("Basic bWU6cEBzcw=="));
    follows_with(&tenant, via(format!("http://me:p@ss@{address}")), "unescaped").await;
    assert!(has_read("Basic bWU6cEBzcw=="));
    follows_with(&tenant, via(format!("socks5://{address}")), "by-socks").await;
    assert!(has_read("localhost"));
}

#[tokio::test]
async fn a_login_in_the_servers_address_is_ignored() {
    let tenant = Tenant::start(KSR).await;
    follows_with(&tenant, json!({"server": format!("https://me:secret@127.0.0.1:{}/", tenant.api.port)}), "web").await;
}
