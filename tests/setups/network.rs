//! Tests names with several addresses, and both IP families. ksr runs in Linux namespaces of its own, which need no
//! root.

use harness::{Etcd, Launch, free_port};

use crate::support::*;

/// Returns a ksr that runs after a shell command, in new Linux namespaces of these kinds.
fn unshared(kinds: &str, command: &str) -> Launch {
    let script = format!("set -e; {command}");
    Launch::new("/usr/bin/unshare").args(&["--map-root-user", kinds, "/bin/bash", "-c", &script, KSR])
}

#[tokio::test]
async fn every_address_behind_a_name_is_tried() {
    let mut etcd = Etcd::new(&[]);
    // This listener accepts connections and never answers.
    let _hung = std::net::TcpListener::bind(("127.0.0.2", etcd.port)).unwrap();
    etcd.flags.push(format!("--listen-client-urls=http://127.0.0.3:{0},http://127.0.0.1:{0}", etcd.port));
    etcd.start().await;
    let launch = unshared("--mount", "/bin/mount --bind hosts /etc/hosts; exec $0 get pods");
    let launch = launch.file("hosts", "127.0.0.2 members.test\n127.0.0.3 members.test\n").env("RESOLV_MULTI", "on");
    let get = launch.env("KSR_ETCD_ENDPOINTS", format!("members.test:{}", etcd.port)).run().await;
    assert_eq!(get.code, 0, "{get:?}");
}

#[tokio::test]
async fn the_default_address_answers_in_both_families() {
    let kubeconfig = format!(
        "{{current-context: a, contexts: [{{name: a, context: {{cluster: a}}}}], \
         clusters: [{{name: a, cluster: {{server: 'http://127.0.0.1:{}'}}}}]}}",
        free_port()
    );
    // The host's own default would keep an IPv6 socket to IPv6.
    let command = r#"PATH=/usr/sbin:/usr/bin:/sbin:/bin; ip link set lo up; echo 1 >/proc/sys/net/ipv6/bindv6only
        rm http.conf; $0 --kubeconfig kubeconfig & trap "kill $!" EXIT
        for host in 127.0.0.1 ::1; do
            until exec 3<>/dev/tcp/$host/9191; do sleep 0.1; done 2>/dev/null
            printf 'GET /livez HTTP/1.0\r\n\r\n' >&3; head -1 <&3
        done"#;
    let ran = unshared("--net", command).file("kubeconfig", kubeconfig).run().await;
    assert_eq!(ran.stdout.matches("200 OK").count(), 2, "{ran:?}");
}
