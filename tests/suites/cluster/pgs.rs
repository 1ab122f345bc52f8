//! Which placement groups `osd-netd` serves, and what a request for any other gets.

use osd_net::cluster::Monitor;
use osd_net::osd::{Operation, OsdOp, OsdOpReply};
use osd_net::{EntityType, Inbox, Network, Received};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::succeed;
use osd_net_tests::osd::locate;
use osd_net_tests::wait::{until, with_timeout};
use rustix::process::Signal;

use crate::declined::{send, until_all_say};
use crate::joined;

fn unserved_for(daemon: &Daemon, reason: &str) -> usize {
    let pgs = daemon.admin("pgs")["pgs"].take();
    let unserved = pgs.as_array().unwrap().iter().filter(|pg| pg["served"] == false);
    unserved.filter(|pg| pg["reason"].as_str().unwrap().contains(reason)).count()
}

pub(crate) async fn a_pg_is_served_only_if_no_other_osd_may_have_its_objects(
    release: &'static str,
) {
    let (cluster, daemon) = joined(release, &[]);
    succeed(&mut cluster.rados("-p bench put theirs /etc/passwd"));

    // The PGs of a pool that is moved here are not served while their last OSD says nothing.
    cluster.ceph("osd pool create moving 2 2");
    cluster.until_pgs_are(&[("active+clean", 14)]);
    cluster.signal("osd.0", Signal::STOP);
    for pool in ["bench", "moving"] {
        cluster.ceph(&format!("osd pool set {pool} crush_rule apart"));
    }
    until_all_say(&cluster, &daemon, "osd.0 may have its objects");

    // A new process finds the same in the old maps.
    daemon.stop();
    let daemon = cluster.join_under("exec", "--store null");
    assert_eq!(unserved_for(&daemon, "osd.0 may have its objects"), 10);

    // The request waits, where an answer would have been "no such object".
    // Neither may a key that this daemon cannot interpret get an error.
    let keyring = cluster.add_key("client.rbd", "profile rbd", "profile rbd");
    let stat = format!("--id rbd --keyring {} -p bench stat theirs", keyring.display());
    let mut stat = send(&daemon, cluster.rados(&stat));
    cluster.ceph("osd pool set bench crush_rule replicated_rule");
    cluster.signal("osd.0", Signal::CONT);
    assert!(stat.wait().success());
    // The pool that osd.0 reports as empty stays here.
    cluster.until_pgs_are(&[("active+clean", 14)]);
    assert_eq!(daemon.admin("status")["num_pgs"], 6);

    cluster.ceph("osd pool set ours size 2");
    until("the PGs call for replicas", || {
        cluster.ceph("pg ls-by-pool ours").matches("undersized+incomplete").count() == 4
    });
}

pub(crate) async fn a_client_with_an_old_map_gets_the_new_one_and_no_answer(release: &'static str) {
    const OSD_MAP: u16 = 41;
    let (cluster, daemon) = joined(release, &[]);
    for pool in ["moving", "splitting"] {
        cluster.ceph(&format!("osd pool create {pool} 1 1 replicated apart"));
    }
    let network = Network::new(&cluster.config("client.admin")).unwrap();
    let monitor = Monitor::connect(&network).await.unwrap();
    let mut requests = Vec::new();
    for name in ["moving", "splitting", "ours"] {
        let pool = monitor.osd_map().pools().iter().find(|pool| pool.name == name).unwrap().id;
        let place = locate(&monitor, name, "", "object").await;
        requests.push(OsdOp::with_operations(pool, "object", [Operation::write_full("x")]).placed(
            place.group,
            place.hash,
            place.epoch,
        ));
    }
    cluster.ceph("osd pool set moving crush_rule replicated_rule");
    until("the PG has moved", || daemon.admin("status")["num_pgs"] == 5);
    cluster.ceph("osd pool set splitting pg_num 2");
    until("the other has split", || daemon.admin("status")["num_pgs"] == 6);

    let (handler, inbox) = Inbox::new();
    let messenger = network.messenger(monitor.client_name()).build(handler);
    let connection = messenger.connection(EntityType::OSD, daemon.addr);
    for (request, tid) in requests.into_iter().zip(1..) {
        connection.send(request.with_tid(tid).encode()).await.unwrap();
    }
    let mut received = Vec::new();
    while received.last().is_none_or(|(kind, _)| *kind == OSD_MAP) {
        if let Received::Message(_, message) =
            with_timeout("a message", inbox.recv()).await.unwrap()
        {
            received.push((message.kind, message.tid));
        }
    }
    received.dedup();
    assert_eq!(received, [(OSD_MAP, 0), (OsdOpReply::KIND, 3)]);
}
