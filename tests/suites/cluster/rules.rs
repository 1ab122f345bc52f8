//! The rules that `Requests` applies for every OSD.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use osd_net::osd::{Errno, Operation, OsdOp, Request, Requests};
use osd_net::{Connection, Message};
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::lab::{Process, succeed};
use osd_net_tests::wait::{until, with_timeout};

use crate::client::Client;
use crate::embedding::cluster_and_network;
use crate::{error_of, joined};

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

pub(crate) async fn a_write_to_a_full_store_waits_and_one_with_a_snapshot_fails(
    release: &'static str,
) {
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
    let mut second = Process::spawn(put("second").stderr(Stdio::null()));
    until("the write has arrived", || {
        daemon.admin("messenger dump public")["messengers"][0]["connections"][0]["received_messages"]
            == 1
    });
    succeed(&mut cluster.rados("-p ours put small /etc/passwd"));
    assert_eq!(second.0.try_wait().unwrap(), None);
    succeed(&mut cluster.rados("-p ours rm first"));
    assert!(second.wait().success());

    succeed(&mut cluster.rados("-p ours mksnap before"));
    assert!(error_of(cluster.rados("-p ours rm second")).contains("not supported"));
    assert!(succeed(&mut cluster.rados("-p ours ls")).contains("second"));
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

pub(crate) async fn a_queued_request_is_void_if_it_would_overtake(release: &'static str) {
    let (cluster, network) = cluster_and_network(release, &[]);
    let builder = network.osd(1).join(UUID.parse().unwrap()).with_store_usage(100, || 88);
    let (queue, mut queued) = tokio::sync::mpsc::unbounded_channel();
    let clients = Requests::new(&builder.handle(), move |it: Request| _ = queue.send(it));
    let _osd = builder.start(clients, |_: &Connection, _: Message| ()).await.unwrap();
    cluster.until_pgs_are(&[("active+clean", 12)]);
    let client = Client::new(&cluster, "ours").await;
    let mut submit = async |tid, operation| {
        client.connection.send(client.request(tid, [operation]).encode()).await.unwrap();
        with_timeout("the request is queued", queued.recv()).await.unwrap()
    };
    let append = || Operation::Append { data: "a".into() };
    let (first, second) = (submit(1, append()).await, submit(2, append()).await);
    let read = submit(3, Operation::Stat).await;
    assert!(!second.is_void());
    first.fail(Errno::NO_SPACE);
    assert_eq!((second.is_void(), read.is_void()), (true, false));
    client.connection.mark_down();
    until("the read of a closed connection is void", || read.is_void());
}
