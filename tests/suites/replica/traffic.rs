//! The codecs against what stock OSDs really send each other.

use std::collections::{BTreeMap, HashSet};
use std::mem::discriminant;
use std::path::Path;

use osd_net::codec::{self, Decode, Encode, Encoder};
use osd_net::pg::{Change, ObjectInfo, PgMessage, SnapSet};
use osd_net::{Bytes, Message};
use osd_net_tests::cluster::Cluster;
use osd_net_tests::fuzz;
use osd_net_tests::lab::{self, Process, finish, succeed};
use osd_net_tests::wait::until;
use rustix::process::Signal;

use crate::capture;
use crate::rig::{
    POOL, model_checker, pgs, put, scrub, set_pg_num, stock_cluster, until_pgs, while_down,
    write_ranges,
};

const RADOS_COMMANDS: &str = "rm missing;create a;watch a;setomapheader a h;setomapval a k v;rmomapkey a k;clearomap a;truncate a 5;\
    set-alloc-hint a 4096 512;-N space --object-locator key put b /etc/passwd";

pub(crate) fn every_captured_message_is_encoded_again_byte_for_byte(release: &'static str) {
    let folder = tempfile::tempdir().unwrap();
    let library = lab::file("capture.so");
    let variables =
        [("PRELOAD", library.to_str().unwrap()), ("CAPTURE", folder.path().to_str().unwrap())];
    // Sessions with the monitors are encrypted by default. A copy in several parts needs a small chunk.
    let modes = ["cluster", "service", "client"].map(|it| format!("ms mon {it} mode = crc"));
    let mut lines = vec!["osd recovery max chunk = 200000", "osd copyfrom max chunk = 200000"];
    // An OSD asks for the purged snapshots only if the monitors have trimmed maps that it lacks.
    lines.extend([
        "mon min osdmap epochs = 5",
        "paxos service trim min = 1",
        "osd beacon report interval = 2",
    ]);
    lines.extend(modes.iter().map(String::as_str));
    let cluster = stock_cluster(release, 4, &lines, &variables);
    provoke_every_message(&cluster);
    let features = cluster.ceph_json("osd dump")["osd_xinfo"][0]["features"].as_u64().unwrap();
    drop(cluster);

    let (mut samples, mut changes, mut count) = (BTreeMap::<_, Message>::new(), HashSet::new(), 0);
    let streams = std::fs::read_dir(folder.path())
        .unwrap()
        .map(|it| std::fs::read(it.unwrap().path()).unwrap());
    for message in
        streams.flat_map(|it| capture::messages(it.into())).filter(|it| PgMessage::is_kind(it.kind))
    {
        let decoded = PgMessage::decode(message.clone())
            .unwrap_or_else(|error| panic!("type {}: {error}", message.kind));
        let again = decoded.encode(features);
        assert_same(&again, &message);
        if let PgMessage::RepOp(write) = &decoded {
            for (_, change) in &write.transaction.changes {
                changes.insert(discriminant(change));
                check_attributes(change, features);
            }
        }
        count += 1;
        samples
            .entry(message.kind)
            .and_modify(|kept| keep_better_seed(kept, &message))
            .or_insert(message);
    }
    let unseen = PgMessage::KINDS
        .iter()
        .filter(|(kind, _)| !samples.contains_key(kind))
        .map(|(_, name)| *name);
    println!(
        "Ceph {release} has sent {count} messages of {} types, with {} kinds of change",
        samples.len(),
        changes.len()
    );
    assert_eq!(Vec::from_iter(unseen), if release == "18" { &["Pct"][..] } else { &[] });
    assert!(changes.len() >= 15);
    if let Some(folder) = std::env::var_os("RECORD_SEEDS") {
        for (kind, message) in samples {
            std::fs::write(
                Path::new(&folder).join(format!("ceph-{release}-{kind}.bin")),
                fuzz::pack_pg_message(&message),
            )
            .unwrap();
        }
    }
}

fn assert_same(ours: &Message, theirs: &Message) {
    let (kind, header) =
        (theirs.kind, |it: &Message| (it.kind, it.version, it.compat_version, it.tid));
    assert_eq!(header(ours), header(theirs));
    let segments = |it: &Message| [it.front.to_vec(), it.middle.to_vec(), it.data.to_vec()];
    for (index, (ours, theirs)) in segments(ours).into_iter().zip(segments(theirs)).enumerate() {
        let same = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
        let [ours, theirs] =
            [ours, theirs].map(|it| Vec::from_iter(it.into_iter().skip(same).take(40)));
        assert_eq!(ours, theirs, "type {kind} differs in segment {index} from byte {same} on");
    }
}

/// The best seed for fuzzing is the longest message that is still small.
fn keep_better_seed(kept: &mut Message, other: &Message) {
    let rank =
        |it: &Message| if it.size() <= 4000 { it.size() as i64 } else { -(it.size() as i64) };
    if rank(other) > rank(kept) {
        kept.clone_from(other);
    }
}

/// Checks the two structures that travel inside attributes.
fn check_attributes(change: &Change, features: u64) {
    fn again<T: Decode + Encode>(bytes: &Bytes, features: u64) {
        assert_eq!(
            Encoder::for_features(features).put(codec::decode::<T>(bytes).unwrap()).finish(),
            bytes
        );
    }
    let Change::SetAttrs(attrs) = change else { return };
    for (name, value) in attrs {
        match &name[..] {
            ObjectInfo::ATTR => again::<ObjectInfo>(value, features),
            SnapSet::ATTR => again::<SnapSet>(value, features),
            _ => {}
        }
    }
}

/// Ceph's memstore can cut a recovered clone short, and a scrub then finds that. Only the messages matter here.
fn until_recovered(cluster: &Cluster) {
    until_pgs(cluster, "recovered", |state| state.replace("+inconsistent", "") == "active+clean");
}

fn provoke_every_message(cluster: &Cluster) {
    let rados = |words: &str| finish(&mut cluster.rados(&format!("-p {POOL} {words}")));
    if cluster.release == "20" {
        cluster.ceph(&format!("osd pool set {POOL} pct_update_delay 1"));
    }
    until_recovered(cluster);
    RADOS_COMMANDS.split(';').for_each(|words| _ = rados(words));
    write_ranges(cluster);
    assert!(
        Process::spawn(&mut model_checker(cluster, "--max-ops 300 --op copy_from 15"))
            .wait()
            .success()
    );

    // An OSD that has missed a few writes recovers by the log: it pulls as a primary, and is pushed to as a replica.
    succeed(&mut cluster.rados(&format!(
        "-p {POOL} bench 60 write -b 1000 --max-objects 40 --no-cleanup --run-name few"
    )));
    cluster.ceph("osd set norecover");
    while_down(cluster, 0, || {
        rados("cleanup --run-name few");
        (0..12).for_each(|index| put(cluster, &format!("new{index}"), &vec![index; 300_000]));
    });
    until("a PG's recovery is forced", || {
        let pgs = pgs(cluster);
        let ids = Vec::from_iter(pgs.iter().map(|pg| pg["pgid"].as_str().unwrap()));
        // This fails for the PGs that need no recovery, and goes on with the others.
        finish(&mut cluster.program("ceph", &format!("pg force-recovery {}", ids.join(" "))));
        pgs.iter().any(|pg| pg["state"].as_str().unwrap().contains("forced_recovery"))
    });
    cluster.ceph("osd unset norecover");
    until_recovered(cluster);

    // One that has missed more than the log has is backfilled, and loses the objects that were removed.
    succeed(&mut cluster.rados(&format!(
        "-p {POOL} bench 60 write -b 1000 --max-objects 500 --no-cleanup --run-name many"
    )));
    while_down(cluster, 1, || _ = rados("cleanup --run-name many"));
    until_recovered(cluster);

    // A killed OSD comes back with an empty store and an old map. One that is out has its PGs removed.
    until("maps are trimmed", || {
        cluster.ceph_json("report")["osdmap_first_committed"].as_u64() > Some(1)
    });
    cluster.signal("osd.2", Signal::KILL);
    until_pgs(cluster, "active", |state| state.contains("active"));
    cluster.restart_osd(2);
    cluster.ceph("osd out 3");
    cluster.until_osds_are_up(4);
    until_recovered(cluster);
    [10, 9].into_iter().for_each(|count| set_pg_num(cluster, count));
    until_recovered(cluster);
    scrub(cluster, "deep-scrub");
}
