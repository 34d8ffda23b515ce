use ksr::client::Stale;
use ksr::testing::Store;
use serde_json::{from_value, json};

use super::*;

fn put_web(store: &Store, address: &str, is_ready: bool) {
    let metadata = json!({"namespace": "shop", "name": "web"});
    let ports = |port: u16| json!([{"protocol": "PROTOCOL_TCP", "port": port}]);
    let service = json!({"metadata": metadata, "clusterIps": ["10.96.0.7"], "ports": ports(80)});
    let slice = json!({
        "metadata": metadata, "service": "web", "addressType": "ADDRESS_TYPE_IPV4", "ports": ports(8080),
        "endpoints": [{"addresses": [address], "ready": is_ready, "serving": true, "terminating": !is_ready}],
    });
    store.put(&from_value::<Service>(service).unwrap());
    store.put(&from_value::<EndpointSlice>(slice).unwrap());
}

#[tokio::test]
async fn the_second_cluster_comes_first_while_the_first_drains() {
    let east = Store::new();
    let west = east.with_cluster("/ksr", "west").unwrap();
    put_web(&east, "10.1.0.1", true);
    put_web(&west, "10.2.0.1", true);
    let start = |store: &Store| follow(store.client().view().all::<Service>().all::<EndpointSlice>().start().unwrap());
    let mut clusters = [start(&east).await, start(&west).await];
    let order = |clusters: &[Cluster]| {
        Vec::from_iter(choose(clusters, "shop/web", "").iter().map(|backend| backend.address.to_string()))
    };
    assert_eq!(order(&clusters), ["10.1.0.1:8080", "10.2.0.1:8080"]);

    put_web(&east, "10.1.0.1", false);
    clusters[0].changed().await.unwrap();
    assert_eq!(order(&clusters), ["10.2.0.1:8080", "10.1.0.1:8080"]);

    west.make_stale(Stale::NoReflector);
    clusters[1].changed().await.unwrap();
    assert_eq!(order(&clusters), ["10.2.0.1:8080", "10.1.0.1:8080"], "a stale cluster keeps its back ends");
}
