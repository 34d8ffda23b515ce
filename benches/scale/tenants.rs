//! Measures what each of a careless tenant's inputs does to another namespace's revocations, to memory and to the lease.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use harness::objects::{namespace, namespaced, policy, with};
use harness::reqwest::Method;
use harness::{Ksr, Kube, Launch, V1};
use ksr::client::{Client, Direction, View};
use ksr::v1::Protocol;
use serde_json::json;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::outcome::{Outcome, text};
use crate::report::Figure;
use crate::target::Target;
use crate::tenant_inputs::{CONFIG, HOSTILE, Input, NODE, inputs, running};
use crate::trial::Program;
use crate::wait::while_running;

const PAUSE: Duration = Duration::from_millis(20);
/// Revocations go on for at least this long after the last of an input's objects is stored.
const AFTERMATH: Duration = Duration::from_secs(3);
const CLIENT_ADDRESS: [u8; 4] = [10, 99, 0, 2];

pub async fn measure(cluster: &Cluster, program: &Program) -> Outcome<Vec<Figure>> {
    let kube = &cluster.api.admin;
    let admits = json!({"ingress": [{"from": [{"podSelector": {"matchLabels": {"role": "client"}}}]}]});
    for object in [
        namespace("victim"),
        namespace(HOSTILE),
        running("victim", "server", "10.99.0.1"),
        with(running("victim", "client", "10.99.0.2"), json!({"metadata": {"labels": {"role": "client"}}})),
        with(policy("victim", "clients"), json!({"spec": admits})),
        namespaced("v1", "ConfigMap", "victim", "probe", json!({"metadata": {"labels": {"costly": ""}}})),
    ] {
        kube.create(&object).await;
    }
    let mut figures = Vec::new();
    for input in inputs() {
        eprintln!("  {}", input.name);
        let target = Target::empty().await;
        let launch = Launch::new(&program.path).env("KSR_KUBECONFIG", cluster.api.kubeconfig());
        let ksr = launch.env("KSR_ETCD_ENDPOINTS", target.etcd.endpoint()).config(CONFIG).ready().await;
        let outcome = while_running(&ksr, measure_input(kube, &ksr, &target, &input)).await;
        figures.extend(outcome.map_err(|why| format!("{}: {why}", input.name))?);
        drop(ksr);
        for path in ["api/v1/pods", "api/v1/configmaps", "apis/networking.k8s.io/v1/networkpolicies"] {
            let (version, resource) = path.rsplit_once('/').unwrap_or_default();
            let path = format!("/{version}/namespaces/{HOSTILE}/{resource}");
            kube.send(Method::DELETE, &path, Some(&json!({"gracePeriodSeconds": 0}))).await?;
        }
    }
    Ok(figures)
}

async fn measure_input(kube: &Kube, ksr: &Ksr, target: &Target, input: &Input) -> Outcome<Vec<Figure>> {
    let mut view = Client::new([target.etcd.endpoint()]).map_err(text)?.view().firewall(NODE).start().map_err(text)?;
    until_client_is(&mut view, true).await;
    let usual_mib = ksr.peak_mib();
    let is_over = Cell::new(false);
    let attack = async {
        let mut stored = Instant::now();
        for number in 0..input.objects {
            kube.create(&(input.object)(input.times, number)).await;
            stored = Instant::now();
        }
        while ksr.reflector(input.reflector).await["objects_over_limit"].as_u64() < Some(input.refused) {
            sleep(PAUSE).await;
        }
        let refusal = stored.elapsed();
        let pod = running(HOSTILE, "pod-0", "");
        let relabel = async |serial: usize| drop(kube.label(&pod, "serial", &serial.to_string()).await);
        stream::iter(0..input.relabels).map(relabel).buffer_unordered(2).collect::<()>().await;
        sleep(AFTERMATH).await;
        // The costly entry may need minutes, so it is enough that its readers know.
        if input.reflector == "custom/costly" {
            target.store.wait_for(&format!("{V1}status/behind/custom/costly")).await;
        }
        while input.reflector != "custom/costly" && ksr.reflector(input.reflector).await["behind"] == true {
            sleep(10 * PAUSE).await;
        }
        is_over.set(true);
        refusal
    };
    let (refusal, revocation, other_entry) =
        tokio::join!(attack, slowest_revocation(kube, &mut view, &is_over), slowest_probe(kube, target, &is_over));
    if ksr.log().matches("leading").count() != 1 {
        return Err("ksr did not lead just once".to_owned());
    }
    let label = |what| format!("Tenants, {}: {what}", input.name);
    let mut figures = vec![
        Figure::millis(label("slowest revocation"), revocation),
        Figure::mib(label("memory before"), usual_mib),
        Figure::mib(label("peak memory"), ksr.peak_mib()),
    ];
    figures.extend((input.refused > 0).then(|| Figure::millis(label("until the refusal is reported"), refusal)));
    figures.extend(
        (input.reflector != "v1/firewall").then(|| Figure::millis(label("another entry's change"), other_entry)),
    );
    Ok(figures)
}

/// Waits until the agent admits the victim's client, or no longer does. The agent resolves each changed pod's rules.
async fn until_client_is(view: &mut View, is_allowed: bool) {
    loop {
        let batch = view.next().await;
        let Some(firewall) = view.state().map(|state| state.firewall()) else { continue };
        for pod in batch.firewall_changes().iter().flat_map(|changes| &changes.pods).filter_map(|pod| firewall.pod(pod))
        {
            std::hint::black_box(
                [Direction::Ingress, Direction::Egress].map(|direction| firewall.rules(pod, direction)),
            );
        }
        if firewall.allows("victim/server", Direction::Ingress, CLIENT_ADDRESS.into(), Protocol::Tcp, 80) == is_allowed
        {
            return;
        }
    }
}

/// Revokes the client's access again and again, by its label and by the policy in turn. Each time counts from the API
/// server's answer.
async fn slowest_revocation(kube: &Kube, view: &mut View, is_over: &Cell<bool>) -> Duration {
    let client = running("victim", "client", "");
    let clients = policy("victim", "clients");
    let admit = |role| json!({"spec": {"ingress": [{"from": [{"podSelector": {"matchLabels": {"role": role}}}]}]}});
    let label = |role| json!({"metadata": {"labels": {"role": role}}});
    let mut slowest = Duration::ZERO;
    while !is_over.get() {
        for (object, revoke, restore) in
            [(&client, label("other"), label("client")), (&clients, admit("other"), admit("client"))]
        {
            kube.patch(object, revoke).await;
            let written = Instant::now();
            until_client_is(view, false).await;
            slowest = slowest.max(written.elapsed());
            kube.patch(object, restore).await;
            until_client_is(view, true).await;
            sleep(PAUSE).await;
        }
    }
    slowest
}

async fn slowest_probe(kube: &Kube, target: &Target, is_over: &Cell<bool>) -> Duration {
    let probe = namespaced("v1", "ConfigMap", "victim", "probe", json!({}));
    let mut slowest = Duration::ZERO;
    while !is_over.get() {
        let serial = fastrand::u64(..).to_string();
        kube.patch(&probe, json!({"data": {"serial": serial}})).await;
        let written = Instant::now();
        while target.store.json("/plain/victim/probe").await["data"]["serial"] != serial {
            sleep(PAUSE / 2).await;
        }
        slowest = slowest.max(written.elapsed());
        sleep(10 * PAUSE).await;
    }
    slowest
}
