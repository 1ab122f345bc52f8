//! The rules that `Requests` applies for every OSD.

use std::process::Stdio;

use osd_net::osd::{Errno, Operation};
use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::{Process, succeed};
use osd_net_tests::wait::until;

use crate::client::Client;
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
