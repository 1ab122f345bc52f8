//! `bench-osd` does no harm to a pool, and goes on through a cluster's ordinary life.

use std::time::{Duration, Instant};

use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::{count, fails};
use osd_net_tests::lab::{free_addr, succeed};
use osd_net_tests::mesh::Member;
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::{Value, json};

/// Starts a run that lasts until it is stopped.
fn start(cluster: &Cluster, flags: &str) -> Member {
    Member::bench(
        "exec env --default-signal=HUP",
        &format!("{} --json --seconds 3000 --interval 0.5 {flags}", cluster.conf_flag()),
    )
}

/// Waits until a run has logged another interval in which operations succeeded.
fn until_it_goes_on(run: &Member) {
    let busy_lines = || {
        run.log()
            .lines()
            .filter(|line| line.contains(" ops/s ") && !line.contains(" 0 ops/s"))
            .count()
    };
    // The line that is being gathered may have operations from before this call.
    let before = busy_lines() + 1;
    until("the run goes on", || busy_lines() > before);
}

/// Prints the state of the cluster and of the run if the test fails, which shows which of them has stopped.
struct StateOnFailure<'a>(&'a Cluster, &'a Member);

impl Drop for StateOnFailure<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            _ = self.0.program("ceph", "--connect-timeout 30 health detail").status();
            self.1.log().lines().rev().take(3).for_each(|line| println!("{line}"));
        }
    }
}

/// Stops a run, which must have had no error, and returns its report.
fn stop(run: &mut Member, signal: Signal) -> Value {
    run.process.signal(signal);
    serde_json::from_str(&run.finish(0)).unwrap()
}

pub(crate) async fn a_run_waits_out_a_pause_and_goes_on_through_a_split(release: &'static str) {
    let cluster = Cluster::with_osds(release, 2, &[]);
    let writes = || {
        (0..2).map(|id| count(&cluster.file(&format!("run/osd.{id}.asok")), "op_w")).sum::<u64>()
    };
    cluster.objects_in("bench");
    cluster.ceph("osd pause");
    let (before, flags) = (writes(), format!("{} --pool bench --timeout 1", cluster.conf_flag()));
    fails("bench-osd", &flags, 1, "since the cluster is paused");
    let mut runs = ["", "--osd 0"]
        .map(|target| start(&cluster, &format!("--pool bench {target} --rate 200 --verify")));
    runs.iter().for_each(|run| run.until_it_logs("waiting, since the cluster is paused"));
    assert_eq!(writes(), before);

    cluster.ceph("osd unpause");
    runs.iter().for_each(until_it_goes_on);
    cluster.ceph("osd pool set bench pg_num 32");
    until("the PGs have split", || cluster.ceph_json("osd dump")["pools"][0]["pg_num"] == 32);
    runs.iter().for_each(until_it_goes_on);
    let report = stop(&mut runs[0], Signal::HUP);
    stop(&mut runs[1], Signal::TERM);
    assert_eq!(cluster.objects_in("bench"), [""; 0]);

    let osds = report["osds"].as_array().unwrap();
    let host = cluster.ceph_json("osd find 1")["crush_location"]["host"].take();
    assert_eq!((osds.len(), &osds[1]["osd"], &osds[1]["host"]), (2, &json!(1), &host));
    assert_eq!(report["ops"], osds.iter().map(|it| it["ops"].as_u64().unwrap()).sum::<u64>());
    assert!(
        osds[1]["latency_us"]["p50"].as_f64() <= osds[1]["writes"]["latency_us"]["p99"].as_f64()
    );
}

pub(crate) async fn an_erasure_coded_pool_is_measured_while_its_primaries_move(
    release: &'static str,
) {
    // Only BlueStore allows overwrites.
    let cluster = Cluster::with_osds(
        release,
        4,
        &["osd objectstore = bluestore", "bluestore block size = 4G"],
    );
    cluster.ceph("osd erasure-code-profile set small k=2 m=2 crush-failure-domain=osd");
    cluster.create_pool("coded", "8 8 erasure small");
    for load in ["--osd 1 --rw randrw", "--rw randrw --bssplit 1000:64K"] {
        assert_eq!(
            cluster.bench(&format!("--pool coded --verify --ops 100 -t 4 {load}"))["ops"],
            100
        );
    }
    let parts = "--pool coded --rw randrw --verify --object-size 64K --objects 16 -t 8";
    fails("bench-osd", &format!("{} {parts}", cluster.conf_flag()), 1, "allow_ec_overwrites");
    cluster.ceph("osd pool set coded allow_ec_overwrites true");
    if release == "20" {
        cluster.ceph("osd pool set coded allow_ec_optimizations true");
    }
    let mut run = start(&cluster, &format!("{parts} --rate 200"));
    until_it_goes_on(&run);
    // Without its first shard, a PG's primary is another. With the optimisations, that takes a `pg_temp`.
    let first = cluster.ceph_json("pg map 2.0")["acting"][0].take();
    cluster.signal(&format!("osd.{first}"), Signal::KILL);
    cluster.until_osds_are_up(3);
    cluster.objects_in("coded");
    assert!(release != "20" || cluster.ceph_json("osd dump")["pg_temp"][0].is_object());
    until_it_goes_on(&run);
    stop(&mut run, Signal::INT);
    assert_eq!(cluster.objects_in("coded"), [""; 0]);
}

pub(crate) async fn a_job_that_would_fill_a_pool_is_refused_and_a_full_pool_is_left_clean(
    release: &'static str,
) {
    let cluster = Cluster::with_osds(release, 1, &[]);
    let refused = |flags, why| {
        fails("bench-osd", &format!("{} --pool bench {flags}", cluster.conf_flag()), 1, why)
    };
    until("the manager has the pool's room", || {
        cluster.ceph_json("df")["pools"][0]["stats"]["max_avail"].as_u64() > Some(0)
    });
    refused("--size 4M --objects 2000", "would fill the pool, since it needs 7.8 GiB");
    cluster.ceph("osd pool set-quota bench max_bytes 10M");
    refused("--size 1M --depth 10", "would fill the pool");
    cluster.ceph("osd pool set-quota bench max_objects 100");
    refused("--objects 100", "the quota leaves 99");
    assert_eq!(cluster.objects_in("bench"), [""; 0]);

    let mut run = start(&cluster, "--pool bench --rate 100");
    until_it_goes_on(&run);
    cluster.ceph("osd pool set-quota bench max_objects 1");
    run.finish(1);
    assert!(
        run.log().contains("the first: the pool is full") && !run.log().contains("left"),
        "{}",
        run.log()
    );
    assert_eq!(cluster.objects_in("bench"), [""; 0]);
}

pub(crate) async fn cleanup_removes_what_a_killed_run_left_and_nothing_else(release: &'static str) {
    let cluster = Cluster::with_osds(release, 1, &[]);
    let theirs = ["bench.0123456789ab", "bench.0123456789ab.1.old", "bench.notes"];
    theirs.iter().for_each(|name| {
        _ = succeed(&mut cluster.rados(&format!("-p bench put {name} /etc/passwd")))
    });
    let loads =
        ["--objects 1500 --rw read", "--namespace apart", "--rw read --verify --objects 40"];
    let [killed, elsewhere, mut alive] =
        loads.map(|load| start(&cluster, &format!("--pool bench --rate 50 {load}")));
    [&killed, &elsewhere, &alive].into_iter().for_each(until_it_goes_on);
    drop((killed, elsewhere));

    let clean_up = |flags| -> Value {
        serde_json::from_str(&succeed(
            &mut cluster.bench_command(&format!("cleanup --json --pool bench {flags}")),
        ))
        .unwrap()
    };
    let result = clean_up("");
    assert!(
        result["removed"].as_u64() >= Some(1500) && result["runs"] == 1 && result["running"] == 1,
        "{result}"
    );
    until_it_goes_on(&alive);
    stop(&mut alive, Signal::QUIT);
    assert!(cluster.objects_in("bench")[0].starts_with("apart/bench."));
    assert_eq!(clean_up("-N apart")["runs"], 1);
    assert_eq!(cluster.objects_in("bench"), theirs);

    // A client that is fenced can remove nothing, and must say so.
    let mut run = start(&cluster, "--pool bench --rate 100");
    until_it_goes_on(&run);
    cluster.ceph("osd blocklist range add 127.0.0.0/8");
    run.finish(1);
    assert!(
        run.log()
            .contains("`bench-osd cleanup --pool bench` removes: this client is on the blocklist"),
        "{}",
        run.log()
    );
}

pub(crate) async fn several_hosts_load_one_pool_with_the_clusters_key(release: &'static str) {
    let cluster = Cluster::with_osds(release, 2, &[]);
    let hosts = [0, 1].map(|_| free_addr(&cluster.ip).to_string());
    let flags = format!(
        "{} --pool bench --ops 300 --rw rw --verify --json --hosts {}",
        cluster.conf_flag(),
        hosts.join(",")
    );
    let mut first = Member::bench("exec", &flags);
    first.until_it_logs("host 1 of 2");
    assert_eq!(Member::bench("exec", &flags).finish(0), "");
    let report: Value = serde_json::from_str(&first.finish(0)).unwrap();
    let ops = |key: &str| {
        Vec::from_iter(report[key].as_array().unwrap().iter().map(|it| it["ops"].as_u64().unwrap()))
    };
    assert_eq!((ops("clients"), ops("osds").iter().sum()), (vec![300, 300], 600));
    assert_eq!(cluster.objects_in("bench"), [""; 0]);
}

/// `SOAK_SECONDS` sets the length, and `SOAK_SEED` the faults.
pub(crate) async fn a_verified_run_outlives_kills_reweights_and_splits(release: &'static str) {
    let length =
        Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(20, |it| it.parse().unwrap()));
    let seed = std::env::var("SOAK_SEED").map_or(1, |it| it.parse().unwrap_or(fastrand::u64(..)));
    println!("SOAK_SEED={seed}");
    // The OSDs cut their links at random, and send a backoff wherever Ceph can.
    let lines = [
        "osd objectstore = bluestore",
        "bluestore block size = 4G",
        "[osd]",
        "ms inject socket failures = 3000",
        "osd backoff on peering = true",
        "osd backoff on degraded = true",
    ];
    let (cluster, mut rng) =
        (Cluster::with_osds(release, 4, &lines), fastrand::Rng::with_seed(seed));
    cluster.create_pool("three", "8 8 --size 3");
    let load = "--pool three --verify --rw randrw --bssplit 4K/90:64K --object-size 256K --objects 64 --rate 300 --timeout 300";
    let (mut run, mut faults) = (start(&cluster, load), Vec::new());
    until_it_goes_on(&run);
    let (started, state) = (Instant::now(), StateOnFailure(&cluster, &run));
    while started.elapsed() < length || faults.len() < 3 {
        let osd = rng.u32(..4);
        // Each kind of fault comes once before any comes again.
        let fault = if faults.len() < 3 { faults.len() } else { rng.usize(..4) };
        let has_split = faults.contains(&2);
        match fault {
            0 => {
                cluster.signal(&format!("osd.{osd}"), Signal::KILL);
                cluster.until_osds_are_up(3);
                // Ceph may leave the child of a split inactive until the OSD is back.
                if !has_split {
                    until_it_goes_on(&run);
                }
                cluster.restart_osd(osd);
                cluster.until_osds_are_up(4);
            }
            1 => {
                _ = cluster.ceph(&format!("osd reweight {osd} {}", [0.2, 0.5, 1.0][rng.usize(..3)]))
            }
            2 => _ = cluster.ceph(&format!("osd pool set three pg_num {}", rng.u32(9..40))),
            _ => _ = cluster.ceph(&format!("osd primary-affinity {osd} {}", rng.u8(..2))),
        }
        faults.push(fault);
        until_it_goes_on(&run);
    }
    drop(state);
    let report = stop(&mut run, Signal::INT);
    println!(
        "{} operations in {} s, through {} faults",
        report["ops"],
        report["seconds"],
        faults.len()
    );
    assert_eq!(cluster.objects_in("three"), [""; 0]);
}
