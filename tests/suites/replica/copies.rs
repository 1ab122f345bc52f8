//! The example's copies, as Ceph's model checker and its deep scrub judge them.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::{Process, finish, succeed};
use osd_net_tests::wait::until;
use procfs::process::MMPermissions;
use serde_json::Value;

use crate::rig::{
    POOL, Replica, assert_no_abort, assert_sound, epoch, model_checker, pgs, put, scrub,
    set_pg_num, stock_cluster, until_clean, until_pgs, while_down, write_ranges,
};

/// `SOAK_SECONDS` makes the run longer, and `SOAK_SEED` gives other faults.
pub(crate) fn the_model_checker_passes_while_the_replica_is_killed(release: &'static str) {
    let lines = [
        // Ceph's memstore cuts a recovered clone short, with no help from us.
        "osd objectstore = bluestore",
        "bluestore block size = 8G",
        // Objects are then copied and pushed in several parts, and recovered while they are written to.
        "osd recovery max chunk = 150000",
        "osd copyfrom max chunk = 150000",
        "osd async recovery min cost = 10",
    ];
    let cluster = stock_cluster(release, 3, &lines, &[]);
    let mut replica = Replica::create(&cluster, 3);
    until_clean(&cluster);
    let seed = std::env::var("SOAK_SEED").map_or(1, |it| it.parse().unwrap_or(fastrand::u64(..)));
    println!("the seed is {seed}");
    let (mut rng, mut faults) = (fastrand::Rng::with_seed(seed), 0);
    let seconds: u32 = std::env::var("SOAK_SECONDS").map_or(60, |it| it.parse().unwrap());
    let limits = format!("--max-ops 100000000 --max-seconds {seconds}");
    let mut checker = Process::spawn(&mut model_checker(&cluster, &limits));
    // These are the lengths of the faults and of the calm between them. Nothing waits for them to be over.
    let linger =
        |rng: &mut fastrand::Rng| std::thread::sleep(Duration::from_millis(rng.u64(..3000)));
    while checker.0.try_wait().unwrap().is_none() {
        assert!(faults < seconds + 30, "the checker makes no progress");
        assert_no_abort(&cluster);
        replica.assert_running();
        linger(&mut rng);
        match if faults % 2 == 0 { 0 } else { rng.u8(1..6) } {
            0 => {
                drop(replica);
                linger(&mut rng);
                replica = Replica::start(&cluster, 3);
            }
            1 | 2 => while_down(&cluster, 3, || linger(&mut rng)),
            3 => {
                // A write that only this OSD and the example have must reach another before the example is killed again.
                while_down(&cluster, rng.u32(..3), || linger(&mut rng));
                until_pgs(&cluster, "active", |state| state.contains("active"));
            }
            4 => {
                _ = cluster.ceph(&format!(
                    "osd reweight {} {}",
                    rng.u32(..4),
                    [0.3, 1.0][rng.usize(..2)]
                ))
            }
            _ => _ = cluster.ceph(&format!("osd pool set {POOL} pg_num {}", rng.u32(7..11))),
        }
        faults += 1;
    }
    println!("the checker has run through {faults} faults");
    assert!(
        checker.wait().success(),
        "{}",
        std::fs::read_to_string(cluster.file("checker.log")).unwrap()
    );
    assert!(faults >= 3);
    (0..4).for_each(|osd| _ = cluster.ceph(&format!("osd reweight {osd} 1")));
    set_pg_num(&cluster, pgs(&cluster).len());
    assert_sound(&cluster);
    replica.assert_has_its_pgs();
}

/// Changes one byte of each copy of `marker` in the memory of a process, and returns how many there were.
fn damage(process: &Process, marker: &[u8]) -> usize {
    let (id, mut count) = (process.0.id() as i32, 0);
    let memory =
        std::fs::File::options().read(true).write(true).open(format!("/proc/{id}/mem")).unwrap();
    let maps = procfs::process::Process::new(id).unwrap().maps().unwrap();
    for (start, end) in
        maps.into_iter().filter(|it| it.perms.contains(MMPermissions::WRITE)).map(|it| it.address)
    {
        let mut bytes = vec![0; (end - start) as usize];
        let _ = memory.read_exact_at(&mut bytes, start);
        for (at, _) in bytes.windows(marker.len()).enumerate().filter(|(_, it)| *it == marker) {
            memory.write_all_at(b"!", start + at as u64).unwrap();
            count += 1;
        }
    }
    count
}

pub(crate) fn a_changed_byte_is_found_and_repaired(release: &'static str) {
    let cluster = stock_cluster(release, 2, &[], &[]);
    let mut replica = Replica::create(&cluster, 2);
    until_clean(&cluster);
    write_ranges(&cluster);
    assert!(
        Process::spawn(&mut model_checker(&cluster, "--max-ops 150 --op copy_from 60"))
            .wait()
            .success()
    );
    put(&cluster, "data", &[&[7; 100_000][..], b"a marker in the data"].concat());
    succeed(cluster.rados(&format!("-p {POOL} setomapval omap key")).arg("a marker in the omap"));
    assert!(
        damage(&replica.process, b"a marker in the data") > 0
            && damage(&replica.process, b"a marker in the omap") > 0
    );

    let mut found = Vec::new();
    for pg in scrub(&cluster, "deep-scrub") {
        let listed: Value = serde_json::from_str(&succeed(
            &mut cluster.rados(&format!("list-inconsistent-obj {pg}")),
        ))
        .unwrap();
        for object in listed["inconsistents"].as_array().unwrap() {
            found.push(format!("{} {}", object["object"]["name"], object["errors"]));
        }
    }
    found.sort();
    assert_eq!(found, [r#""data" ["data_digest_mismatch"]"#, r#""omap" ["omap_digest_mismatch"]"#]);
    scrub(&cluster, "repair");
    until_pgs(&cluster, "recovered", |state| state.contains("clean") && !state.contains("repair"));
    assert_eq!(scrub(&cluster, "deep-scrub"), [""; 0]);
    assert!(damage(&replica.process, b"a marker in the data") > 0);
    replica.assert_has_its_pgs();
}

pub(crate) fn a_pg_goes_on_when_the_map_makes_the_replica_its_primary(release: &'static str) {
    let cluster = stock_cluster(release, 2, &[], &[]);
    let mut replica = Replica::create(&cluster, 2);
    until_clean(&cluster);
    succeed(
        &mut cluster
            .rados(&format!("-p {POOL} bench 60 write -b 1000 --max-objects 50 --no-cleanup")),
    );

    cluster.ceph("osd primary-affinity 2 1");
    cluster.ceph("osd pool create new 4 4 --size 3");
    for pool in [POOL, "new"] {
        succeed(
            &mut cluster.rados(&format!(
                "-p {pool} bench 60 write -b 1000 --max-objects 50 --run-name again"
            )),
        );
    }
    // The primaries are settled once each has been refused its backfill. A flapping PG would never get that far.
    until_pgs(&cluster, "settled", |state| {
        state == "active+clean" || state.contains("backfill_toofull")
    });
    let (settled, listed) = (epoch(&cluster), pgs(&cluster));
    assert!(
        listed.iter().any(|pg| pg["up_primary"] == 2)
            && listed.iter().all(|pg| pg["acting_primary"] != 2)
    );
    succeed(&mut cluster.rados(&format!("-p {POOL} bench 5 rand")));
    assert_eq!(epoch(&cluster), settled);

    cluster.ceph("osd primary-affinity 2 0");
    assert_sound(&cluster);
    cluster.ceph("tell mon.a config set mon_allow_pool_delete true");
    cluster.ceph("osd pool rm new new --yes-i-really-really-mean-it");
    replica.assert_has_its_pgs();
}

/// Returns the two stock OSDs of an object, its primary first, and its PG.
fn place_of(cluster: &Cluster, object: &str) -> ([u32; 2], String) {
    let place = cluster.ceph_json(&format!("osd map {POOL} {object}"));
    let primary = place["acting_primary"].as_u64().unwrap() as u32;
    ([primary, 1 - primary], place["pgid"].as_str().unwrap().into())
}

pub(crate) fn a_primary_recovers_from_the_replica_and_overrules_its_log(release: &'static str) {
    let cluster = stock_cluster(release, 2, &["osd pool default read lease ratio = 0.1"], &[]);
    let mut replica = Replica::create(&cluster, 2);
    until_clean(&cluster);
    let contents = |seed| {
        Vec::from_iter(
            std::iter::repeat_with({
                let mut rng = fastrand::Rng::with_seed(seed);
                move || rng.u8(..)
            })
            .take(20 << 20),
        )
    };
    let read = || finish(&mut cluster.rados(&format!("-p {POOL} get large -"))).stdout;
    let ([first, second], pg) = place_of(&cluster, "large");

    // The example is the only OSD that is up and has this write, so the primary must pull it from there, in several parts.
    cluster.ceph("osd set norecover");
    while_down(&cluster, first, || {
        put(&cluster, "large", &contents(1));
        succeed(&mut cluster.rados(&format!("-p {POOL} setomapval large key value")));
    });
    while_down(&cluster, second, || {
        cluster.ceph("osd unset norecover");
        assert!(read() == contents(1));
    });
    until_clean(&cluster);

    // The second OSD misses two writes, and then goes on alone, with the others declared lost. So both writes are divergent.
    cluster.ceph(&format!("osd pool set {POOL} min_size 1"));
    let objects = replica.copies()[&pg]["num_objects"].clone();
    while_down(&cluster, second, || {
        succeed(&mut cluster.rados(&format!("-p {POOL} append large /etc/passwd")));
        succeed(
            &mut cluster.rados(&format!("-p {POOL} --object-locator large put new /etc/passwd")),
        );
        assert_ne!(replica.copies()[&pg]["num_objects"], objects);
        cluster.ceph(&format!("osd add-noup {first} 2"));
        cluster.ceph(&format!("osd down {first} 2 --definitely-dead"));
        [first, 2]
            .iter()
            .for_each(|osd| _ = cluster.ceph(&format!("osd lost {osd} --yes-i-really-mean-it")));
    });
    assert!(read() == contents(1));
    cluster.ceph(&format!("osd rm-noup {first} 2"));
    cluster.until_osds_are_up(3);
    assert_sound(&cluster);
    assert!(read() == contents(1));
    assert_eq!(replica.copies()[&pg]["num_objects"], objects);
    replica.assert_has_its_pgs();
}

pub(crate) fn a_restarted_replica_does_not_vouch_for_writes_that_it_has_lost(
    release: &'static str,
) {
    let cluster = stock_cluster(release, 2, &["osd pool default read lease ratio = 0.1"], &[]);
    let replica = Replica::create(&cluster, 2);
    until_clean(&cluster);
    put(&cluster, "kept", b"old");
    let ([first, second], pg) = place_of(&cluster, "kept");
    let mut restarted = None;
    while_down(&cluster, second, || {
        put(&cluster, "kept", b"new");
        cluster.ceph(&format!("osd add-noup {first}"));
        cluster.ceph(&format!("osd down {first} --definitely-dead"));
        drop(replica);
        restarted = Some(Replica::start(&cluster, 2));
    });
    // Once the primary's query has come, the PG either waits for the answer or goes on.
    until("the example holds the query", || {
        restarted
            .as_ref()
            .unwrap()
            .admin("dump_held_queries")
            .as_array()
            .unwrap()
            .contains(&pg.as_str().into())
    });
    assert_eq!(cluster.ceph_json(&format!("pg {pg} query"))["state"], "peering");

    cluster.ceph(&format!("osd rm-noup {first}"));
    assert_sound(&cluster);
    assert_eq!(finish(&mut cluster.rados(&format!("-p {POOL} get kept -"))).stdout, b"new");
    restarted.unwrap().assert_has_its_pgs();
}

pub(crate) fn a_primary_that_takes_the_replicas_log_reports_its_pg_truly(release: &'static str) {
    let cluster = stock_cluster(release, 2, &["osd pool default read lease ratio = 0.1"], &[]);
    let mut replica = Replica::create(&cluster, 2);
    until_clean(&cluster);
    // This also waits until each PG is reported with the OSDs that the map gives it.
    let until_counted = |objects| {
        until_pgs(&cluster, "active", |state| state.contains("active"));
        until(&format!("the PGs count {objects} objects"), || {
            let count = |pg: &Value| pg["stat_sum"]["num_objects"].as_u64().unwrap() as usize;
            pgs(&cluster).iter().map(count).sum::<usize>() == objects
        });
    };

    let mut objects = 0;
    while_down(&cluster, 0, || {
        succeed(
            &mut cluster
                .rados(&format!("-p {POOL} bench 60 write -b 1000 --max-objects 60 --no-cleanup")),
        );
        objects = succeed(&mut cluster.rados(&format!("-p {POOL} ls"))).lines().count();
        cluster.ceph(&format!("osd pool set {POOL} pg_num 20"));
        until("the PGs have split", || pgs(&cluster).len() == 20);
        until_counted(objects);
        cluster.ceph("osd add-noup 1");
        cluster.ceph("osd down 1 --definitely-dead");
    });
    // The first OSD has missed the writes, and only the example can tell it of them.
    until_counted(objects);

    cluster.ceph("osd rm-noup 1");
    set_pg_num(&cluster, 20);
    assert_sound(&cluster);
    replica.assert_has_its_pgs();
}
