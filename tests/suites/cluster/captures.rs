//! The codecs against what Ceph's clients really send.

use std::collections::HashSet;
use std::mem::discriminant;
use std::net::TcpListener;
use std::sync::Arc;

use osd_net::internals::encoded_operations;
use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply};
use osd_net::{Connection, Message};
use osd_net_tests::cluster::UUID;
use osd_net_tests::lab::finish;
use osd_net_tests::osd::start_without_store;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::until;
use parking_lot::Mutex;

use crate::embedding::cluster_and_network;

const RADOS_COMMANDS: &str = "put a /etc/passwd;append a /etc/passwd;get a -;truncate a 5;stat a;rm a;create a;\
    setxattr a n v;getxattr a n;listxattr a;rmxattr a n;setomapval a k v;getomapval a k;listomapkeys a;\
    listomapvals a;rmomapkey a k;setomapheader a h;getomapheader a;clearomap a;ls;notify a text;watch a;\
    set-alloc-hint a 4096 512;lock get a name;listsnaps a;-N space --object-locator key stat a";

pub(crate) async fn captured_requests_are_encoded_again_byte_for_byte(release: &'static str) {
    let no_keys = ["cluster", "service", "client"].map(|it| format!("auth {it} required = none"));
    let mut lines = vec!["mon allow pool delete = true", "paxos propose interval = 0.1"];
    lines.extend(no_keys.iter().map(String::as_str));
    let (cluster, network) = cluster_and_network(release, &lines);
    let captured = Arc::new(Mutex::new(Vec::new()));
    let capture = captured.clone();
    // Only plain writes succeed, so that a test gets past its set-up and needs no output.
    let clients = move |connection: &Connection, message: Message| {
        let Ok(request) = OsdOp::decode(message.clone()) else { return };
        capture.lock().push((message.front.to_vec(), message.data.to_vec(), request.clone()));
        let reply = OsdOpReply::performing(&request, |operation| match operation {
            Operation::Write { .. } | Operation::WriteFull { .. } => Ok(Default::default()),
            _ => Err(Errno::IO),
        });
        let _ = connection.reply(reply.encode());
    };
    // An OSD shows nobody the bytes of a request. So a plain messenger takes the address of one that
    // has booted.
    cluster.ceph("osd set nodown");
    let osd = start_without_store(network.osd(1).join(UUID.parse().unwrap()), ()).await;
    let addr = osd.addrs().public;
    drop(osd);
    until("the port is free", || TcpListener::bind(addr.socket()).is_ok());
    let rig = Rig::posix(&cluster.ip);
    let _stand_in = rig.osd(1).inline(clients).listen_on(addr).await;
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
        assert_eq!(encoded_operations(&rebuilt), encoded_operations(&request));
        let is_typed = |it: &Operation| !matches!(it, Operation::Other { .. });
        kinds.extend(request.operations().filter(is_typed).map(|it| discriminant(&it)));
        let again = request.clone().encode();
        assert_eq!((again.front.to_vec(), again.data.to_vec()), (front, data), "{request:?}");
    }
    assert!(kinds.len() >= 24, "only {} kinds of operation were captured", kinds.len());
}
