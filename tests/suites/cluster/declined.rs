//! Pools that need more than our OSD supports, and what Ceph's own daemons make of that.

use std::process::{Command, Stdio};

use osd_net::osd::{Errno, Request, Requests, Service, Support};
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::{Process, finish, succeed};
use osd_net_tests::wait::until;

use crate::embedding::cluster_and_network;
use crate::{error_of, joined};

/// Waits until `pgs`, the daemon's log and the cluster's log all have this reason.
pub(crate) fn until_all_say(cluster: &Cluster, daemon: &Daemon, reason: &str) {
    until(&format!("`pgs` and both logs say {reason:?}"), || {
        [daemon.admin("pgs").to_string(), daemon.log(), cluster.log()]
            .iter()
            .all(|text| text.contains(reason))
    });
}

/// Starts a stock client, and waits until the daemon has had a message from it.
pub(crate) fn send(daemon: &Daemon, mut client: Command) -> Process {
    let connections =
        || daemon.admin("messenger dump public")["messengers"][0]["connections"].take();
    let ids = || connections().as_array().unwrap().iter().map(|it| it["id"].as_u64()).max();
    let (newest, client) = (ids(), Process::spawn(client.stdout(Stdio::null())));
    until("the client's request has arrived", || {
        let is_new = |it: &serde_json::Value| Some(it["id"].as_u64()) > newest;
        connections()
            .as_array()
            .unwrap()
            .iter()
            .any(|it| is_new(it) && it["received_messages"] != 0)
    });
    client
}

pub(crate) async fn an_mds_outlives_a_file_that_is_overwritten_in_our_pool(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    for line in ["osd pool create meta 2 2", "fs new fs meta bench", "fs add_data_pool fs ours"] {
        cluster.ceph(line);
    }
    until_all_say(&cluster, &daemon, "not served to CephFS");
    succeed(&mut cluster.rados("-p ours put no-file /etc/passwd"));
    let mut mds = cluster.program("ceph-mds", "-i a -f");
    for (name, caps) in [("mds.a", "allow profile mds"), ("client.fs", "allow *")] {
        let mut add = cluster.program("ceph", &format!("auth get-or-create {name} -o"));
        succeed(
            add.arg(cluster.file(name)).args(["mon", caps, "osd", "allow *", "mds", "allow *"]),
        );
    }
    mds.arg("--keyring").arg(cluster.file("mds.a")).arg("--mds-data").arg(cluster.file("run"));
    let mut mds = Process::spawn(mds.stdout(Stdio::null()).stderr(Stdio::null()));
    until("the MDS is active", || cluster.ceph("mds stat").contains("up:active"));

    // Each truncation of a file that has a size makes the MDS itself write to the file's pool.
    let truncate_in = |pool: &str| {
        let script = format!(
            "import cephfs\n\
             fs = cephfs.LibCephFS(conffile='{}', auth_id='fs', conf={{'keyring': '{}'}})\n\
             fs.mount(); fs.mkdir('/{pool}', 0o755)\n\
             fs.setxattr('/{pool}', 'ceph.dir.layout.pool', b'{pool}', 0)\n\
             fs.close(fs.open('/{pool}/file', 'w', 0o644))\n\
             for size in (100, 10, 5): fs.truncate('/{pool}/file', size)\n\
             print(fs.stat('/{pool}/file').st_size)",
            cluster.file("ceph.conf").display(),
            cluster.file("client.fs").display(),
        );
        let mut python = Command::new("/usr/bin/python3");
        python.args(["-c", &script]);
        python
    };
    let _blocked = send(&daemon, truncate_in("ours"));
    assert!(daemon.admin("messenger dump public").to_string().contains("mds.0"));
    assert_eq!(succeed(&mut truncate_in("bench")).trim(), "5");
    assert_eq!(mds.0.try_wait().unwrap(), None);
}

pub(crate) async fn a_tier_or_a_snapshot_makes_requests_wait_until_it_is_undone(
    release: &'static str,
) {
    let (cluster, daemon) = joined(release, &[]);
    succeed(&mut cluster.rados("-p bench put theirs /etc/passwd"));
    for step in ["add bench ours", "cache-mode ours writeback", "set-overlay bench ours"] {
        cluster.ceph(&format!("osd tier {step}"));
    }
    until_all_say(&cluster, &daemon, "is a cache tier");
    // An answer would have been "no such object".
    let mut stat = send(&daemon, cluster.rados("-p bench stat theirs"));
    for step in ["cache-mode ours proxy", "remove-overlay bench", "remove bench ours"] {
        cluster.ceph(&format!("osd tier {step}"));
    }
    assert!(stat.wait().success());

    succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    succeed(&mut cluster.rados("-p ours mksnap before"));
    until_all_say(&cluster, &daemon, "has a snapshot");
    let mut removal = send(&daemon, cluster.rados("-p ours rm object"));
    succeed(&mut cluster.rados("-p ours stat object"));
    assert!(error_of(cluster.rados("-p ours -s before stat object")).contains("not supported"));
    succeed(&mut cluster.rados("-p ours rmsnap before"));
    assert!(removal.wait().success());

    // The monitors keep a removed snapshot in every map until all PGs say that they have purged it.
    let is_queued = || cluster.ceph("osd dump").contains("removed_snaps_queue");
    until("the snapshot is pruned", || !is_queued());
    succeed(&mut cluster.rados("-p ours mksnap again"));
    succeed(&mut cluster.rados("-p ours rmsnap again"));
    until("a later one is pruned too", || !is_queued());
}

pub(crate) async fn an_images_snapshot_fails_only_that_images_writes(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    let rbd = |args: &str| cluster.program("rbd", args);
    let write = |image| {
        rbd(&format!("bench bench/{image} --io-type write --io-total 4K --rbd-cache=false"))
    };
    for image in ["one", "two"] {
        succeed(&mut rbd(&format!("create bench/{image} --size 4M --data-pool ours")));
    }
    succeed(&mut rbd("snap create bench/one@before"));
    until_all_say(&cluster, &daemon, "served without snapshots");
    succeed(&mut write("two"));
    // rbd exits with the errno, which is `EOPNOTSUPP`, and may do so before its log has the reason.
    assert_eq!(finish(&mut write("one")).status.code(), Some(95));
    succeed(&mut rbd("snap rm bench/one@before"));
    succeed(&mut write("one"));
}

/// Answers each request with an error that tells how many snapshots it must keep.
struct Capable;

impl Service for Capable {
    fn request(&self, request: Request) {
        let has_snapshots = !request.snap_context().snapshots.is_empty();
        request.fail(if has_snapshots { Errno::NO_DATA } else { Errno::INVALID });
    }

    fn support(&self) -> Support {
        Support::default().with_cephfs().with_tiering()
    }
}

pub(crate) async fn a_service_gets_the_pools_that_it_supports(release: &'static str) {
    let (cluster, network) = cluster_and_network(release, &[]);
    let builder = network.osd(1).join(UUID.parse().unwrap());
    let clients = Requests::new(&builder.handle(), Capable);
    let _osd = builder.start(clients, ()).await.unwrap();
    cluster.ceph("osd pool application enable ours cephfs");
    succeed(&mut cluster.rados("-p ours mksnap before"));
    cluster.ceph("osd tier add ours bench");
    assert!(error_of(cluster.rados("-p ours put object /etc/passwd")).contains("No data"));
}
