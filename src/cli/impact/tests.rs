//! Compares `ksr impact` with `ksr reach` before and after a change, for all pairs of random clusters.

use std::collections::BTreeSet;
use std::net::IpAddr;

use clap::Parser;
use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Request, compare};
use crate::cli::dry_run::DryRun;
use crate::cli::reach::{End, allowed_ports, side_in};
use crate::client::Firewall;
use crate::config::{Flags, Settings};
use crate::keyspace::split_id;
use crate::ports::Ports;
use crate::reflector::firewall_model::{IDS, addresses, random_object, random_resource};

const KINDS: [(&str, &str); 5] = [
    ("v1", "Pod"),
    ("v1", "Namespace"),
    ("networking.k8s.io/v1", "NetworkPolicy"),
    ("v1", "Node"),
    ("policy.networking.k8s.io/v1beta1", "ClusterNetworkPolicy"),
];
/// These are in the random objects' blocks and holes, or beside them, and no pod or node has them.
const OTHERS: [&str; 8] =
    ["10.0.0.0", "10.0.0.9", "10.0.1.9", "10.9.0.1", "198.51.100.1", "fd00::9", "2001:db8::9", "fd01::1"];

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    request: Request,
}

fn object(resource: usize, id: &str, random: &mut Rng) -> Value {
    let (namespace, name) = split_id(id);
    let (api_version, kind) = KINDS[resource];
    let names = json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}});
    harness::objects::with(random_object(resource, 1, random), names)
}

/// Besides the usual pods there are several copies of one, so that a group can have more than one pod.
fn cluster(random: &mut Rng) -> Vec<Value> {
    let mut objects = Vec::new();
    for (resource, ids) in IDS.iter().enumerate() {
        for id in *ids {
            objects.extend((resource < 2 || random.bool()).then(|| object(resource, id, random)));
        }
    }
    for number in 0..3 {
        let ips =
            [json!({"ip": format!("10.0.{}.{}", number / 2, 20 + number)}), json!({"ip": format!("fd00::2{number}")})];
        let copy = json!({"metadata": {"name": format!("copy-{number}")}, "status": {"podIPs": ips}});
        objects.push(harness::objects::with(objects[0].clone(), copy));
    }
    objects
}

/// An end is a pod's name, or an address that no pod shows.
fn reach(firewall: &Firewall, ends: [&str; 2], is_ipv4: bool) -> Ports {
    let side = |end: &str| {
        let address = end.parse().ok().or_else(|| firewall.pod(end)?.ip_addrs().find(|each| each.is_ipv4() == is_ipv4));
        Some(side_in(firewall, &End::Address(address?)).unwrap())
    };
    let (Some(mut from), Some(mut to)) = (side(ends[0]), side(ends[1])) else { return Ports::default() };
    allowed_ports(&mut from, &mut to, [Some(firewall); 2], &Ports::all()).unwrap()
}

fn is_in(report: &Value, groups: &Value, end: &str) -> bool {
    let items = |list: &Value| list.as_array().unwrap().clone();
    let has = |range: &Value| {
        end.parse().is_ok_and(|address: IpAddr| range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&address))
    };
    items(groups).iter().map(|number| &report["groups"][number.as_u64().unwrap() as usize]).any(|group| {
        items(&group["pods"]).contains(&json!(end))
            || items(&group["blocks"])
                .iter()
                .any(|block| has(&block["cidr"]) && !items(&block["except"]).iter().any(has))
    })
}

/// Returns how many pairs have changed.
async fn compare_all_pairs(seed: u64) -> usize {
    let mut random = Rng::with_seed(seed);
    let folder = tempfile::tempdir().unwrap();
    let change = |random: &mut Rng| {
        let resource = random_resource(random, true);
        object(resource, random.choice(IDS[resource]).unwrap(), random)
    };
    let mut arguments = vec!["impact".to_owned(), "--validate=false".to_owned()];
    arguments.extend(seed.is_multiple_of(4).then(|| "--delete".to_owned()));
    for (flag, objects) in
        [("from", cluster(&mut random)), ("filename", vec![change(&mut random), change(&mut random)])]
    {
        let path = folder.path().join(flag);
        std::fs::write(&path, json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).unwrap();
        arguments.push(format!("--{flag}={}", path.display()));
    }
    let files = Command::parse_from(arguments).request.files;
    let (_, firewalls) = DryRun::new(&mut Settings::load(Flags::default()).unwrap(), &files).await.unwrap();
    let both = [&firewalls.before, &firewalls.after];
    let report = json!(compare(both));

    let pods = || both.iter().flat_map(|firewall| firewall.pods());
    let shown = BTreeSet::from_iter(pods().flat_map(|pod| pod.ips.iter().chain(&pod.unconfirmed_ips)).cloned());
    let names = BTreeSet::from_iter(pods().map(|pod| pod.name.clone()));
    let outside = BTreeSet::from_iter(addresses().map(|each| each.to_string()).chain(OTHERS.map(str::to_owned)));
    let mut changed_pairs = 0;
    let mut confirmed = BTreeSet::new();
    for (family, is_ipv4) in [("IPv4", true), ("IPv6", false)] {
        let ends =
            Vec::from_iter(outside.difference(&shown).filter(|each| each.contains('.') == is_ipv4).chain(&names));
        for (from, to) in ends.iter().flat_map(|from| ends.iter().map(move |to| (from, to))) {
            if from == to || !(names.contains(*from) || names.contains(*to)) {
                continue;
            }
            let [before, after] = both.map(|firewall| reach(firewall, [from, to], is_ipv4));
            let expected = (before != after).then(|| json!([after.without(&before), before.without(&after)]));
            let mut listed = Vec::new();
            for (number, change) in report["changes"].as_array().unwrap().iter().enumerate() {
                if change["family"] == family
                    && is_in(&report, &change["from"], from)
                    && is_in(&report, &change["to"], to)
                {
                    listed.push(json!([change["opens"], change["closes"]]));
                    confirmed.insert(number);
                }
            }
            assert_eq!(listed, Vec::from_iter(expected), "seed {seed}: from {from} to {to}, over {family}");
            changed_pairs += listed.len();
        }
    }
    assert_eq!(confirmed.is_empty(), report["changes"] == json!([]), "seed {seed}: the exit code is wrong");
    changed_pairs
}

#[tokio::test]
async fn impact_is_the_difference_of_reach_over_all_pairs() {
    let mut changed_pairs = 0;
    for seed in 0..std::env::var("KSR_HISTORIES").map_or(120, |count| count.parse().unwrap()) {
        changed_pairs += compare_all_pairs(seed).await;
    }
    assert!(changed_pairs > 1000, "{changed_pairs}");
}
