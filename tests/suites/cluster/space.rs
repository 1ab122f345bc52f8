//! How our OSD counts its pools' room, frees it, and makes writes wait for it.

use std::sync::Arc;

use osd_net::osd::{Errno, Operation, OsdOp, Request, Requests};
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::lab::succeed;
use osd_net_tests::wait::{until, with_timeout};
use parking_lot::Mutex;

use crate::client::Client;
use crate::declined::send;
use crate::embedding::{cluster_and_network, start_file_osd};
use crate::{error_of, joined};

const QUICK_STATS: [&str; 4] = [
    "mon allow pool delete = true",
    "mon tick interval = 1",
    "mgr stats period = 1",
    "mgr tick period = 1",
];

fn used_kib(cluster: &Cluster) -> u64 {
    let usage = cluster.ceph_json("osd df");
    let ours = usage["nodes"].as_array().unwrap().iter().find(|it| it["id"] == 1).unwrap();
    ours["kb_used"].as_u64().unwrap()
}

/// Fills the pool `ours` to its quota, and checks what the cluster and `FULL_TRY` make of that.
async fn fill_to_quota(cluster: &Cluster) {
    const FULL_TRY: u32 = 0x80_0000;
    let rados = |args: &str| cluster.rados(&format!("-p ours {args}"));
    std::fs::write(cluster.file("data"), vec![1; 100_000]).unwrap();
    for object in ["object", "a", "b", "c", "d", "e"] {
        succeed(&mut rados(&format!("put {object} {}", cluster.file("data").display())));
    }
    cluster.ceph("osd pool set ours pg_num 7");
    until("`ceph df` has the pool's objects and bytes", || {
        let stats = cluster.ceph_json("df")["pools"][1]["stats"].take();
        [&stats["objects"], &stats["stored"]] == [6, 600_000]
    });
    cluster.ceph("osd pool set-quota ours max_bytes 500000");
    until("the pool is full", || cluster.ceph("osd pool ls detail").contains("full_quota"));
    let client = Client::new(cluster, "ours").await;
    let write = |len| Operation::WriteFull { data: vec![2; len].into() };
    let create = client.request(4, [Operation::Create { exclusive: false }]).in_namespace("new");
    for (request, result) in [
        (client.request(1, [write(100_000)]), Ok(())),
        (client.request(2, [Operation::SetXattr { name: "a".into(), value: "b".into() }]), Ok(())),
        (client.request(3, [write(100_001)]), Err(Errno::OVER_QUOTA)),
        (create, Err(Errno::OVER_QUOTA)),
    ] {
        assert_eq!(client.run(request.with_flags(FULL_TRY)).await.result(), result);
    }
    assert!(succeed(&mut rados("stat object")).contains("size 100000"));
    until("the OSD's use is reported", || used_kib(cluster) > 500);
}

pub(crate) async fn a_pool_is_counted_and_gives_its_room_back(release: &'static str) {
    let (cluster, _daemon) = joined(release, &QUICK_STATS);
    fill_to_quota(&cluster).await;
    // Nothing scrubs the PGs, and their stamps must not say otherwise.
    let created = cluster.ceph_json("osd pool ls detail")[1]["create_time"].take();
    assert_eq!(
        cluster.ceph_json("pg ls-by-pool ours")["pg_stats"][0]["last_deep_scrub_stamp"],
        created
    );
    cluster.ceph("osd pool rm ours ours --yes-i-really-really-mean-it");
    until("the room is back", || used_kib(&cluster) == 0);
}

pub(crate) async fn the_file_osd_frees_a_pool_that_was_deleted_while_it_was_down(
    release: &'static str,
) {
    let (cluster, _) = cluster_and_network(release, &QUICK_STATS);
    let osd = start_file_osd(&cluster);
    fill_to_quota(&cluster).await;
    cluster.ceph("osd pool create other 1 1 replicated apart");
    succeed(&mut cluster.rados("-p other create kept"));
    drop(osd);
    cluster.ceph("osd pool rm ours ours --yes-i-really-really-mean-it");
    let osd = start_file_osd(&cluster);
    until("the room is back", || used_kib(&cluster) == 0);
    succeed(&mut cluster.rados("-p other stat kept"));

    // An empty folder is a new store, so what was acknowledged is lost and not missing.
    drop(osd);
    std::fs::remove_dir_all(cluster.file("objects")).unwrap();
    let losses = || cluster.log().matches("were lost with the store").count();
    let osd = start_file_osd(&cluster);
    until("the loss is reported", || losses() == 1);
    drop(osd);
    let osd = start_file_osd(&cluster);
    until("the next process reports it too", || losses() == 2);

    // Once it has been given up, a restart does not report it again.
    cluster.ceph("osd force-create-pg 3.0 --yes-i-really-mean-it");
    until("that is on record", || cluster.ceph("config-key ls").contains("given-up"));
    drop(osd);
    let _osd = start_file_osd(&cluster);
    assert!(error_of(cluster.rados("-p other stat kept")).contains("No such file"));
    assert_eq!(losses(), 2);
}

pub(crate) async fn a_write_that_does_not_fit_waits_for_room(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    let daemon = cluster.join_under("exec", "--store-size 1M");
    std::fs::write(cluster.file("data"), vec![1; 900 << 10]).unwrap();
    let put = |name: &str| {
        cluster.rados(&format!("-p ours put {name} {}", cluster.file("data").display()))
    };
    // A write that could never fit must not wait.
    succeed(&mut cluster.rados("-p ours create huge"));
    assert!(error_of(cluster.rados("-p ours truncate huge 2000000")).contains("No space"));
    succeed(&mut put("first"));
    until("the OSD is marked near full", || {
        cluster.ceph("osd dump").contains("hashpspool,nearfull")
    });
    let mut second = send(&daemon, put("second"));
    succeed(&mut cluster.rados("-p ours put small /etc/passwd"));
    assert_eq!(second.0.try_wait().unwrap(), None);
    succeed(&mut cluster.rados("-p ours rm first"));
    assert!(second.wait().success());
}

pub(crate) async fn a_write_that_does_not_fit_holds_back_only_its_own_object(
    release: &'static str,
) {
    let (cluster, network) = cluster_and_network(release, &[]);
    // An embedder may well take its store's lock both to answer and to measure.
    let used = Arc::new(Mutex::new(88));
    let (measured, builder) = (used.clone(), network.osd(1).join(UUID.parse().unwrap()));
    let builder = builder.with_store_usage(100, move || *measured.lock());
    let (queue, mut queued) = tokio::sync::mpsc::unbounded_channel();
    let clients = Requests::new(&builder.handle(), move |it: Request| _ = queue.send(it));
    let _osd = builder.start(clients, ()).await.unwrap();
    cluster.until_pgs_are(&[("active+clean", 12)]);
    let client = Client::new(&cluster, "ours").await;
    let mut submit = async |request: OsdOp| {
        client.connection.send(request.encode()).await.unwrap();
        with_timeout("the request is queued", queued.recv()).await.unwrap()
    };
    let append = |tid| client.request(tid, [Operation::Append { data: "a".into() }]);
    let (first, second) = (submit(append(1)).await, submit(append(2)).await);
    let read = submit(client.request(3, [Operation::Stat])).await;
    assert!(!second.is_void());
    let store = used.lock();
    first.fail(Errno::NO_SPACE);
    drop(store);
    let elsewhere = submit(append(4).in_namespace("other")).await;
    assert_eq!([&second, &read, &elsewhere].map(Request::is_void), [true, false, false]);

    // A guest's discard is no reason to fail the write that it follows.
    client
        .connection
        .send(client.request(6, [Operation::Zero { offset: 0, len: 1 }]).encode())
        .await
        .unwrap();
    client.connection.send(client.request(7, [Operation::Stat]).encode()).await.unwrap();
    let behind_it = with_timeout("the read is queued", queued.recv()).await.unwrap();
    assert!(!behind_it.is_write() && !behind_it.is_void());

    // The removal must not wait for good behind the write, nor overtake it.
    client.connection.send(client.request(5, [Operation::Delete]).encode()).await.unwrap();
    let refusal = client.reply().await;
    assert_eq!((refusal.tid(), refusal.result()), (1, Err(Errno::NO_SPACE)));
    with_timeout("the rest is to be sent again", client.connection.closed()).await;
    assert!(read.is_void() && queued.is_empty());
}
