//! Linux's own Ceph client, which speaks msgr1 unless it is told otherwise.

use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::{self, shell, succeed};

pub(crate) async fn rbd_writes_discards_and_reads_in_each_mode() {
    shell(&format!(
        "modprobe -d {} -a crc32c_generic cbc gcm ctr ghash_generic hmac sha256_generic rbd",
        lab::file("kernel").display()
    ));
    let cluster = Cluster::start_with("127.0.0.1", "16", &[], &[("MGR", "false")]);
    cluster.create_osd_1();
    let daemon = cluster.join_under("exec", "--ms-max-message-size 2M");
    // The image's header needs object classes, so only its data can lie in our pool.
    succeed(
        &mut cluster.program(
            "rbd",
            "create bench/image --size 16 --image-feature layering --data-pool ours",
        ),
    );
    let (key, file) =
        (cluster.ceph("auth get-key client.admin"), cluster.file("data").display().to_string());
    for (port, ms_mode, expected) in [
        (6789, "legacy", ["msgr1", "crc"]),
        (3300, "crc", ["msgr2", "crc"]),
        (3300, "secure", ["msgr2", "secure"]),
    ] {
        shell(&format!(
            "echo 127.0.0.1:{port} name=admin,secret={key},ms_mode={ms_mode} bench image - >/sys/bus/rbd/add_single_major"
        ));
        // The discards clear the middle of one object, and remove another.
        shell(&format!(
            "head -c 1M /dev/urandom >{file} && for at in 0 16; do dd if={file} of=/dev/rbd0 bs=256K seek=$at oflag=direct; done && \
             blkdiscard -f -o 256K -l 256K /dev/rbd0 && blkdiscard -f -o 4M -l 4M /dev/rbd0 && \
             dd if=/dev/zero of={file} bs=256K seek=1 count=1 conv=notrunc && truncate -s 5M {file} && \
             dd if=/dev/rbd0 bs=1M count=5 iflag=direct | cmp - {file}"
        ));
        // A write that is larger than a message fails, where the kernel would send it again for ever.
        let said =
            shell("dd if=/dev/zero of=/dev/rbd0 bs=4M seek=3 count=1 oflag=direct 2>&1 || true");
        assert!(said.contains("Input/output error"), "{said}");
        let dump = daemon.admin("messenger dump public");
        let connection = dump["messengers"][0]["connections"].as_array().unwrap().last().unwrap();
        assert_eq!([&connection["protocol"], &connection["mode"]], expected);
        shell("echo 0 >/sys/bus/rbd/remove_single_major");
    }
}
