//! Tests the status page in a real browser.

use std::path::Path;

use harness::objects::{endpoint_slice, namespace, namespaced, pod, policy, service};
use harness::{Ksr, Tenant, V1, eventually};
use serde_json::json;

use crate::browser::Browser;
use crate::support::*;

const SETTINGS: &str = "
schemas: [v1]
namespaces: {include: [shop]}
custom:
  - {name: httproutes, resource: httproutes.gateway.networking.k8s.io, prefix: /gateway/httproutes/}
  - {name: flags, resource: configmaps, prefix: /flags/, entries: '{object.data.key: object.data.value}'}
";

const MARKUP: &str = r#"</td><img src=x onerror="document.title='run'"><script>document.title='run'</script>"#;

/// Sets up a small cluster with one of each thing that the page reports.
async fn shop(tenant: &Tenant) -> Ksr {
    let kube = &tenant.kube;
    kube.create(&namespace("shop")).await;
    for name in ["web", "cart", "search", "checkout"] {
        let pods = (0..6).map(|index| pod("shop", &format!("{name}-{index}")));
        for object in pods.chain([service("shop", name), endpoint_slice("shop", name), policy("shop", name)]) {
            kube.create(&object).await;
        }
    }
    kube.create(&note("shop", "banner", "web/banner", "on")).await;
    kube.create(&note("shop", "banner-trial", "web/banner", "off")).await;
    kube.create(&namespaced("v1", "ConfigMap", "shop", "search-beta", json!({"data": {"key": "search/beta"}}))).await;
    let ksr = leading(tenant.ksr().config(SETTINGS)).await;
    tenant.store.delete(&format!("{V1}services/shop/cart")).await;
    eventually("the drift is listed", async || ksr.status().await["recent_drift"] != json!([])).await;
    ksr
}

async fn text(browser: &Browser) -> String {
    browser.evaluate("document.body.innerText").await.as_str().unwrap().to_owned()
}

/// This test saves `target/tmp/status-page.png`, which is the source of the picture in the manual.
#[tokio::test]
async fn shows_how_things_stand_and_keeps_cluster_text_as_text() {
    let (tenant, browser) = tokio::join!(Tenant::start(KSR), Browser::start());
    let ksr = shop(&tenant).await;
    browser.open(&ksr.url, 1100).await;
    std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("status-page.png"), browser.screenshot().await).unwrap();
    let page = text(&browser).await;
    assert_eq!(browser.evaluate("document.title").await, "ksr: in sync, 1 not stored");
    assert_row(&page, &format!("etcd connected {}", tenant.etcd.endpoint()));
    assert_row(&page, "Leader this instance");
    assert_row(&page, &format!("v1/pods synced {V1}pods/ 24 0 0.0 s 24 0"));
    let page = rows(&page).join("\n");
    for part in ["custom/httproutes waiting", "not stored shop/search-beta", "conflict shop/banner-trial", "shop/cart"]
    {
        assert_has(&page, part);
    }
    let colour = browser.evaluate("getComputedStyle(document.querySelector('.badge')).backgroundColor").await;
    assert_ne!(colour, "rgba(0, 0, 0, 0)", "the page's own policy must let its style through");

    for name in ["first", "second"] {
        tenant.kube.create(&note("shop", name, MARKUP, name)).await;
    }
    let stray = format!("/flags/{ESCAPES}{}", "x".repeat(300));
    tenant.store.put(&stray, "").await;
    eventually("the page has refreshed by itself", async || {
        let page = text(&browser).await;
        page.contains(MARKUP) && page.contains("forged")
    })
    .await;
    assert_defused(&text(&browser).await);
    assert_eq!(browser.evaluate("document.querySelectorAll('script, [src], link').length").await, 0);
    assert_eq!(browser.evaluate("document.title").await, "ksr: in sync, 1 not stored");

    browser.open(&ksr.url, 500).await;
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth").await, true);
}
