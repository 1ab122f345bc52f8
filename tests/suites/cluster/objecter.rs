//! Our client against a stock OSD.

use osd_net::Network;
use osd_net::client::Client;
use osd_net::cluster::Monitor;
use osd_net::osd::{Errno, Operation, OsdOp};
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::lab::succeed;
use osd_net_tests::osd::{locate, start_without_store};
use osd_net_tests::wait::with_timeout;

async fn connect(cluster: &Cluster) -> Monitor {
    Monitor::connect(&Network::new(&cluster.config("client.admin")).unwrap()).await.unwrap()
}

async fn run(client: &Client, request: OsdOp) -> Result<Vec<u8>, Errno> {
    with_timeout("a reply", client.submit(request)).await.into_data().map(|data| data.to_vec())
}

pub(crate) async fn our_client_puts_objects_where_rados_finds_them(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    let monitor = connect(&cluster).await;
    let (client, map) = (Client::new(&monitor), monitor.osd_map());
    let pool = map.pool_named("bench").unwrap();
    for (namespace, name, key) in [
        ("", "a", ""),
        ("space", "a", ""),
        ("", "a name of more than twelve bytes", ""),
        ("é", "ü", ""),
        ("", "b", "key"),
        ("space", "c", "key"),
    ] {
        let by_ceph = locate(&monitor, "bench", namespace, name).await.hash;
        assert_eq!(pool.hash_of(namespace.as_bytes(), name.as_bytes()), by_ceph);
        let write = OsdOp::with_operations(pool.id, name, [Operation::write_full(name)]);
        run(&client, write.in_namespace(namespace).with_locator_key(key)).await.unwrap();
        let mut get = cluster.rados("-p bench");
        assert_eq!(
            succeed(get.args(["-N", namespace, "--object-locator", key, "get", name, "-"])),
            name
        );
    }
    let stat = |pool| run(&client, OsdOp::with_operations(pool, "a", [Operation::Stat]));
    assert_eq!(stat(pool.id + 100).await, Err(Errno::NO_ENTRY));
    cluster.ceph("osd pool set bench eio true");
    with_timeout(
        "the map",
        monitor.wait_for_epoch(cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap() as u32),
    )
    .await;
    assert_eq!(stat(pool.id).await, Err(Errno::IO));
}

pub(crate) async fn our_client_follows_a_cache_tier(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    for command in [
        "pool create hot 4",
        "tier add-cache bench hot 100000000",
        "pool set hot min_write_recency_for_promote 0",
    ] {
        cluster.ceph(&format!("osd {command}"));
    }
    succeed(&mut cluster.rados("-p bench put theirs /etc/passwd"));
    let client = Client::new(&connect(&cluster).await);
    let request = |name, operation| {
        OsdOp::with_operations(client.osd_map().pool_named("bench").unwrap().id, name, [operation])
    };
    assert_eq!(
        run(&client, request("theirs", Operation::read(0, 0))).await,
        Ok(std::fs::read("/etc/passwd").unwrap())
    );
    run(&client, request("theirs", Operation::write_full("ours"))).await.unwrap();
    assert_eq!(succeed(&mut cluster.rados("-p bench get theirs -")), "ours");
}

pub(crate) async fn our_osd_is_a_client_of_a_stock_one(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    let config =
        cluster.config("osd.1").with("keyring", cluster.file("osd.1").to_str().unwrap()).unwrap();
    for text in ["first ", "second"] {
        let osd = start_without_store(
            Network::new(&config).unwrap().osd(1).join(UUID.parse().unwrap()),
            (),
        )
        .await;
        let client = osd.handle().new_client().unwrap();
        let pool = client.osd_map().pool_named("bench").unwrap().id;
        run(
            &client,
            OsdOp::with_operations(pool, "log", [Operation::Append { data: text.into() }]),
        )
        .await
        .unwrap();
    }
    assert_eq!(succeed(&mut cluster.rados("-p bench get log -")), "first second");
}
