//! The release guard: the current build still offers all that the latest release did, as recorded
//! in `saved/release`.
//!
//! `make record-release` runs these tests on a release's own programs, and they then write those
//! files.

mod admin;
mod counters;
mod flags;
mod programs;
mod results;
mod surface;

use std::path::{Path, PathBuf};

use osd_net_tests::lab::succeed;
use serde_json::Value;

use crate::programs::{Programs, is_in_guest, rerun_in_guest};
use crate::surface::Surface;

fn saved(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("saved").join(name)
}

/// Returns the commit that `make record-release` is recording, if it is running.
fn recording() -> Option<String> {
    std::env::var("RECORD_RELEASE").ok()
}

fn programs() -> Programs {
    Programs::released().unwrap_or_else(Programs::current)
}

/// Checks `surface` against the saved file `name`. When recording, it then replaces that file, so a
/// new release must also keep all that the previous one offered.
fn check(name: &str, surface: &Surface) {
    let path = saved("release").join(name);
    let released = Surface::parse(&std::fs::read_to_string(&path).unwrap());
    let lost = released.lost_in(surface);
    assert!(lost.is_empty(), "{name} of the release is broken:\n{}", lost.join("\n"));
    match recording() {
        Some(_) => std::fs::write(path, surface.to_string()).unwrap(),
        None => assert!(released.subjects().next().is_some(), "{name} is empty"),
    }
}

#[test]
fn flags_and_options_accept_the_released_values() {
    check("flags.txt", &flags::observe(&programs()));
}

#[test]
fn admin_commands_and_counters_keep_their_keys_and_types() {
    let surface = admin::observe(&programs());
    let unseen = admin::never_answered(&surface);
    assert!(recording().is_none() || unseen.is_empty(), "admin.rs must run {unseen:?}");
    check("admin.txt", &surface);
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn rdma_counters_keep_their_keys_and_types_in_the_guest() {
    if is_in_guest() {
        print!("\n{}", admin::observe_rdma(&programs()));
    } else {
        check("rdma.txt", &Surface::parse(&rerun_in_guest()));
    }
}

#[test]
fn results_keep_their_keys_and_types() {
    let folder = tempfile::tempdir().unwrap();
    check("results.txt", &results::observe(&programs(), folder.path()));
    let Some(commit) = recording() else { return };
    for file in std::fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
        let mut results = results::read(&file.path());
        // These keys describe the machine that made the recording, so their values are not kept.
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
        let printed = succeed(programs().command("bench-osd compare --json").args([&path, &path]));
        let (compared, file) =
            (serde_json::from_str::<Value>(&printed).unwrap(), results::read(&path));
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
