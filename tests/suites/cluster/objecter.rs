//! Our client against a stock OSD.

use osd_net::Network;
use osd_net::client::Client;
use osd_net::cluster::Monitor;
use osd_net::osd::{Operation, OsdOp};
use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::succeed;
use osd_net_tests::osd::locate;
use osd_net_tests::wait::with_timeout;

pub(crate) async fn our_client_puts_objects_where_rados_finds_them(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    let monitor =
        Monitor::connect(&Network::new(&cluster.config("client.admin")).unwrap()).await.unwrap();
    let (client, map) = (Client::new(&monitor), monitor.osd_map());
    let pool = map.pool_named("bench").unwrap();
    for (namespace, name) in
        [("", "a"), ("space", "a"), ("", "a name of more than twelve bytes"), ("é", "ü")]
    {
        let by_ceph = locate(&monitor, "bench", namespace, name).await.hash;
        assert_eq!(pool.hash_of(namespace.as_bytes(), name.as_bytes()), by_ceph);
        let write = OsdOp::with_operations(pool.id, name, [Operation::write_full(name)]);
        with_timeout("a reply", client.submit(write.in_namespace(namespace)))
            .await
            .result()
            .unwrap();
        assert_eq!(
            succeed(cluster.rados("-p bench").args(["-N", namespace, "get", name, "-"])),
            name
        );
    }
}
