//! `ksr preview -f` accepts what kubectl accepts, and prints the keys that the real server's objects would produce.

use harness::{Launch, World};
use serde_json::{Value, json};

use crate::support::*;

const CONFIG: &str = "
schemas: [contiv, v1]
custom:
  - {name: specs, resource: services, prefix: /specs/, entries: '{object.metadata.name: object.spec}'}
  - {name: keys, resource: secrets, prefix: /keys/, allow-secrets: true, entries: '{object.type: object.data}'}";

const SERVICE: &str =
    "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}\n";

fn offline(file: impl AsRef<[u8]>) -> Launch {
    Launch::new(KSR).env("KUBECONFIG", "absent").config(CONFIG).file("app.yaml", file)
}

/// The server gives each object a uid, and a file has none.
fn by_key(preview: &Value) -> serde_json::Map<String, Value> {
    let mut items = serde_json::Map::new();
    for item in preview["items"].as_array().unwrap() {
        let mut value = item["value"].clone();
        value.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove("uid"));
        items.insert(item["key"].as_str().unwrap().to_owned(), value);
    }
    items
}

#[tokio::test]
async fn a_file_gives_the_keys_that_it_gives_once_kubectl_has_created_it() {
    let aliases: String = (0..150).map(|number| format!("    label-{number}: *same\n")).collect();
    let file = format!(
        "{SERVICE}---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
spec:
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec:
      securityContext: {{}}
      securityContext: {{runAsUser: 1}}
      containers: [{{name: app, image: app, args: [cat, -, null]}}]
---
\u{feff}# Another file.
apiVersion: batch/v1
kind: Job
metadata: {{generateName: once-}}
spec: {{template: {{spec: {{restartPolicy: Never, containers: [{{name: app, image: app}}]}}}}}}
---
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  namespace: ignored
  labels:
    first: &same value
    é: dropped
  labels:
    commit: 1234e567
    merged: own
    <<: [{{merged: first}}, {{merged: second}}]
    y: oFF
    0x1f: 0x1ffffffffffffffff
    1.0: !tagged 12
    empty:
{aliases}---
apiVersion: v1
kind: Service
metadata: {{name: sticky, namespace: shop}}
spec:
  type: NodePort
  clusterIP: 10.96.0.10
  sessionAffinity: ClientIP
  ports: [{{name: a, port: 80.0, nodePort: 30080}}, {{name: b, port: 0123, targetPort: http, nodePort: 30081, protocol: UDP}}]
---
{{apiVersion: v1, kind: Service, metadata: {{name: outside}}, spec: {{type: ExternalName, externalName: example.com}}}}
---
apiVersion: v1
kind: Pod
metadata: {{name: agent}}
spec: {{hostNetwork: true, serviceAccount: agent, containers: [{{name: app, image: app, ports: [{{containerPort: 9}}], resources: {{limits: {{cpu: 1}}}}}}]}}
---
{{apiVersion: v1, kind: Node, metadata: {{name: n1}}, spec: {{podCIDRs: [10.1.0.0/24], taints: [{{key: node.kubernetes.io/not-ready, effect: NoSchedule}}]}}}}
---
{{apiVersion: v1, kind: Endpoints, metadata: {{name: old}}, subsets: [{{addresses: [{{ip: 10.1.0.1}}], ports: [{{port: 1}}]}}]}}
---
{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {{name: new}}, addressType: IPv4, endpoints: [{{addresses: [10.1.0.1]}}], ports: [{{port: 1}}]}}
---
{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: in}}, spec: {{podSelector: , ingress: [null, {{ports: [{{port: 1}}, null]}}]}}}}
---
{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: out}}, spec: {{podSelector: {{matchLabels: {{app: }}}}, egress: [{{}}]}}}}
---
{{apiVersion: v1, kind: Secret, metadata: {{name: keys}}, data: {{a: \"YWJj\\nYQ==\", c: }}, stringData: {{b: b}}}}
"
    );
    let world = World::start(KSR).await;
    world.api.kubectl(&["create", "-f", "-"], &file).unwrap();
    let live = by_key(&run(world.ksr().config(CONFIG), "preview -o json", 0).await.json());
    let utf16: Vec<u8> =
        format!("\u{feff}{file}").replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [file.into_bytes(), utf16] {
        let previewed = by_key(&run(offline(file), "preview -f app.yaml -o json", 0).await.json());
        assert!(previewed.len() >= 20, "{:?}", previewed.keys());
        for (key, value) in &previewed {
            assert_eq!(Some(value), live.get(key), "{key}");
        }
    }
}

#[tokio::test]
async fn what_the_server_refuses_is_an_error_that_names_the_field() {
    let world = World::start(KSR).await;
    let policy = |spec: &str| {
        format!("{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: db}}, spec: {spec}}}")
    };
    let rule = |rule: &str| policy(&format!("{{podSelector: {{}}, ingress: [{rule}]}}"));
    let object = |kind: &str, rest: &str| format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: db}}, {rest}}}");
    for (document, expected) in [
        (policy("{podSelector: {app: db}}"), "spec.podSelector.app: unknown field"),
        (policy("{podSelector: {app: }}"), "spec.podSelector.app: unknown field"),
        (policy("{}").replace("/v1", "/v2"), "write networking.k8s.io/v1 and NetworkPolicy"),
        (policy("{}").replace("db", "My_DB"), "metadata.name:"),
        (policy("{podSelector: {matchLabels: {a: b c}}}"), "spec.podSelector.matchLabels.a: write up to 63"),
        (object("Service", "spec: {ports: [{port: 80}, {port: 81}]}"), "spec.ports[0].name:"),
        (object("Service", "spec: {selector: {a: 089}}"), "spec.selector.a: write text"),
        (policy("{policyTypes: [ingress]}"), "spec.policyTypes[0]: unknown value \"ingress\"; did you mean `Ingress`?"),
        (policy("{podSelector: {matchExpressions: [{key: a, operator: In}]}}"), "matchExpressions[0].values:"),
        (policy("{podSelector: {matchLabels: {version: 1}}}"), "spec.podSelector.matchLabels.version: write text"),
        (rule("{ports: [{port: '5432'}]}"), "spec.ingress[0].ports[0].port: write a number with no quotes"),
        (rule("{ports: [{port: 2, endPort: 1}]}"), "ports[0].endPort:"),
        (rule("{ports: [{protocol: tcp}]}"), "ports[0].protocol:"),
        (rule("{to: []}"), "spec.ingress[0].to: unknown field"),
        (rule("{from: [{}]}"), "spec.ingress[0].from[0]: give a peer"),
        (rule("{from: [{ipBlock: {cidr: 10.0.0.1}}]}"), "ipBlock.cidr:"),
        (rule("{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [11.0.0.0/16]}}]}"), "ipBlock.except[0]:"),
        (object("Service", "spec: {ports: [{port: '80'}]}"), "spec.ports[0].port: write a whole number"),
        (object("Service", "spec: {ports: [{port: 80, targetPort: '8080'}]}"), "spec.ports[0].targetPort:"),
        (object("Pod", "spec: {containers: [{name: a, image: a, port: 1}]}"), "spec.containers[0].port: unknown field"),
        (object("Namespace", "labels: {a: b}"), "labels: unknown field"),
    ] {
        let file = format!("# One object.\n{document}");
        assert!(world.api.kubectl(&["create", "--dry-run=server", "-f", "-"], &file).is_err(), "{file}");
        let stderr = run(offline(&file), "preview -f app.yaml", 2).await.stderr;
        assert_has(&stderr, "app.yaml: document 1: ");
        assert_has(&stderr, expected);
    }
}

#[tokio::test]
async fn a_field_of_a_newer_server_can_be_let_through() {
    let service =
        |metadata: Value| json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"new": 1}});
    let written = json!({"name": "a"});
    let served = json!({"name": "a", "uid": "1", "resourceVersion": "1"});
    for (metadata, line) in [(written, "preview -f app.yaml --validate=false"), (served, "preview -f app.yaml")] {
        let ran = run(offline(service(metadata).to_string()), line, 0).await;
        assert_has(&ran.stderr, "warning: app.yaml: document 1: Service a: spec.new: unknown field");
        assert_has(&ran.stdout, "/services/default/a");
    }
}

#[tokio::test]
async fn a_folder_is_read_and_no_unread_object_stops_it() {
    let config = "{schemas: [v1], namespaces: {exclude: [private]}}";
    let generated = "kind: Pod\napiVersion: v1\nmetadata: {generateName: job-}\n";
    let unread = "kind: Deployment\napiVersion: apps/v1\n---\n\
                  kind: Pod\napiVersion: v1\nmetadata: {name: a, namespace: private}\nspec: {wrong: 1}\n";
    let folder = tempfile::tempdir().unwrap();
    let line = format!("preview -f {} -o json", folder.path().display());
    assert_has(&run(offline("").config(config), &line, 2).await.stderr, "the folder has no .json, .yaml or .yml file");
    let two = format!("{generated}---\n{generated}");
    for (name, text) in [("a.yaml", SERVICE), ("b.yml", &two), ("c.yaml", unread), ("README.md", "# [")] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let keys = column(&run(offline("").config(config), &line, 0).await.json()["items"], "key");
    let expected = ["pods/default/job-00002", "pods/default/job-00003", "services/default/web"];
    assert_eq!(keys, json!(expected.map(|key| format!("/ksr/v1/default/{key}"))));
}
