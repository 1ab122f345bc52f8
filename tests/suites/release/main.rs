//! Today's build still offers all that the latest release did, as `saved/release` has it.
//!
//! `make record-release` runs these tests on a release's programs, and they then write those files.

mod admin;
mod counters;
mod facts;
mod flags;
mod programs;
mod results;

/// The compiler is the judge of this one.
#[allow(warnings, clippy::all, reason = "it is generated, and never run")]
mod api {
    include!("../../saved/release/api.rs");
}

use std::path::{Path, PathBuf};

use osd_net_tests::lab::{self, succeed};
use serde_json::Value;

use crate::facts::Facts;
use crate::programs::{Programs, is_in_guest, pass_in_guest};

fn saved(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("saved").join(name)
}

/// The commit that is being recorded, if one is.
fn recording() -> Option<String> {
    std::env::var("RECORD_RELEASE").ok()
}

fn programs() -> Programs {
    Programs::released().unwrap_or_else(Programs::today)
}

/// A release that is being recorded must keep to the one before it too.
fn check(name: &str, facts: &Facts) {
    let path = saved("release").join(name);
    let released = Facts::parse(&std::fs::read_to_string(&path).unwrap());
    let lost = released.lost_in(facts);
    assert!(lost.is_empty(), "{name} of the release is broken:\n{}", lost.join("\n"));
    match recording() {
        Some(_) => std::fs::write(path, facts.to_string()).unwrap(),
        None => assert!(released.subjects().next().is_some(), "{name} is empty"),
    }
}

#[test]
fn flags_and_options_take_what_they_took() {
    check("flags.txt", &flags::observe(&programs()));
}

#[test]
fn admin_commands_and_counters_keep_their_keys_and_types() {
    let facts = admin::observe(&programs());
    let unseen = admin::never_answered(&facts);
    assert!(recording().is_none() || unseen.is_empty(), "admin.rs must run {unseen:?}");
    check("admin.txt", &facts);
}

#[test]
fn rdma_counters_keep_their_keys_and_types_in_the_guest() {
    if is_in_guest() {
        print!("\n{}", admin::observe_rdma(&programs()));
    } else if lab::is_installed() {
        check("rdma.txt", &Facts::parse(&pass_in_guest()));
    }
}

#[test]
fn results_keep_their_keys_and_types() {
    let folder = tempfile::tempdir().unwrap();
    check("results.txt", &results::observe(&programs(), folder.path()));
    let Some(commit) = recording() else { return };
    for file in std::fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
        let mut results = results::read(&file.path());
        // These describe the machine that recorded them.
        for key in ["host", "kernel"] {
            results.get_mut(key).into_iter().for_each(|it| *it = key.into());
        }
        let path = saved(&format!("{commit}-{}", file.file_name().display()));
        if !path.exists() {
            std::fs::write(path, format!("{results:#}\n")).unwrap();
        }
    }
}

#[test]
fn the_results_that_any_release_saved_still_open() {
    let paths = std::fs::read_dir(saved("")).unwrap().map(|it| it.unwrap().path());
    let paths: Vec<_> = paths.filter(|it| it.extension().is_some_and(|it| it == "json")).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let said = succeed(programs().command("bench-osd compare --json").args([&path, &path]));
        let (compared, file) =
            (serde_json::from_str::<Value>(&said).unwrap(), results::read(&path));
        let runs = file["runs"].as_array().map_or(std::slice::from_ref(&file), Vec::as_slice);
        for (n, run) in runs.iter().enumerate() {
            for (figure, pointer) in [
                ("ops_per_sec", "/ops_per_sec"),
                ("p50_us", "/latency_us/p50"),
                ("p99_us", "/latency_us/p99"),
                ("cpu_us_per_op", "/cpu_us_per_op"),
            ] {
                let read = compared["comparisons"][n][figure]["before"].as_f64().unwrap();
                let written = run.pointer(pointer).and_then(Value::as_f64).unwrap();
                // Parsing JSON may change the last digit.
                assert!((read - written).abs() <= written * 1e-9, "{figure} of {path:?}: {read}");
            }
        }
    }
}
