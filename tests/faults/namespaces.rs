//! Tests `namespaces.include`, where each namespace has inputs of its own.

use harness::objects::{namespace, namespaced, pod, with};
use harness::{Launch, Relay, Tenant, V1, World, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::{KSR, Pods, key};

/// This is an account with a Role in the tenant's namespace and in a second namespace.
struct TwoNamespaces {
    tenant: Tenant,
    second: String,
    token: String,
}

impl TwoNamespaces {
    async fn start() -> Self {
        let tenant = Tenant::start(KSR).await;
        let second = format!("{}-too", tenant.namespace);
        tenant.kube.create(&namespace(&second)).await;
        tenant.kube.create(&namespaced("v1", "ServiceAccount", &tenant.namespace, "ksr", json!({}))).await;
        let this = Self { token: tenant.api.token(&tenant.namespace, "ksr").await, tenant, second };
        for namespace in [&this.tenant.namespace, &this.second] {
            let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]});
            let role = namespaced("rbac.authorization.k8s.io/v1", "Role", namespace, "ksr", json!({"rules": [rule]}));
            this.tenant.kube.create(&role).await;
            this.tenant.kube.create(&this.binding(namespace)).await;
            this.tenant.kube.create(&with(pod(namespace, "web"), json!({"metadata": {"labels": {"step": "0"}}}))).await;
        }
        this
    }

    fn binding(&self, namespace: &str) -> Value {
        let subject = json!({"kind": "ServiceAccount", "namespace": self.tenant.namespace, "name": "ksr"});
        let binding = json!({"roleRef": {"kind": "Role", "name": "ksr"}, "subjects": [subject]});
        namespaced("rbac.authorization.k8s.io/v1", "RoleBinding", namespace, "ksr", binding)
    }

    fn ksr(&self, port: u16) -> Launch {
        let config = format!(
            "schemas: [contiv, v1]\nnamespaces: {{include: [{}, {}]}}\n\
             custom: [{{name: steps, resource: pods, prefix: /steps/, \
             entries: '{{object.metadata.namespace + \"-\" + object.metadata.name: object.metadata.labels.step}}'}}]",
            self.tenant.namespace, self.second
        );
        let kubeconfig = self.tenant.api.kubeconfig_for(json!({"token": self.token}), port);
        self.tenant.ksr().config(&config).env("KSR_KUBECONFIG", kubeconfig).args(&["--resources", "pods"])
    }

    /// Changes one pod of the first namespace, and adds and deletes another. Each reflector must follow.
    async fn first_flows(&self, step: u32) {
        let Self { tenant, .. } = self;
        let custom = |name| format!("/steps/{}-{name}", tenant.namespace);
        tenant.step("web", step).await;
        tenant.add("brief").await;
        tenant.arrives("web", step).await;
        eventually_eq("the custom key follows", async || tenant.store.json(&custom("web")).await, step).await;
        let keys = [tenant.key("brief"), format!("{V1}pods/{}/brief", tenant.namespace), custom("brief")];
        for key in &keys {
            tenant.store.wait_for(key).await;
        }
        tenant.remove("brief").await;
        for key in &keys {
            tenant.store.wait_until_gone(key).await;
        }
        // Without this marker, agents would hold back those deletes.
        tenant.store.wait_for(&format!("{V1}status/pods/complete")).await;
    }
}

#[tokio::test]
async fn a_lost_namespace_keeps_its_keys_and_holds_up_no_other_through_restarts_and_hand_overs() {
    let mut both = TwoNamespaces::start().await;
    let relay = Relay::to(both.tenant.api.port).await;
    let mut leader = both.ksr(relay.port).ready().await;
    let mut standby = both.ksr(relay.port).ready().await;
    let lost_keys = [
        key("pod", &both.second, "web"),
        format!("{V1}pods/{}/web", both.second),
        format!("/steps/{}-web", both.second),
    ];

    both.tenant.kube.delete(&both.binding(&both.second)).await;
    eventually("both have lost the namespace", async || {
        // An open watch keeps working after its permission is removed.
        let is_lost =
            async |ksr: &harness::Ksr| ksr.get("/readyz").await.1.contains(&format!("in namespace {}", both.second));
        let are_lost = is_lost(&leader).await && is_lost(&standby).await;
        if !are_lost && leader.get("/readyz").await.0 == 200 {
            relay.reset();
        }
        are_lost
    })
    .await;
    both.tenant.kube.delete(&pod(&both.second, "web")).await;
    both.first_flows(1).await;

    both.tenant.etcd.stop();
    both.tenant.etcd.start().await;
    both.tenant.store = both.tenant.etcd.store().await;
    both.first_flows(2).await;

    leader.terminate().await;
    both.first_flows(3).await;

    standby.terminate().await;
    both.tenant.step("web", 4).await;
    let restarted = both.ksr(relay.port).spawn();
    both.first_flows(5).await;
    for key in &lost_keys {
        assert_eq!(both.tenant.store.get(key).await.map(|kv| kv.version()), Some(1), "{key}");
    }
    assert!(both.tenant.store.get(&format!("{V1}status/pods/live")).await.is_none());

    both.tenant.kube.create(&both.binding(&both.second)).await;
    restarted.wait_until_ready().await;
    for key in &lost_keys {
        both.tenant.store.wait_until_gone(key).await;
    }
}

#[tokio::test]
async fn a_thousand_namespaces_need_no_settings_and_few_descriptors() {
    let world = World::start(KSR).await;
    let names: Vec<_> = (0..1000).map(|index| format!("team-{index}")).collect();
    let used = [&names[0], &names[500], &names[999]];
    let ksr = world.ksr().config(&format!("schemas: [v1]\nnamespaces: {{include: {names:?}}}")).spawn();
    ksr.limit_descriptors(128);
    ksr.wait_until_leading().await;

    for name in used {
        world.kube.create(&namespace(name)).await;
        world.kube.create(&pod(name, "web")).await;
        world.store.wait_for(&format!("{V1}pods/{name}/web")).await;
    }
    assert!(!ksr.log().contains("Too many open files"));
}

#[tokio::test]
async fn an_input_that_is_throttled_is_not_reported_as_following() {
    let tenant = Tenant::start(KSR).await;
    let config = format!("schemas: [v1]\nnamespaces: {{include: [{}, a, b]}}", tenant.namespace);
    // The burst is enough for the three lists and one watch.
    let limits = ["--resources", "pods", "--kube-qps", "0.1", "--kube-burst", "4"];
    let ksr = tenant.ksr().config(&config).args(&limits).spawn();
    tenant.store.wait_for(&format!("{V1}status/pods/complete")).await;
    assert_eq!(ksr.reflector("v1/pods").await["state"], "listing");
    assert!(tenant.store.get(&format!("{V1}status/pods/live")).await.is_none());
}

#[tokio::test]
async fn a_server_that_allows_few_streams_on_a_connection_gets_more_connections() {
    let mut api = harness::ApiServer::new().await;
    api.flags.push("--http2-max-streams-per-connection=5".to_owned());
    api.start().await;
    let etcd = harness::Etcd::started(&[]).await;
    let names: Vec<_> = (0..20).map(|index| format!("team-{index}")).collect();
    let launch = Launch::new(KSR).env("KSR_KUBECONFIG", api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", etcd.endpoint());
    let ksr = launch.config(&format!("namespaces: {{include: {names:?}}}")).ready().await;
    assert_eq!(ksr.metric("ksr_errors_total").await, 0.0);
}
