//! Linux's own Ceph client, which speaks msgr1 unless it is told otherwise.

use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::{self, shell, succeed};

pub(crate) async fn rbd_maps_images_and_writes_to_our_osd_over_msgr1() {
    shell(&format!(
        "modprobe -d {} -a crc32c_generic cbc gcm ctr ghash_generic hmac sha256_generic rbd",
        lab::file("kernel").display()
    ));
    let cluster = Cluster::start_with("127.0.0.1", "16", &[], &[("MGR", "false")]);
    cluster.create_osd_1();
    let daemon = cluster.join();
    // The image's header needs object classes, so only its data can lie in our pool. This mark
    // keeps `rbd` from testing that pool with a snapshot.
    std::fs::write(cluster.file("mark"), "overwrite validated").unwrap();
    succeed(cluster.rados("-p ours put rbd_info").arg(cluster.file("mark")));
    succeed(
        &mut cluster.program(
            "rbd",
            "create bench/image --size 16 --image-feature layering --data-pool ours",
        ),
    );
    let key = cluster.ceph("auth get-key client.admin");
    shell(&format!(
        "echo 127.0.0.1 name=admin,secret={key} bench image - >/sys/bus/rbd/add_single_major"
    ));

    let file = cluster.file("data").display().to_string();
    shell(&format!(
        "head -c 1M /dev/urandom >{file} && dd if={file} of=/dev/rbd0 bs=256K oflag=direct && dd if=/dev/rbd0 bs=256K count=4 iflag=direct | cmp - {file}"
    ));
    let connection =
        daemon.admin("messenger dump public")["messengers"][0]["connections"][0].take();
    assert_eq!([&connection["protocol"], &connection["principal"]], ["msgr1", "client.admin"]);
    shell("echo 0 >/sys/bus/rbd/remove_single_major");
}
