//! The rules that `Requests` applies for every OSD.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use osd_net::osd::{Errno, Op, Operation, OsdOp, Request, Requests};
use osd_net::{Connection, Message};
use osd_net_tests::cluster::UUID;
use osd_net_tests::wait::{until, with_timeout};

use crate::client::Client;
use crate::embedding::cluster_and_network;
use crate::joined;

/// This is `CEPH_OSD_FLAG_BALANCE_READS`.
const BALANCE_READS: u32 = 0x100;

pub(crate) async fn a_request_waits_for_its_map_and_a_write_runs_once(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    cluster.until_pgs_are(&[("active+clean", 12)]);
    let mut client = Client::new(&cluster, "ours").await;
    let append = |text: &'static str| [Operation::Append { data: text.into() }];
    let read = || [Operation::Read { offset: 0, len: 0, truncation: None }];

    // The second request's map is here, but it must not overtake the first.
    let next_epoch = cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap() as u32 + 2;
    let early =
        client.request(1, append("a")).placed(client.place.group, client.place.hash, next_epoch);
    for request in [early, client.request(2, append("b"))] {
        client.connection.send(request.encode()).await.unwrap();
    }
    until("both have arrived", || {
        daemon.admin("messenger dump public")["messengers"][0]["connections"][0]["received_messages"]
            == 2
    });
    ["set", "unset"].into_iter().for_each(|verb| _ = cluster.ceph(&format!("osd {verb} noout")));
    let (first, second) = (client.reply().await, client.reply().await);
    assert_eq!((first.tid(), second.tid(), first.epoch() >= next_epoch), (1, 2, true));

    client.reconnect();
    let again = client.run(client.request(1, append("a")).with_attempt(1)).await;
    assert_eq!((again.result(), again.version()), (Ok(()), first.version()));
    assert_eq!(client.run(client.request(3, read())).await.into_data(), Ok("ab".into()));
    for (tid, attempt, expected) in [(4, 0, Ok(())), (4, 1, Ok(())), (5, 0, Err(Errno::NO_ENTRY))] {
        assert_eq!(
            client
                .run(client.request(tid, [Operation::Delete]).with_attempt(attempt))
                .await
                .result(),
            expected
        );
    }
    client.run(client.request(6, append("c"))).await.result().unwrap();
    assert_eq!(
        client.run(client.request(5, [Operation::Delete]).with_attempt(1)).await.result(),
        Err(Errno::NO_ENTRY)
    );

    // A request is judged by the map that it has waited for.
    let next_epoch = cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap() as u32 + 1;
    let early =
        client.request(7, append("d")).placed(client.place.group, client.place.hash, next_epoch);
    client.connection.send(early.encode()).await.unwrap();
    cluster.ceph("osd blocklist add 127.0.0.1");
    assert_eq!(client.reply().await.result(), Err(Errno::BLOCKLISTED));
}

pub(crate) async fn names_and_sizes_have_a_stock_osds_limits(release: &'static str) {
    let (cluster, _daemon) = joined(release, &["osd max write size = 4"]);
    cluster.until_pgs_are(&[("active+clean", 12)]);
    let mut results = Vec::new();
    for pool in ["bench", "ours"] {
        let (client, mut of_pool) = (Client::new(&cluster, pool).await, Vec::new());
        let (group, hash, epoch) = (client.place.group, client.place.hash, client.place.epoch);
        let id = client.request(0, [Operation::Stat]).pool();
        let lens =
            [(2048, 256, 4 << 20), (2049, 0, 1), (1, 257, 1), (0, 0, 1), (1, 0, (4 << 20) + 1)];
        for ((name, namespace, data), tid) in lens.into_iter().zip(1..) {
            let request = OsdOp::new(id, vec![b'n'; name], Op::write_full(vec![0; data]));
            let request = request.in_namespace(vec![b's'; namespace]).placed(group, hash, epoch);
            of_pool.push(client.run(request.with_tid(tid)).await.result());
        }
        results.push(of_pool);
    }
    let errors =
        [Errno::NAME_TOO_LONG, Errno::NAME_TOO_LONG, Errno::INVALID, Errno::MESSAGE_TOO_LONG];
    assert!(results[0][0].is_ok() && results[0][1..] == errors.map(Err), "{results:?}");
    assert_eq!(results[0], results[1]);
}

pub(crate) async fn a_wait_for_a_map_is_limited_in_bytes_and_in_time(release: &'static str) {
    let (cluster, _daemon) = joined(release, &[]);
    cluster.until_pgs_are(&[("active+clean", 12)]);
    let (patient, mut greedy) =
        (Client::new(&cluster, "ours").await, Client::new(&cluster, "ours").await);
    let early = |client: &Client, len: usize| {
        let request = client.request(1, [Operation::WriteFull { data: vec![0; len].into() }]);
        request.placed(client.place.group, client.place.hash, 1 << 30).encode()
    };
    patient.connection.send(early(&patient, 1)).await.unwrap();
    let (started, large) = (Instant::now(), early(&greedy, 4 << 20));
    for _ in 0..33 {
        greedy.connection.send(large.clone()).await.unwrap();
    }
    with_timeout("128 MiB end the wait", greedy.connection.closed()).await;
    assert!(!patient.connection.is_closed());

    greedy.reconnect();
    let reply = greedy.run(greedy.request(2, [Operation::Stat])).await;
    assert_eq!(reply.result(), Err(Errno::NO_ENTRY));
    tokio::time::timeout(Duration::from_secs(120), patient.connection.closed()).await.unwrap();
    assert!(started.elapsed() > Duration::from_secs(29));
}

pub(crate) async fn a_write_to_a_full_pool_gets_no_answer(release: &'static str) {
    let (cluster, network) = cluster_and_network(release, &[]);
    let used = Arc::new(AtomicU64::new(0));
    let (usage, builder) = (used.clone(), network.osd(1).join(UUID.parse().unwrap()));
    let builder = builder.with_store_usage(100, move || usage.load(Ordering::Relaxed));
    let clients = Requests::new(&builder.handle(), |it: Request| it.fail(Errno::NO_DATA));
    let _osd = builder.start(clients, |_: &Connection, _: Message| ()).await.unwrap();
    let is_full = || cluster.ceph("osd dump").contains("hashpspool,full");
    let mut client = Client::new(&cluster, "ours").await;
    let write = || [Operation::WriteFull { data: "a".into() }];
    let from_before = client.request(3, write());
    used.store(100, Ordering::Relaxed);
    until("the pool is full", is_full);
    client.follow_the_map().await;
    // The reply to the read comes first only if the write has been dropped.
    let is_dropped = async |client: &Client, write: OsdOp| {
        client.connection.send(write.encode()).await.unwrap();
        client.run(client.request(9, [Operation::Stat])).await.tid() == 9
    };
    assert!(is_dropped(&client, client.request(1, write())).await);
    let without_map = client.request(2, write()).placed(client.place.group, client.place.hash, 0);
    assert_eq!(client.run(without_map).await.result(), Err(Errno::NO_SPACE));

    used.store(0, Ordering::Relaxed);
    until("the pool has room", || !is_full());
    client.follow_the_map().await;
    assert_eq!(client.run(client.request(1, write())).await.result(), Err(Errno::NO_DATA));
    assert!(is_dropped(&client, from_before).await);
}

pub(crate) async fn a_queued_request_is_void_once_its_pg_moves_or_its_client_is_fenced(
    release: &'static str,
) {
    let (cluster, network) = cluster_and_network(release, &[]);
    let builder = network.osd(1).join(UUID.parse().unwrap()).with_own_peering();
    let (osd, (queue, mut queued)) = (builder.handle(), tokio::sync::mpsc::unbounded_channel());
    let clients = Requests::new(&osd, move |it: Request| _ = queue.send(it));
    let _running = builder.start(clients, |_: &Connection, _: Message| ()).await.unwrap();
    let mut client = Client::new(&cluster, "ours").await;
    let mut submit = async |client: &Client, tid| {
        let append = client.request(tid, [Operation::Append { data: "a".into() }]);
        client.connection.send(append.encode()).await.unwrap();
        with_timeout("the request is queued", queued.recv()).await.unwrap()
    };
    let change = async |command: &str| {
        cluster.ceph(command);
        osd.wait_for_epoch(cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap() as u32).await;
    };
    let (moved, returned) = (submit(&client, 1).await, submit(&client, 2).await);
    change("osd set noout").await;
    assert!(!moved.is_void());

    // This OSD stays a member, but is no longer the primary.
    let pg = moved.pg();
    change("osd pool set ours size 2").await;
    change(&format!("osd pg-temp {pg} 0 1")).await;
    assert!(moved.is_void());
    moved.discard();
    let read = client.request(3, [Operation::Stat]).with_flags(BALANCE_READS);
    assert_eq!(client.run(read).await.result(), Err(Errno::TRY_AGAIN));
    change("osd pool set ours size 1 --yes-i-really-mean-it").await;
    assert_eq!(osd.osd_map().pg_mapping(pg).unwrap().acting_primary, Some(1));
    assert!(returned.is_void());

    client.reconnect();
    client.follow_the_map().await;
    let fenced = submit(&client, 4).await;
    change("osd blocklist add 127.0.0.1").await;
    assert!(fenced.is_void());
    fenced.discard();
    assert_eq!(client.reply().await.result(), Err(Errno::BLOCKLISTED));
}
