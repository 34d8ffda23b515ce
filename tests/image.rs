//! Runs the files of a built image as a container runtime would: as the image's user, with a read-only
//! root and its own name server. `scripts/image` builds the image and runs this, as root.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use harness::objects::pod;
use harness::{Launch, V1, World};
use serde_json::{Value, json};
use tokio::net::UdpSocket;

/// This script runs in its own mount namespace. Its arguments are the image's files, a scratch folder, the user and the
/// command.
const CONTAINER: &str = r#"set -e; image=$1 scratch=$2 user=$3; shift 3
    /bin/cp -a "$image/." "$scratch/root"
    /bin/mount --bind "$scratch/root" "$scratch/root"
    /bin/mount -o remount,bind,ro "$scratch/root"
    /bin/mount -t proc proc "$scratch/root/proc"
    exec /usr/sbin/chroot --userspec "$user" "$scratch/root" "$@""#;

/// Starts a name server on the standard DNS port, which resolves every name to 127.0.0.1. Returns its address.
async fn name_server() -> String {
    let address = format!("127.{}.{}.53", fastrand::u8(1..), fastrand::u8(..));
    let socket = UdpSocket::bind((address.as_str(), 53)).await.unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            let mut reply = query[..length].to_vec();
            (reply[2], reply[3]) = (0x81, 0x80);
            if reply.ends_with(&[0, 1, 0, 1]) {
                // The reply has one answer: the question's name, type A, class IN, 60 s, and four bytes.
                reply[7] = 1;
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 127, 0, 0, 1]);
            }
            socket.send_to(&reply, client).await.unwrap();
        }
    });
    address
}

fn put(root: &Path, name: &str, contents: impl AsRef<[u8]>) {
    let file = root.join(name);
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(&file, contents).unwrap();
    std::fs::set_permissions(file, PermissionsExt::from_mode(0o644)).unwrap();
}

#[tokio::test]
async fn the_image_resolves_a_name_and_reflects_a_cluster_as_a_pod_would() {
    let variable = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/image"));
    let config = serde_json::from_str::<Value>(&variable("KSR_IMAGE_CONFIG")).unwrap()["OCIv1"]["config"].take();
    let texts = |field: &str| config[field].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
    let world = World::start("").await;
    let scratch = tempfile::TempDir::new().unwrap();

    // A kubelet would add these files.
    let root = scratch.path().join("root");
    let account = "var/run/secrets/kubernetes.io/serviceaccount";
    put(&root, "etc/resolv.conf", format!("nameserver {}\n", name_server().await));
    put(&root, &format!("{account}/token"), &world.kube.token);
    put(&root, &format!("{account}/namespace"), "default");
    put(&root, &format!("{account}/ca.crt"), std::fs::read(world.api.folder().join("ca.crt")).unwrap());
    std::fs::create_dir(root.join("proc")).unwrap();

    let image = variable("KSR_IMAGE_ROOT");
    let user = config["User"].as_str().unwrap();
    let mut launch = Launch::new("/usr/bin/unshare")
        .args(&["--mount", "/bin/sh", "-c", CONTAINER, "container", &image, scratch.path().to_str().unwrap(), user])
        .args(&texts("Entrypoint").chain(["--schema=v1", "--encoding=json"]).collect::<Vec<_>>())
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", world.api.port.to_string())
        .env("KSR_ETCD_ENDPOINTS", format!("etcd.ksr-system.svc.test:{}", world.etcd.port));
    for (name, value) in texts("Env").filter_map(|each| each.split_once('=')) {
        launch = launch.env(name, value);
    }
    let mut ksr = launch.ready().await;
    world.kube.create(&pod("default", "web")).await;
    world.store.wait_for_field(&format!("{V1}pods/default/web"), "/metadata/name", json!("web")).await;

    let about = |file| std::fs::read_to_string(format!("/proc/{}/{file}", ksr.id())).unwrap();
    assert!(about("status").contains("Uid:\t65532\t65532"));
    assert!(about("mounts").lines().any(|mount| mount.contains(" / ") && mount.contains(" ro")), "{}", about("mounts"));
    assert!(ksr.terminate().await.success());
}
