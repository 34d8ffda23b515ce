//! Tests schemas, encodings and clusters side by side in one etcd.

use harness::objects::pod;
use harness::{CONTIV, Launch, Tenant, V1, eventually};
use ksr::client::Client;
use ksr::v1::Pod;

use crate::support::*;

#[tokio::test]
async fn both_schemas_are_written_at_once_and_the_default_is_contiv() {
    let tenant = Tenant::start(KSR).await;
    let web = tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let mut before = tenant.ksr().spawn();
    before.wait_until_leading().await;
    assert_eq!(tenant.store.count(V1).await, 0);
    let contiv = format!("{CONTIV}k8s/");
    let old_key = format!("{CONTIV}k8s/pod/web/namespace/{}", tenant.namespace);
    let written = tenant.store.revisions(&contiv).await;
    before.terminate().await;

    let _both = tenant.ksr().args(&["--schema", "contiv", "--schema", "v1"]).spawn();
    tenant.store.wait_for(&key::<Pod>(&web)).await;
    assert_eq!(tenant.store.revisions(&contiv).await, written);
    tenant.kube.label(&web, "step", "1").await;
    tenant.store.wait_for_field(&old_key, "/labels/step", "1").await;
    eventually("v1 follows", async || stored::<Pod>(&tenant.store, &web).await["metadata"]["labels"]["step"] == "1")
        .await;
}

#[tokio::test]
async fn a_change_of_encoding_converges_in_place_and_sends_an_agent_no_event() {
    let (tenant, mut ksr) = reflected("").await;
    let web = tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let mut pods = Client::new([tenant.etcd.endpoint()]).unwrap().watch::<Pod>();
    until_fresh_with(&mut pods, &["web"]).await;
    let as_protobuf = stored::<Pod>(&tenant.store, &web).await;
    ksr.terminate().await;

    let _ksr = start(&tenant, "encoding: json").await;
    assert_eq!(tenant.store.json(&key::<Pod>(&web)).await, as_protobuf);
    assert_eq!(tenant.store.get(&key::<Pod>(&web)).await.unwrap().version(), 2, "it was not deleted on the way");
    tenant.kube.create(&pod(&tenant.namespace, "zoo")).await;
    assert_eq!(summaries(&until_fresh_with(&mut pods, &["web", "zoo"]).await), ["put zoo"]);
}

#[tokio::test]
async fn clusters_with_look_alike_names_share_an_etcd_and_each_leads() {
    let (one, two) = tokio::join!(Tenant::start(KSR), Tenant::start(KSR));
    let mut running = Vec::new();
    for (tenant, cluster) in [(&one, "eu"), (&two, "eu-2")] {
        tenant.kube.create(&pod(&tenant.namespace, cluster)).await;
        let launch = tenant.ksr().env("KSR_ETCD_ENDPOINTS", one.etcd.endpoint());
        running.push(launch.args(&["--schema", "v1", "--root", "/net/ksr", "--cluster", cluster]).spawn());
    }
    for ksr in &running {
        ksr.wait_until_leading().await;
    }
    assert_eq!(one.store.keys("/net/ksr/v1/eu/pods/").await, [format!("{}/eu", one.namespace)]);
    assert_eq!(one.store.keys("/net/ksr/v1/eu-2/pods/").await, [format!("{}/eu-2", two.namespace)]);
    let client = Client::new([one.etcd.endpoint()]).unwrap().with_cluster("/net/ksr", "eu").unwrap();
    assert_eq!(summaries(&until_fresh_with(&mut client.watch::<Pod>(), &["eu"]).await), ["snapshot of 1"]);
}

#[tokio::test]
async fn a_name_that_could_overlap_another_clusters_is_refused() {
    for (flag, value) in
        [("cluster", "eu/pods"), ("cluster", ""), ("root", "/ksr/v1/eu"), ("root", "/"), ("root", "/registry")]
    {
        let ran = Launch::new(KSR)
            .env("KUBECONFIG", "absent")
            .args(&["--schema", "v1", &format!("--{flag}={value}")])
            .run()
            .await;
        assert!(ran.code == 2 && ran.stderr.contains(&format!("{flag}: {value:?}")), "{ran:?}");
    }
    assert!(Client::new(["127.0.0.1"]).unwrap().with_cluster("/ksr", "eu/pods").is_err());
}
