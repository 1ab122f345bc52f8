//! `osd-netd` against Ceph's own test programs, and against the answers of a stock OSD.

use std::process::Stdio;

use osd_net::osd::{ChecksumKind, Comparison, ObjectId, Operation, OsdOp, Truncation, WatchAction};
use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::{Process, finish, succeed};
use osd_net_tests::wait::until;

use crate::client::Client;
use crate::joined;

pub(crate) async fn the_librados_suites_pass(release: &'static str) {
    let lines = [
        "mon allow pool delete = true",
        "mon max pg per osd = 2000",
        "paxos propose interval = 0.1",
    ];
    let (cluster, daemon) = joined(release, &lines);
    // The suites make their own pools, with the default rule.
    cluster.ceph("osd crush add osd.1 1 root=default");
    cluster.ceph("osd crush reweight osd.0 0");
    let mut passed = 0;
    for suite in
        ["io", "io_pp", "aio", "stat", "stat_pp", "c_read_operations", "c_write_operations"]
    {
        // The tests that are left out need erasure coding or object classes.
        let mut tests = cluster.program(
            &format!("ceph_test_rados_api_{suite}"),
            "--gtest_filter=-*EC*:*Exec*:*Unlock*:*SetOpFlags",
        );
        passed += succeed(tests.env("CEPH_CONF", cluster.file("ceph.conf")))
            .matches("[       OK ]")
            .count();
    }
    assert!(passed >= 90 && daemon.count("msgr_recv_messages") > 1000, "{passed}");
}

/// `SOAK_OPS` makes the run longer.
pub(crate) async fn the_model_checker_passes_with_cut_links_and_changing_maps(
    release: &'static str,
) {
    let cluster =
        Cluster::start(release, &["ms initial backoff = 0.01", "paxos propose interval = 0.1"]);
    cluster.create_osd_1();
    let daemon = cluster.join_under(
        "exec",
        "--ms-inject-socket-failures 1000 --osd-max-markdown-count 1M --dispatch queued",
    );
    let ops = std::env::var("SOAK_OPS").unwrap_or("2000".into());
    let workload = format!(
        "--pool ours --max-ops {ops} --objects 50 --max-in-flight 16 --size 400000 --min-stride-size 40000 --max-stride-size 80000 \
         --op read 100 --op write 100 --op append 50 --op writesame 20 --op delete 10 --op setattr 25 --op rmattr 25"
    );
    let (mut checker, log) =
        (osd_net_tests::lab::ceph_program(release, "ceph_test_rados"), cluster.file("checker.log"));
    checker
        .args(workload.split_whitespace())
        .env("CEPH_CONF", cluster.file("ceph.conf"))
        .env("CEPH_ARGS", "--ms-inject-socket-failures 1000");
    let mut checker =
        Process::spawn(checker.stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap()));
    let mut changes = 0;
    while checker.0.try_wait().unwrap().is_none() {
        changes += 1;
        assert!(changes < ops.parse().unwrap_or(0) / 10, "the checker makes no progress");
        match changes % 4 {
            0 => cluster.ceph("osd down 1"),
            1 => cluster.ceph(&format!("osd pool set ours pg_num {}", (5 + changes / 4).min(64))),
            _ => cluster.ceph(&format!("osd blocklist add 192.0.2.1:0/{changes}")),
        };
        until("osd.1 is up", || cluster.is_up(1));
    }
    assert!(checker.wait().success(), "{}", std::fs::read_to_string(log).unwrap());
    println!(
        "{changes} changes of the map, and {} connections",
        daemon.count("msgr_created_connections")
    );
    assert!(changes >= 4 && daemon.count("msgr_created_connections") > 50);
}

fn requests() -> Vec<Vec<Operation>> {
    use Operation::*;
    let read = || Read { offset: 0, len: 0, truncation: None };
    let pairs =
        |keys: &[&'static str]| keys.iter().map(|key| ((*key).into(), "value".into())).collect();
    let (all_keys, cut) = (
        || OmapGetKeys { after: "".into(), max: 100 },
        |sequence, size| Some(Truncation { sequence, size }),
    );
    let compare = |comparison, value: &'static [u8], as_number| CompareXattr {
        name: "n".into(),
        comparison,
        value: value.into(),
        as_number,
    };
    let checksum = |kind| Checksum { offset: 2, len: 6, chunk_len: 3, kind, seed: 7 };
    vec![
        vec![read()],
        vec![Delete],
        vec![Truncate { size: 5, truncation: None }, Zero { offset: 0, len: 1 }],
        vec![RemoveXattr { name: "n".into() }],
        vec![
            CompareExtent { offset: 0, data: "\0\0".into(), truncation: None },
            Create { exclusive: true },
        ],
        vec![Create { exclusive: true }],
        vec![
            AllocationHint { object_size: 9, write_size: 9, flags: 0 },
            WriteFull { data: "0123456789".into() },
        ],
        vec![
            Append { data: "ab".into() },
            WriteSame { offset: 14, len: 6, pattern: "xy".into() },
            Zero { offset: 1, len: 2 },
        ],
        vec![WriteSame { offset: 0, len: 5, pattern: "xy".into() }],
        vec![
            read(),
            Read { offset: 18, len: 9, truncation: None },
            Read { offset: 99, len: 1, truncation: None },
        ],
        vec![
            checksum(ChecksumKind::Crc32c),
            checksum(ChecksumKind::XxHash32),
            checksum(ChecksumKind::XxHash64),
        ],
        vec![Zero { offset: 17, len: 9 }, Truncate { size: 19, truncation: None }],
        vec![
            SparseRead { offset: 4, len: 6, truncation: None },
            read(),
            Read { offset: 0, len: 9, truncation: cut(1, 5) },
        ],
        vec![Write { offset: 8, data: "new".into(), truncation: cut(2, 6) }],
        vec![
            Write { offset: 10, data: "older".into(), truncation: cut(1, 5) },
            Truncate { size: 1, truncation: cut(2, 1) },
        ],
        vec![CompareExtent { offset: 4, data: "45?".into(), truncation: None }],
        vec![Append { data: "undone".into() }, AssertVersion { version: u64::MAX }],
        vec![read(), GetXattr { name: "n".into() }],
        vec![
            SetXattr { name: "n".into(), value: "42".into() },
            SetXattr { name: "gone".into(), value: "".into() },
        ],
        vec![RemoveXattr { name: "gone".into() }],
        vec![GetXattrs, compare(Comparison::Greater, b"5", false)],
        vec![compare(Comparison::Greater, b"\x05\0\0\0\0\0\0\0", true)],
        vec![
            OmapSet { entries: pairs(&["a", "b1", "b2", "c", "d"]) },
            OmapSetHeader { header: "head".into() },
        ],
        vec![
            OmapGetKeys { after: "a".into(), max: 2 },
            OmapGetValues { after: "".into(), max: 9, prefix: "b".into() },
            OmapGetHeader,
        ],
        vec![
            OmapGetByKeys { keys: vec!["c".into(), "z".into()] },
            OmapCompare { assertions: vec![("a".into(), Comparison::Less, "w".into())] },
        ],
        vec![OmapCompare { assertions: vec![("z".into(), Comparison::Equal, "value".into())] }],
        vec![
            OmapRemove { keys: vec!["a".into()] },
            OmapRemoveRange { start: "b2".into(), end: "d".into() },
        ],
        vec![all_keys()],
        vec![OmapClear],
        vec![all_keys(), OmapGetHeader, AssertVersion { version: 1 }],
        vec![Call { class: "hello".into(), method: "such".into(), input: "x".into() }],
    ]
}

pub(crate) async fn each_operation_gets_a_stock_osds_answer(release: &'static str) {
    let (cluster, _daemon) = joined(release, &[]);
    succeed(&mut cluster.rados("-p bench put other /etc/passwd"));
    let (stock, ours) = (Client::new(&cluster, "bench").await, Client::new(&cluster, "ours").await);
    for (operations, tid) in requests().into_iter().zip(1..) {
        let decoded = OsdOp::decode(ours.request(tid, operations.clone()).encode()).unwrap();
        assert_eq!(decoded.operations().collect::<Vec<_>>(), operations);
        let mut answers = Vec::new();
        for client in [&stock, &ours] {
            let reply = client.run(client.request(tid, operations.clone())).await;
            let outputs = reply
                .results()
                .map(|it| (it.result(), it.payload().to_vec().escape_ascii().to_string()));
            answers.push((
                reply.result(),
                outputs.filter(|_| reply.result().is_ok()).collect::<Vec<_>>(),
            ));
        }
        assert_eq!(answers[0], answers[1], "{operations:?}");
    }

    // Our store has no watches, so only the stock OSD can say whether it reads these as we mean them.
    let watch = |action| Operation::Watch { action, cookie: 7, generation: 0, timeout: 30 };
    let notify = Operation::Notify { cookie: 8, timeout: 1, payload: "hello".into() };
    let list =
        Operation::List { cursor: ObjectId::new(1, stock.place.group, ""), max: 9, first_epoch: 0 };
    for (operation, tid) in [
        watch(WatchAction::Watch),
        watch(WatchAction::Ping),
        notify,
        watch(WatchAction::Unwatch),
        list,
    ]
    .into_iter()
    .zip(100..)
    {
        let request = stock.request(tid, [operation.clone()]);
        assert_eq!(
            OsdOp::decode(request.clone().encode()).unwrap().operations().next().as_ref(),
            Some(&operation)
        );
        assert_eq!(stock.run(request).await.result(), Ok(()), "{operation:?}");
    }
}

pub(crate) async fn capabilities_mean_what_they_mean_to_ceph(release: &'static str) {
    let (cluster, _daemon) = joined(release, &["paxos propose interval = 0.1"]);
    for pool in ["bench", "ours"] {
        cluster.ceph(&format!("osd pool application enable {pool} archive"));
        cluster.ceph(&format!("osd pool application set {pool} archive data files"));
        for name in ["rbd_info", "name"] {
            succeed(&mut cluster.rados(&format!("-p {pool} put {name} /etc/passwd")));
        }
    }
    let samples = [
        "profile rbd pool=bench, profile rbd pool=ours",
        "profile rbd pool=other",
        "profile rbd-read-only",
        "profile read-write namespace=space",
        "profile unknown",
        "allow rw tag archive data=files",
        "allow r tag archive * = other; allow w namespace sp* tag archive all=*",
        "allow rw network 127.0.0.0/8",
        "allow rw network 192.0.2.0/24",
        "allow object_prefix 'na' r class-read",
        "allow rwx namespace=''",
        "allow class rbd get_id",
        "allow wr",
        "allow r pool",
        "allow r object_prefix=na",
        "allow r namespace=a pool=b",
        "allow r tag archive data=files object_prefix na",
    ];
    for (caps, id) in samples.into_iter().zip(0..) {
        let keyring = cluster.file(&format!("user{id}"));
        let mut add = cluster.program(
            "ceph",
            &format!("auth get-or-create client.user{id} -o {}", keyring.display()),
        );
        let is_valid = finish(add.args(["mon", "allow r", "osd", caps])).status.success();
        assert_eq!(osd_net::internals::capabilities_allow_stat(caps).is_some(), is_valid, "{caps}");
        for command in
            ["stat name", "stat rbd_info", "put name /etc/passwd", "-N space put name /etc/passwd"]
                .into_iter()
                .filter(|_| is_valid)
        {
            let user = format!("--id user{id} --keyring {} {command}", keyring.display());
            let [stock, ours] = ["bench", "ours"].map(|pool| {
                finish(&mut cluster.rados(&format!("-p {pool} {user}"))).status.success()
            });
            assert_eq!(ours, stock, "{caps}: {command}");
        }
    }
}
