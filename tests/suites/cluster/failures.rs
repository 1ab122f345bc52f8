//! When our OSD reports another as failed, and when it blames itself.

use osd_net::Network;
use osd_net_tests::cluster::{Cluster, UUID, loopback_ip};
use osd_net_tests::namespaces::Hosts;
use osd_net_tests::osd::start_without_store;
use osd_net_tests::wait::{until, with_timeout};
use rustix::process::Signal;

pub(crate) async fn a_rejecting_firewall_gets_no_healthy_osd_marked_down(release: &'static str) {
    let hosts = Hosts::new();
    let lines =
        ["osd heartbeat interval = 1", "osd heartbeat grace = 4", "mon osd min down reporters = 1"];
    let cluster = Cluster::start_with("192.0.2.99", release, &lines, &[("MGR", "false")]);
    cluster.create_osd_1();
    let firewall = "nft add table ip wall; nft add chain ip wall out '{ type filter hook output priority 0; }'; \
                    nft add rule ip wall out tcp dport 6800-7568 reject with tcp reset";
    hosts.shell(0, firewall);
    let daemon =
        cluster.join_under(&hosts.exec(0), "--public-addr 192.0.2.1 --cluster-addr 192.0.2.1");
    let times_it_blamed_itself = || daemon.log().matches("osd.0 is not reported").count();
    until("the daemon blames itself", || times_it_blamed_itself() == 1);
    assert!(
        daemon.peer(0)["public"]["fault"].as_str().unwrap().contains("refused"),
        "{}",
        daemon.peer(0)
    );

    // The refusals now come from an address that has answered, but osd.0's own pings go on.
    hosts.shell(0, "nft delete table ip wall");
    until("osd.0 answers", || daemon.peer(0)["state"] == "up");
    hosts.shell(0, firewall);
    until("the daemon blames itself again", || times_it_blamed_itself() == 2);
    assert!(
        daemon.log().contains("connection refused") && !cluster.log().contains("osd.0 reported"),
        "{}",
        cluster.log()
    );
}

pub(crate) async fn a_killed_osd_is_reported_at_once_and_its_session_ends(release: &'static str) {
    // With this grace, only a refused connection can get an OSD marked down.
    let cluster =
        Cluster::start(release, &["osd heartbeat grace = 3600", "osd heartbeat interval = 1"]);
    cluster.create_osd_1();
    let witness_uuid = UUID.replace('f', "a");
    cluster.ceph(&format!("osd new {witness_uuid}"));
    let keyring = cluster.add_key("osd.2", "allow profile osd", "allow *");
    // This OSD waits for the grace, so only the map can end its session.
    let config = cluster.config("osd.2").with("keyring", keyring.to_str().unwrap()).unwrap();
    let network =
        Network::new(&config.with("osd_fast_fail_on_connection_refused", "false").unwrap())
            .unwrap();
    let witness = start_without_store(network.osd(2).join(witness_uuid.parse().unwrap()), ()).await;
    let session = witness.handle().peer(0).unwrap().connection().unwrap();
    session.ready().await.unwrap();

    let daemon = cluster.join_under("exec", "--osd-heartbeat-interval 600");
    until("both peers answer", || [0, 2].iter().all(|id| daemon.peer(*id)["state"] == "up"));
    until("osd.0 pings us on both networks", || {
        ["front", "back"].iter().all(|network| {
            let dump = daemon.admin(&format!("messenger dump heartbeat-{network}"));
            let sessions = dump["messengers"][0]["connections"].as_array().unwrap().iter();
            sessions.filter(|it| it["peer"] == "osd.0" && it["received_messages"] != 0).count() == 2
        })
    });
    cluster.signal("osd.0", Signal::KILL);
    with_timeout("the session with osd.0 ends", session.closed()).await;
    until("the log has our report", || {
        cluster.log().contains("connection refused reported by osd.1")
    });
}

pub(crate) async fn the_osds_of_one_machine_have_one_vote(release: &'static str) {
    let lines = [
        "osd heartbeat interval = 1",
        "osd heartbeat grace = 4",
        "mon osd adjust heartbeat grace = false",
    ];
    let cluster = Cluster::start_with(&loopback_ip(), release, &lines, &[("MGR", "false")]);
    let join = |id, ip: &str| {
        cluster.join_as(id, "exec", &format!("--public-addr {ip} --cluster-addr {ip}"))
    };
    let machine = loopback_ip();
    let pair = [join(1, &machine), join(2, &machine)];
    let other = join(3, &loopback_ip());
    let all = || pair.iter().chain([&other]);
    until("all hear from osd.0", || all().all(|daemon| daemon.peer(0)["state"] == "up"));

    // Neither of the pair has a CRUSH host, so the monitors would take their word as that of two.
    other.process.signal(Signal::STOP);
    until("both have noticed", || pair.iter().all(|daemon| daemon.peer(3)["state"] == "down"));
    until("the stock OSD's report makes it two", || !cluster.is_up(3));
    let reports = |by| cluster.log().contains(&format!("osd.3 reported failed by osd.{by}"));
    until("the log has caught up", || reports(0));
    assert_eq!([0, 1, 2].map(reports), [true, true, false], "{}", cluster.log());
}
