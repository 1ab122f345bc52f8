//! The codecs against what Ceph's clients really send.

use std::collections::HashSet;
use std::mem::discriminant;
use std::sync::Arc;

use osd_net::osd::{Errno, Op, Operation, OsdOp, OsdOpReply, send_reply};
use osd_net::{Connection, Message};
use osd_net_tests::cluster::UUID;
use osd_net_tests::lab::finish;
use parking_lot::Mutex;

use crate::embedding::cluster_and_network;

const RADOS_COMMANDS: &str = "put a /etc/passwd;append a /etc/passwd;get a -;truncate a 5;stat a;rm a;create a;\
    setxattr a n v;getxattr a n;listxattr a;rmxattr a n;setomapval a k v;getomapval a k;listomapkeys a;\
    listomapvals a;rmomapkey a k;setomapheader a h;getomapheader a;clearomap a;ls;notify a text;watch a;\
    set-alloc-hint a 4096 512;lock get a name;listsnaps a;-N space --object-locator key stat a";

pub(crate) async fn captured_requests_are_encoded_again_byte_for_byte(release: &'static str) {
    let lines = ["mon allow pool delete = true", "paxos propose interval = 0.1"];
    let (cluster, network) = cluster_and_network(release, &lines);
    let captured = Arc::new(Mutex::new(Vec::new()));
    let capture = captured.clone();
    // Only plain writes succeed, so that a test gets past its set-up and needs no output.
    let clients = move |connection: &Connection, message: Message| {
        let Ok(request) = OsdOp::decode(message.clone()) else { return };
        capture.lock().push((message.front.to_vec(), message.data.to_vec(), request.clone()));
        let is_plain = |op: &Op| matches!(op, Op::Write { .. } | Op::WriteFull { .. });
        let reply = OsdOpReply::answering(&request, |op| {
            if is_plain(op) { Ok(Default::default()) } else { Err(Errno::IO) }
        });
        send_reply(connection, &request, reply);
    };
    let builder = network.osd(1).join(UUID.parse().unwrap());
    let _osd = builder.start(clients, |_: &Connection, _: Message| ()).await.unwrap();
    for command in RADOS_COMMANDS.split(';') {
        finish(&mut cluster.rados(&format!("-p ours {command}")));
    }
    cluster.ceph("osd crush add osd.1 1 root=default");
    cluster.ceph("osd crush reweight osd.0 0");
    let filter = "--gtest_filter=*Checksum*:*CmpExt*:*CmpXattr*:*AssertVersion*:*Omap*:*Sparse*";
    let mut suite = cluster.program("ceph_test_rados_api_c_read_operations", filter);
    finish(suite.env("CEPH_CONF", cluster.file("ceph.conf")));

    let mut kinds = HashSet::new();
    for (front, data, request) in std::mem::take(&mut *captured.lock()) {
        let rebuilt = OsdOp::with_operations(request.pool(), "a", request.operations());
        assert_eq!(rebuilt.ops(), request.ops());
        let is_typed = |it: &Operation| !matches!(it, Operation::Other { .. });
        kinds.extend(request.operations().filter(is_typed).map(|it| discriminant(&it)));
        let again = request.clone().encode();
        assert_eq!((again.front.to_vec(), again.data.to_vec()), (front, data), "{request:?}");
    }
    assert!(kinds.len() >= 24, "only {} kinds of operation were captured", kinds.len());
}
