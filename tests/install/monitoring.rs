//! Tests the metrics, the alerts and the dashboard.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, SystemTime};

use harness::{
    Balancer, Certificates, Etcd, Process, World, eventually_within, free_port, objects, repository, reqwest, tool,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::KSR;
use crate::chart::{NAME, find, items, output, render, text};

const OWN_NAMESPACE: &str = "reflector";
const RUNBOOK: &str = "https://wiki.example/ksr";

fn monitored() -> Vec<Value> {
    let monitoring = json!({
        "serviceMonitor": {"enabled": true, "labels": {"release": "metrics"}},
        "prometheusRule": {"enabled": true, "runbookUrl": RUNBOOK},
        "dashboard": {"enabled": true},
    });
    render(OWN_NAMESPACE, &json!({"monitoring": monitoring, "etcd": {"perReplica": {"enabled": true}}})).unwrap()
}

fn alerts(objects: &[Value]) -> Vec<&Value> {
    items(&find(objects, "PrometheusRule", NAME)["spec"]["groups"]).flat_map(|group| items(&group["rules"])).collect()
}

/// Returns each `metric{labels}` in a query. Every query narrows every metric, so every metric has braces.
fn selectors(query: &str) -> Vec<&str> {
    let selector = |(brace, _)| {
        let start = query[..brace].trim_end_matches(|char: char| char.is_alphanumeric() || char == '_').len();
        &query[start..=brace + query[brace..].find('}').unwrap()]
    };
    query.match_indices('{').map(selector).collect()
}

struct Prometheus {
    port: u16,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    /// Scrapes ksr as the operator would for the ServiceMonitor, and the agents as the job `my-agent`.
    fn start(objects: &[Value], target: &str, agents: &[Balancer]) -> Self {
        let port = free_port();
        let folder = TempDir::new().unwrap();
        let monitor = &find(objects, "ServiceMonitor", NAME)["spec"];
        let service = find(objects, "Service", NAME);
        assert_eq!(monitor["selector"]["matchLabels"], service["metadata"]["labels"]);
        assert_eq!(monitor["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
        let job = json!({
            "job_name": service["metadata"]["name"], "metrics_path": monitor["endpoints"][0]["path"],
            "static_configs": [{"targets": [target], "labels": {"namespace": service["metadata"]["namespace"]}}],
        });
        let agents = Vec::from_iter(agents.iter().map(|agent| format!("127.0.0.1:{}", agent.metrics_port)));
        let agents_job = json!({"job_name": "my-agent", "static_configs": [{"targets": agents}]});
        let config = json!({"global": {"scrape_interval": "1s"}, "rule_files": ["rules.yml"], "scrape_configs": [job, agents_job]});
        for (name, contents) in
            [("prometheus.yml", &config), ("rules.yml", &find(objects, "PrometheusRule", NAME)["spec"])]
        {
            std::fs::write(folder.path().join(name), contents.to_string()).unwrap();
        }
        let mut command = Command::new(tool("prometheus"));
        command.current_dir(folder.path()).arg(format!("--web.listen-address=127.0.0.1:{port}"));
        Self { port, _process: Process::spawn(&mut command), _folder: folder }
    }

    async fn ask(&self, path: &str, query: &str) -> Result<Value, String> {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.get(format!("http://127.0.0.1:{}/api/v1/{path}", self.port)).query(&[("query", query)]);
        let body = async { request.send().await?.text().await }.await.map_err(|error| error.to_string())?;
        let mut reply: Value = serde_json::from_str(&body).unwrap_or_default();
        if reply["status"] == "success" { Ok(reply["data"].take()) } else { Err(body) }
    }

    async fn wait_for_series(&self, query: &str) {
        let found =
            async || items(&self.ask("query", query).await?["result"]).next().map(drop).ok_or("none".to_owned());
        eventually_within(Duration::from_secs(90), &format!("{query} gives a series"), found).await;
    }
}

#[tokio::test]
async fn every_query_works_on_a_real_scrape() {
    let world = World::with_etcd(KSR, Etcd::with_socket(&[])).await;
    let objects = monitored();
    let certificates = Certificates::issue();
    let settings = certificates.gateway_settings(free_port()) + "schemas: [contiv, v1]\nresources: {firewall: true}";
    let ksr = world.ksr().config(&settings).env("KSR_ETCD_ENDPOINTS", world.etcd.socket()).ready().await;
    ksr.wait_until_leading().await;
    let agents = Balancer::both(KSR, &[("ETCD", &world.etcd.endpoint())]);
    let mut agent_processes = Vec::from_iter(agents.iter().map(Balancer::start));
    let prometheus = Prometheus::start(&objects, ksr.url.trim_start_matches("http://"), &agents);
    world.kube.create(&objects::pod("default", "web")).await;

    let file = &find(&objects, "ConfigMap", &format!("{NAME}-dashboard"))["data"]["ksr.json"];
    let file = text(file).replace("$namespace", OWN_NAMESPACE).replace("$job", NAME).replace("$__rate_interval", "1m");
    let dashboard: Value = serde_json::from_str(&file).unwrap();
    let panels: Vec<_> = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])).collect();
    let variables = items(&dashboard["templating"]["list"]).filter_map(|variable| {
        text(&variable["query"]).strip_prefix("label_values(")?.strip_suffix(')')?.rsplit_once(", ")
    });
    // This leaves only the series that have the variable's label.
    let variables: Vec<_> = variables
        .map(|(series, label)| format!("count by ({label}) ({series}) unless on ({label}) vector(1)"))
        .collect();
    assert!(!panels.is_empty() && !variables.is_empty());
    for query in panels.iter().map(|panel| text(&panel["expr"])).chain(variables.iter().map(String::as_str)) {
        prometheus.wait_for_series(query).await;
    }

    let page = std::fs::read_to_string(repository().join("docs/production-agents.md")).unwrap();
    let question = page.split_once("```promql\n").unwrap().1.split_once("```").unwrap().0;
    let has_every_agent_applied = |time: SystemTime, answer: u8| {
        let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
        format!("({}) == {answer}", question.replace("TIME", &seconds.to_string()))
    };
    let now = SystemTime::now();
    prometheus.wait_for_series(&has_every_agent_applied(now, 1)).await;
    prometheus.wait_for_series(&has_every_agent_applied(now + Duration::from_secs(3600), 0)).await;
    let [in_rust, in_go] = [agents[0].metrics().await, agents[1].metrics().await];
    let without_values =
        |page: &str| Vec::from_iter(page.lines().map(|line| line.split("} ").next().unwrap().to_owned()));
    assert_eq!(without_values(&in_rust), without_values(&in_go));
    check_with_promtool(&in_rust);
    agent_processes.pop();
    prometheus.wait_for_series(&has_every_agent_applied(now, 0)).await;

    let loaded = prometheus.ask("rules", "").await.unwrap();
    assert_eq!(items(&loaded["groups"]).flat_map(|group| items(&group["rules"])).count(), alerts(&objects).len());
    prometheus.wait_for_series("ksr_ready == 1 and ksr_leader == 1").await;
    for alert in alerts(&objects) {
        let is_met = prometheus.ask("query", text(&alert["expr"])).await.unwrap()["result"] != json!([]);
        // There is only one instance here.
        assert_eq!(is_met, alert["alert"] == "KsrStoreNotRedundant", "{alert}");
    }

    let condition = |name| text(&alerts(&objects).into_iter().find(|alert| alert["alert"] == name).unwrap()["expr"]);
    let labels: Value = (0..501).map(|number| (format!("label-{number}"), "")).collect();
    world.kube.create(&objects::with(objects::pod("default", "many"), json!({"metadata": {"labels": labels}}))).await;
    prometheus.wait_for_series(condition("KsrObjectOverLimit")).await;
    for query in panels.iter().chain(&alerts(&objects)).map(|each| text(&each["expr"])) {
        assert!(!selectors(query).is_empty(), "{query}");
        for selector in selectors(query) {
            prometheus.wait_for_series(selector).await;
        }
    }
    drop(world.etcd);
    prometheus.wait_for_series(condition("KsrEtcdUnreachable")).await;
    prometheus.wait_for_series(condition("KsrNoLeader")).await;
    drop(ksr);
    prometheus.wait_for_series(&format!("({}) and on () up == 0", condition("KsrNoLeader"))).await;
}

#[tokio::test]
async fn promtool_passes_the_metrics() {
    let world = World::start(KSR).await;
    let ksr = world.ksr().args(&["--schema=contiv,v1"]).ready().await;
    ksr.wait_until_leading().await;
    world.kube.create(&objects::pod("default", "web")).await;
    let complete = async || {
        let page = ksr.get("/metrics").await.1;
        if page.contains("ksr_event_to_commit_seconds_bucket") { Ok(page) } else { Err(page) }
    };
    let page = eventually_within(Duration::from_secs(90), "the histogram has a sample", complete).await;
    check_with_promtool(&page);
}

fn check_with_promtool(page: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, page).unwrap();
    output(Command::new(tool("promtool")).args(["check", "metrics"]).stdin(File::open(&file).unwrap())).unwrap();
}

#[test]
fn promtool_passes_the_alerts_unit_tests() {
    let tests = repository().join("tests/install/alerts.yaml");
    output(Command::new(tool("promtool")).args(["test", "rules"]).arg(tests)).unwrap();
}

#[test]
fn every_alert_has_a_runbook_entry_and_a_unit_test() {
    let read = |path| std::fs::read_to_string(repository().join(path)).unwrap();
    let runbook = read("docs/runbook.md");
    let tests = read("tests/install/alerts.yaml");
    let objects = monitored();
    let headings = runbook.lines().filter_map(|line| line.strip_prefix("## ")).filter(|name| name.starts_with("Ksr"));
    let entries: Vec<_> = headings.map(|name| format!("{RUNBOOK}#{}", name.to_lowercase())).collect();
    let links: Vec<_> = alerts(&objects).iter().map(|alert| text(&alert["annotations"]["runbook_url"])).collect();
    assert!(!links.is_empty());
    assert_eq!(links, entries);
    for alert in alerts(&objects) {
        assert!(tests.contains(&format!("alertname: {}", text(&alert["alert"]))), "{alert}");
    }
}
