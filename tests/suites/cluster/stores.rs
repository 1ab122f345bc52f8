//! What real clients need of the memory store and of `file_osd`, beyond single operations.

use std::time::{Duration, SystemTime};

use osd_net::osd::{Errno, Operation, OsdOp, Output, Stat};
use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::succeed;

use crate::client::Client;
use crate::embedding::start_file_osd;
use crate::joined;

pub(crate) async fn rbd_sizes_copies_and_shrinks_an_image_whose_data_we_hold(
    release: &'static str,
) {
    let (cluster, _daemon) = joined(release, &[]);
    let (path, mut content) = (cluster.file("image"), vec![0; 9 << 20]);
    fastrand::fill(&mut content[..5 << 20]);
    std::fs::write(&path, &content).unwrap();
    let rbd = |args: &str| succeed(&mut cluster.program("rbd", &format!("-p bench {args}")));
    rbd(&format!("import {} ours --data-pool ours", path.display()));
    rbd(&format!("import {} stock", path.display()));
    assert_eq!(rbd("diff ours"), rbd("diff stock"));
    assert_eq!(rbd("du --exact ours").split_whitespace().rev().nth(1), Some("5"));
    rbd("deep cp ours bench/copy");
    rbd("resize copy --size 3M --allow-shrink");
    rbd(&format!("export copy {}", cluster.file("copy").display()));
    assert!(std::fs::read(cluster.file("copy")).unwrap() == content[..3 << 20]);
}

pub(crate) async fn both_stores_keep_the_rules_for_odd_requests(release: &'static str) {
    let (cluster, daemon) = joined(release, &[]);
    check_odd_requests(&cluster).await;
    daemon.stop();

    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    let _osd = start_file_osd(&cluster);
    check_odd_requests(&cluster).await;
}

async fn check_odd_requests(cluster: &Cluster) {
    use Operation::{Append, ListSnapshots, Other, Read, SparseRead, Write, WriteFull};
    const FAIL_OK: u32 = 2;
    const RETURN_VEC: u32 = 0x400_0000;
    let client = Client::new(cluster, "ours").await;
    // The transaction id 0 says that a client does not number its requests.
    let request = |operations: &[Operation]| client.request(0, operations.to_vec());
    let run = async |request: OsdOp| client.run(request).await.into_data().map(|it| it.to_vec());
    let stat =
        async || run(request(&[Operation::Stat])).await.map(|it| Stat::decode(it.into()).unwrap());

    // These are PGLS, PGLS_FILTER, PG_HITSET_LS, PG_HITSET_GET, PGNLS_FILTER and SCRUBLS.
    for code in [0x1501, 0x1502, 0x1503, 0x1504, 0x1506, 0x1507] {
        let operation = Other { code, arguments: [0; 28], data: Default::default() };
        assert_eq!(run(request(&[operation])).await, Err(Errno::NOT_SUPPORTED));
    }

    let write = |offset, data: &'static str| Write { offset, data: data.into(), truncation: None };
    run(request(&[write(1 << 40, "far")]).with_operation_flags(0, FAIL_OK)).await.unwrap();
    assert_eq!(stat().await, Err(Errno::NO_ENTRY));
    assert_eq!(
        run(request(&[Operation::Stat]).with_operation_flags(0, FAIL_OK)).await,
        Err(Errno::NO_ENTRY)
    );

    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(7);
    run(request(&[write(98, "")]).with_modified(time)).await.unwrap();
    for _ in 0..2 {
        let append = request(&[Append { data: "x".into() }]);
        run(append.with_modified(SystemTime::UNIX_EPOCH)).await.unwrap();
    }
    let read = Read { offset: 0, len: 0, truncation: None };
    let overflowing = request(&[read, WriteFull { data: "new".into() }]).with_flags(RETURN_VEC);
    assert_eq!(run(overflowing).await, Err(Errno::OVERFLOW));
    assert_eq!(stat().await, Ok(Stat::new(100, time)));
    let end = run(request(&[SparseRead { offset: 98, len: 9, truncation: None }])).await;
    assert_eq!(end, Ok(Output::sparse([(98, "xx".into())]).payload().to_vec()));
    assert_eq!(run(request(&[ListSnapshots])).await, Ok(Output::head_only(100).payload().to_vec()));
}
