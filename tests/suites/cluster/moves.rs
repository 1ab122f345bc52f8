//! What becomes of a PG when CRUSH moves it, or when the store that held it is gone.

use std::process::Stdio;

use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::daemon::{Daemon, command, fails, status_at};
use osd_net_tests::lab::{Process, succeed};
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::json;

use crate::declined::{send, until_all_say};
use crate::{error_of, joined};

/// Writes and reads enough objects to reach every PG of a small pool.
fn use_every_pg(cluster: &Cluster, pool: &str) {
    succeed(
        &mut cluster
            .rados(&format!("-p {pool} bench 300 write -b 64 --max-objects 80 --no-cleanup")),
    );
    read_everything(cluster, pool);
}

fn read_everything(cluster: &Cluster, pool: &str) {
    succeed(&mut cluster.rados(&format!("-p {pool} bench 300 seq")));
}

pub(crate) async fn a_misplaced_osd_stays_down_and_returns_with_its_store(release: &'static str) {
    let (cluster, daemon) = joined(release, &["osd max markdown count = 0"]);
    succeed(&mut cluster.rados("-p ours put kept /etc/passwd"));
    use_every_pg(&cluster, "bench");
    // With one copy, some PGs have this OSD alone. With two, it is a member beside the stock one.
    for size in [1, 2] {
        cluster.ceph(&format!("osd pool set bench size {size} --yes-i-really-mean-it"));
        cluster.ceph("osd pool set bench min_size 1");
        cluster.ceph("osd crush set osd.1 4 root=default");
        until_all_say(&cluster, &daemon, "cannot peer with this OSD");
        until("the OSD is down", || !cluster.is_up(1));
        assert!(daemon.admin("status")["reason"].as_str().unwrap().contains("stays down"));
        read_everything(&cluster, "bench");
        use_every_pg(&cluster, "bench");

        cluster.ceph("osd crush set osd.1 1 root=apart");
        succeed(&mut cluster.rados("-p ours stat kept"));
        read_everything(&cluster, "bench");
    }

    // A new process does not boot into the mistake either.
    cluster.ceph("osd crush set osd.1 1 root=default");
    daemon.stop();
    let (up_from, socket) = (cluster.osd(1)["up_from"].take(), cluster.file("run/osd.1.asok"));
    let mut waiting = command("osd-netd", &cluster.join_flags(&cluster.file("osd.1")));
    let _waiting = Process::spawn(waiting.stdout(Stdio::null()).stderr(Stdio::null()));
    until("the new process stays down", || {
        status_at(&socket).is_some_and(|it| it.to_string().contains("stays down"))
    });
    assert_eq!(cluster.osd(1)["up_from"], up_from);
    cluster.ceph("osd crush set osd.1 1 root=apart");
    until("it boots", || cluster.is_up(1));
}

pub(crate) async fn a_stock_osds_id_is_refused_until_it_is_destroyed(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    // A PG that the monitors are still creating has nothing to lose.
    until("the PGs are created", || !cluster.ceph("osd pool ls detail").contains("creating"));
    let uuid = cluster.osd(0)["uuid"].take();
    cluster.signal("osd.0", Signal::KILL);
    cluster.ceph("osd down 0");
    let flags =
        |uuid: &str| format!("{} -i 0 --join --volatile-ok --osd-uuid {uuid}", cluster.conf_flag());
    for store in ["memory", "null"] {
        let flags = format!("{} --store {store}", flags(uuid.as_str().unwrap()));
        fails("osd-netd", &flags, 1, "osd.0 is a stock OSD");
    }
    assert_eq!(cluster.osd(0)["lost_at"], 0);

    cluster.ceph("osd destroy 0 --yes-i-really-mean-it");
    cluster.ceph(&format!("osd new {UUID} 0"));
    let keyring = cluster.add_key("osd.0", "allow profile osd", "allow *");
    let daemon = Daemon::start(&format!("{} --keyring {}", flags(UUID), keyring.display()));
    until_all_say(&cluster, &daemon, "lost with the store of osd.0");
}

pub(crate) async fn a_pg_stays_with_its_objects_wherever_it_is_placed(release: &'static str) {
    let (cluster, first) = joined(release, &[]);
    use_every_pg(&cluster, "ours");
    cluster.ceph("osd pool create empty 2 2 replicated apart");
    let second = cluster.join_as(2, "exec", "");
    cluster.until_pgs_are(&[("active+clean", 14)]);

    cluster.ceph("osd crush add osd.2 1 root=apart");
    cluster.ceph("osd crush reweight osd.1 0");
    cluster.until_pgs_are(&[("active+clean", 10), ("active+clean+remapped", 4)]);
    read_everything(&cluster, "ours");
    use_every_pg(&cluster, "empty");
    assert_eq!([&first, &second].map(|it| it.admin("status")["num_pgs"].take()), [4, 6]);
    assert!(error_of(cluster.program("ceph", "osd safe-to-destroy 1")).contains("pgs"));

    // The monitors drop a `pg_temp` whose OSD is down, and a stock OSD is no place for the PG either.
    cluster.ceph("osd down 1");
    read_everything(&cluster, "ours");
    cluster.ceph("osd pool set ours crush_rule replicated_rule");
    until("the PGs are placed on the stock OSD", || {
        let pg = cluster.ceph_json("pg map 2.0");
        [&pg["up"], &pg["acting"]] == [&json!([0]), &json!([1])]
    });
    read_everything(&cluster, "ours");
    cluster.ceph("osd pool set ours crush_rule apart");

    // The second OSD must not serve the PGs as empty once their holder is gone.
    first.stop();
    cluster.ceph("osd purge 1 --yes-i-really-mean-it --force");
    until_all_say(&cluster, &second, "lost with the store of osd.1");
    cluster.until_pgs_are(&[("active+clean", 10), ("incomplete", 4)]);
}

pub(crate) async fn a_lost_store_is_reported_until_its_objects_are_given_up(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    let pg = cluster.ceph_json("osd map ours object")["pgid"].take();
    daemon.stop();
    // A second restart must not hide what the first has lost.
    cluster.join().stop();
    let daemon = cluster.join();
    until_all_say(&cluster, &daemon, "force-create-pg");
    cluster.until_pgs_are(&[("active+clean", 8), ("incomplete", 4)]);
    let mut put = send(&daemon, cluster.rados("-p ours put object /etc/passwd"));

    cluster.ceph("osd pool create new 1 1 replicated apart");
    succeed(&mut cluster.rados("-p new put object /etc/passwd"));
    assert_eq!(put.0.try_wait().unwrap(), None);
    cluster.ceph(&format!("osd force-create-pg {} --yes-i-really-mean-it", pg.as_str().unwrap()));
    assert!(put.wait().success());
    cluster.until_pgs_are(&[("active+clean", 10), ("incomplete", 3)]);

    // What was written after the loss was given up is lost in its turn.
    until("that is on record", || cluster.ceph("config-key ls").contains("given-up"));
    drop(daemon);
    let daemon = cluster.join();
    cluster.until_pgs_are(&[("active+clean", 8), ("incomplete", 5)]);

    daemon.stop();
    let _null = cluster.join_under("exec", "--store null");
    cluster.until_pgs_are(&[("active+clean", 13)]);
}
