//! The limits on a request, beside a stock OSD's. The suite `rules` has the other rules.

use osd_net::osd::{Errno, Operation, OsdOp};

use crate::client::Client;
use crate::joined;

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
            let request = OsdOp::with_operations(
                id,
                vec![b'n'; name],
                [Operation::write_full(vec![0; data])],
            );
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
