//! Runs each fuzz target on seeded input, so that the targets keep working between fuzzing runs. A
//! target fails by panicking.

use osd_net::osd::{Operation, OsdOp};
use osd_net_tests::fuzz;
use serde_json::{Value, json};

/// Feeds `target` random bytes, and copies of `sample` with a few bytes changed.
fn run_mutated(target: fn(&[u8]), sample: &[u8], runs: u64) {
    for seed in 0..runs {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = if seed % 2 == 0 { sample.to_vec() } else { vec![0; rng.usize(1..300)] };
        for _ in 0..if seed % 2 == 0 { 3 } else { bytes.len() } {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..4) };
        }
        assert!(std::panic::catch_unwind(|| target(&bytes)).is_ok(), "seed {seed}: {bytes:?}");
    }
}

#[test]
fn frames() {
    run_mutated(fuzz::frames, &[&[17, 5, 9][..], &[0; 80]].concat(), 20_000);
}

#[test]
fn session() {
    run_mutated(
        fuzz::session,
        &[0, 0, 2, 1, 0, 1, 6, 10, 1, 0, 0, 7, 0, 4, 1, 0, 2, 1, 1, 26, 2, 1, 0, 8],
        20_000,
    );
}

#[test]
fn msgr1() {
    let (header, footer) =
        ([&[1, 1][..], &[0; 48]].concat(), [&[0, 21][..], &[0; 20], &[1]].concat());
    run_mutated(fuzz::msgr1, &[&[2][..], &header, &footer, &[0, 9, 14], &[0; 8]].concat(), 20_000);
}

#[test]
fn osd_messages() {
    let front = OsdOp::with_operations(1, "object", [Operation::write(0, "data"), Operation::Stat])
        .encode()
        .front;
    run_mutated(fuzz::osd_messages, &[&b"\x04data"[..], &front].concat(), 20_000);
}

/// The seeds are one message of each type, as Ceph 18 and Ceph 20 have sent it.
#[test]
fn pg_messages() {
    let folder =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/pg_messages")).unwrap();
    let mut seeds = Vec::from_iter(folder.map(|it| std::fs::read(it.unwrap().path()).unwrap()));
    seeds.sort();
    assert_eq!(fuzz::pg_messages(&seeds.concat()), 2 * osd_net::pg::PgMessage::KINDS.len() - 1);
    seeds.iter().for_each(|seed| run_mutated(|bytes| _ = fuzz::pg_messages(bytes), seed, 600));
}

#[test]
fn config_file() {
    run_mutated(
        fuzz::config_file,
        b"\0async ; note\n[osd.0]\nadmin socket = \"$run_dir/\\\n$name\"\n",
        2000,
    );
}

#[test]
fn admin_request() {
    run_mutated(fuzz::admin_request, b"{\"prefix\": \"version\"}\0", 1000);
}

#[test]
fn rdma_peer() {
    let remote_buf = [2, 4, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0];
    run_mutated(
        fuzz::rdma_peer,
        &[&[2, 0, 64, 0, 0, 4, 0, 0, 1, 0][..], &remote_buf].concat(),
        1000,
    );
}

#[test]
fn encrypted() {
    run_mutated(fuzz::encrypted, &[&[0, 0, 60, 0, 0, 3][..], &[14; 80]].concat(), 2000);
}

#[test]
fn cluster_messages() {
    run_mutated(
        fuzz::cluster_messages,
        b"\x02allow rw pool=pool namespace='a*', allow class-read",
        20_000,
    );
}

/// These are a Ceph 20 monitor's whole map of epoch 18, and its incremental maps up to epoch 26.
/// Random bytes would never get as far as placement.
const OSD_MAPS: &[u8] = include_bytes!("../fuzz/seeds/osd_maps/ceph-20.bin");

#[test]
fn osd_maps() {
    assert_eq!(fuzz::osd_maps(OSD_MAPS).unwrap().epoch(), 26);
    run_mutated(|bytes| _ = fuzz::osd_maps(bytes), OSD_MAPS, 4000);
}

#[test]
fn a_whole_map_that_claims_more_osd_ids_than_it_lists_is_refused() {
    let max_osd_and_count_of_states = [3u32, 3].map(u32::to_le_bytes).concat();
    let flags = fuzz::osd_maps(OSD_MAPS).unwrap().flags().to_le_bytes();
    let fields = [&flags[..], &max_osd_and_count_of_states].concat();
    let at = OSD_MAPS.windows(fields.len()).position(|window| window == fields).unwrap();
    let mut bytes = OSD_MAPS.to_vec();
    bytes[at + 4..][..4].copy_from_slice(&(1u32 << 18).to_le_bytes());
    let error = osd_net::cluster::OsdMap::decode(&bytes.into()).unwrap_err();
    assert!(error.to_string().contains("a state for each OSD id"), "{error}");
}

#[test]
fn mesh() {
    let status = |from: usize, outcome: Value| {
        let body = json!({ "Status": { "serial": 1, "has_rdma": false, "outcome": outcome } });
        json!({ "flags_hash": 0, "from": from, "to": 0, "via": 0, "body": body })
    };
    let fault = json!({ "verdict": "mtu", "detail": "<script>\"\u{1b}[2J" });
    let (latency, loss) =
        (json!({ "min": -1, "p50": 1e308, "p99": 0 }), json!({ "lost": u64::MAX, "packets": 0 }));
    let sample = json!({ "bytes_per_sec": 0, "latency": latency, "loss": loss, "overall_loss": 2 });
    let input = format!(
        "{}\n{}\n[::1]:1,a",
        status(1, json!({ "Err": fault })),
        status(2, json!({ "Ok": sample }))
    );
    let [text, page] = osd_net_tools::bench::read_mesh_input(input.as_bytes());
    assert!(text.contains("LOSSY") && page.contains("&lt;script&gt;&quot;"), "{text}{page}");
    run_mutated(fuzz::mesh, input.as_bytes(), 2000);
}

#[test]
fn figures_of_another_host() {
    let most = u64::MAX;
    let tally = json!({ "ops": most, "bytes": most, "errors": most, "latencies": { most.to_string(): most, "0": 0 } });
    let tallies = json!({ "read": tally, "write": tally });
    let groups = json!([[[0, 1], { "ops": -1, "seconds": 1e308, "stalls": 3 }]]);
    let stats = json!({
        "targets": [{ "tallies": tallies, "seconds": 1e308, "not_started": most, "other_errors": most, "first_error": "a" }],
        "osds": { "7": tallies },
        "evidence": { "groups": { "read": groups, "write": groups } },
        "timeline": { "doublings": 255, "intervals": [tally] },
    });
    let figures = json!({ "stats": stats, "cpu_seconds": -1 });
    let input =
        json!({ "job": 0, "from": 1, "process": 2, "stage": { "Done": { "Ok": figures } } })
            .to_string();
    let details: Value =
        serde_json::from_str(&osd_net_tools::bench::read_crew_input(input.as_bytes()).unwrap())
            .unwrap();
    assert_eq!(details["osds"][0]["ops"], most);
    run_mutated(fuzz::mesh, input.as_bytes(), 2000);
}
