//! Runs kube-proxy, and reads its answers back from nftables.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::process::Command;

use harness::{ApiServer, Process, eventually, tool};
use serde_json::Value;

use crate::network::run;
use crate::services::NODE;

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub backends: BTreeSet<String>,
    pub internal_backends: BTreeSet<String>,
    /// This is `reject` or `drop` where there is no back end.
    pub refusal: Option<String>,
    /// kube-proxy's rules show the affinity only where there is a back end.
    pub affinity_seconds: Option<u64>,
    pub source_ranges: BTreeSet<String>,
}

/// The key is made of the family, the address (or `node`), the protocol and the port.
pub type Answers = BTreeMap<String, Answer>;

/// kube-proxy 1.34 can read its node before it has registered the handler for the zone. It then misses the zone until
/// that changes, so give the node its zone after this returns.
pub async fn start(api: &ApiServer) -> Process {
    let mut command = Command::new(tool("kube-proxy"));
    command.args(["--proxy-mode=nftables", "--hostname-override", NODE, "--kubeconfig"]).arg(api.kubeconfig());
    command.args(["--healthz-bind-address=", "--metrics-bind-address=127.0.0.1:10249", "--oom-score-adj=0"]);
    // These flags turn off settings that would change the whole machine.
    command.args(
        ["max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait"]
            .map(|flag| format!("--conntrack-{flag}=0")),
    );
    let process = Process::spawn(&mut command);
    eventually("kube-proxy has its handlers", async || process.log().contains("Starting node config controller")).await;
    process
}

pub fn answers() -> Answers {
    let ruleset: Value = serde_json::from_str(&run("nft --json list ruleset")).unwrap();
    let mut answers = Answers::new();
    for (table, family) in [("ip", "IPv4"), ("ip6", "IPv6")] {
        let table = Table::of(&ruleset, table);
        for map in ["no-endpoint-services", "no-endpoint-nodeports", "service-ips", "service-nodeports", "firewall-ips"]
        {
            for (key, chain) in table.elements(map) {
                let answer = answers.entry(format!("{family} {key}")).or_default();
                match (map, chain) {
                    ("firewall-ips", Some(chain)) => answer.source_ranges = table.source_ranges(chain),
                    ("service-ips" | "service-nodeports", Some(chain)) => table.follow(chain, answer),
                    ("no-endpoint-services" | "no-endpoint-nodeports", chain) => {
                        answer.refusal = Some(if chain == Some("reject-chain") { "reject" } else { "drop" }.to_owned());
                    }
                    _ => {}
                }
            }
        }
    }
    answers
}

#[derive(Default)]
struct Table<'a> {
    rules: HashMap<&'a str, Vec<&'a Value>>,
    /// This holds both the sets and the maps of nftables.
    sets: HashMap<&'a str, &'a Value>,
}

/// Returns every value of a field with this name, at any depth.
fn find<'a>(value: &'a Value, name: &str) -> Vec<&'a Value> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, inner)| if key == name { vec![inner] } else { find(inner, name) }).collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| find(item, name)).collect(),
        _ => Vec::new(),
    }
}

fn target(value: &Value) -> Option<&str> {
    find(value, "goto").first()?["target"].as_str()
}

impl<'a> Table<'a> {
    fn of(ruleset: &'a Value, family: &str) -> Self {
        let mut table = Self::default();
        for (sort, item) in ruleset["nftables"].as_array().unwrap().iter().flat_map(|item| item.as_object().unwrap()) {
            match sort.as_str() {
                _ if item["family"] != family || item["table"] != "kube-proxy" => {}
                "rule" => table.rules.entry(item["chain"].as_str().unwrap()).or_default().push(item),
                "set" | "map" => _ = table.sets.insert(item["name"].as_str().unwrap(), item),
                _ => {}
            }
        }
        table
    }

    fn elements(&self, map: &str) -> Vec<(String, Option<&'a str>)> {
        let element = |element: &'a Value| {
            let parts = find(&element[0], "concat")[0].as_array().unwrap();
            let words: Vec<_> = parts.iter().map(|part| part.to_string().replace('"', "")).collect();
            (format!("{}{}", if words.len() == 2 { "node " } else { "" }, words.join(" ")), target(&element[1]))
        };
        self.sets.get(map).and_then(|map| map["elem"].as_array()).into_iter().flatten().map(element).collect()
    }

    fn rules(&self, chain: &str) -> &[&'a Value] {
        self.rules.get(chain).map_or(&[], Vec::as_slice)
    }

    fn follow(&self, chain: &str, answer: &mut Answer) {
        let mut outside = Some(chain);
        let mut inside = Some(chain);
        if chain.starts_with("external-") {
            let rules = self.rules(chain);
            outside = rules.iter().filter(|rule| rule["comment"].is_null()).find_map(|rule| target(rule));
            let short_circuit = rules.iter().find(|rule| rule["comment"] == "short-circuit local traffic");
            inside = short_circuit.and_then(|rule| target(rule)).or(outside);
        }
        answer.backends = self.backends(outside, &mut answer.affinity_seconds);
        answer.internal_backends = self.backends(inside, &mut answer.affinity_seconds);
    }

    fn backends(&self, chain: Option<&str>, affinity: &mut Option<u64>) -> BTreeSet<String> {
        let choice = self.rules(chain.unwrap_or_default()).iter().flat_map(|rule| find(rule, "vmap"));
        let mut backends = BTreeSet::new();
        for endpoint in choice.flat_map(|choice| find(choice, "target")).map(|chain| chain.as_str().unwrap()) {
            let translation = self.rules(endpoint).iter().flat_map(|rule| find(rule, "dnat")).next().unwrap();
            let address = translation["addr"].as_str().unwrap();
            let port = translation["port"].as_u64().unwrap();
            backends.insert(SocketAddr::new(address.parse().unwrap(), port as u16).to_string());
            let clients = self.sets.get(&*endpoint.replacen("endpoint-", "affinity-", 1));
            *affinity = clients.and_then(|clients| clients["timeout"].as_u64());
        }
        backends
    }

    fn source_ranges(&self, chain: &str) -> BTreeSet<String> {
        let ranges = self.rules(chain).iter().flat_map(|rule| find(rule, "prefix"));
        ranges.map(|range| format!("{}/{}", range["addr"].as_str().unwrap(), range["len"])).collect()
    }
}
