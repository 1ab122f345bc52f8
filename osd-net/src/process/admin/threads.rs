//! Answers `dump_threads`.
//!
//! The list comes from /proc, so it includes the embedder's threads, under the names that `top -H`
//! and a debugger show. This crate's own threads also report what they are doing.

use std::collections::BTreeSet;
use std::time::Duration;

use osd_net_msgr::perf::activity::{Snapshot, ThreadState};
use osd_net_msgr::thread;
use procfs::process::{Process, Task};
use rustix::thread::gettid;
use serde_json::{Value, json};

/// A thread that has been busy with one step for this long is flagged as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub(super) fn dump() -> Result<Value, String> {
    let tasks = Process::myself().and_then(|process| process.tasks());
    let tasks = tasks.map_err(|error| format!("cannot read /proc/self/task: {error}"))?;
    // A thread that exits while the list is read is left out.
    let mut threads: Vec<_> = tasks.flatten().filter_map(|task| describe(&task)).collect();
    threads.sort_by_key(|thread| thread["tid"].as_i64());

    let (mut seen, mut duplicates, mut stuck) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for thread in &threads {
        let name = thread["name"].as_str().unwrap_or_default();
        if !seen.insert(name) {
            duplicates.insert(name);
        }
        if thread["stuck"] == true {
            stuck.push(name);
        }
    }
    Ok(json!({ "threads": threads, "duplicate_names": duplicates, "stuck": stuck }))
}

fn describe(task: &Task) -> Option<Value> {
    let (stat, status) = (task.stat().ok()?, task.status().ok());
    let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
    let is_main = u32::try_from(stat.pid) == Ok(std::process::id());
    let (role, snapshot) = thread::snapshot_of(stat.pid).unzip();
    let snapshot = snapshot.filter(|snapshot| snapshot.state != ThreadState::Unknown);
    let range = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let cpus = status.as_ref().and_then(|status| status.cpus_allowed_list.as_ref());
    Some(json!({
        "tid": stat.pid,
        "name": stat.comm,
        "role": role.unwrap_or(if is_main { "main" } else { "embedder" }),
        "state": match stat.state {
            'R' => "running",
            'S' => "sleeping",
            'D' => "uninterruptible",
            'T' | 't' => "stopped",
            _ => "exiting",
        },
        "cpu": stat.processor,
        "user_seconds": seconds(stat.utime),
        "system_seconds": seconds(stat.stime),
        "affinity": cpus.map(|cpus| cpus.iter().map(range).collect::<Vec<_>>().join(",")),
        "voluntary_switches": status.as_ref().and_then(|it| it.voluntary_ctxt_switches),
        "involuntary_switches": status.as_ref().and_then(|it| it.nonvoluntary_ctxt_switches),
        "activity": snapshot.map(|it| it.state.name()),
        "activity_seconds": snapshot.map(|it| it.lasted.as_secs_f64()),
        "connection": snapshot.and_then(|it| it.connection),
        "busy_seconds": snapshot.map(|it| it.busy.as_secs_f64()),
        "busy_share": snapshot.map(|it| it.busy.div_duration_f64(it.age).min(1.0)),
        "stuck": snapshot.is_some_and(|it| is_stuck(stat.pid, it)),
    }))
}

/// The calling thread is never stuck, however long its dump takes on a busy host.
fn is_stuck(tid: i32, Snapshot { state, lasted, .. }: Snapshot) -> bool {
    state.is_busy() && lasted >= STUCK_AFTER && tid != gettid().as_raw_pid()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_dump_does_not_flag_its_own_thread() {
        let (lasted, own) = (STUCK_AFTER, gettid().as_raw_pid());
        let state = ThreadState::Command;
        let snapshot = Snapshot { state, lasted, connection: None, busy: lasted, age: lasted };
        assert_eq!([own, own + 1].map(|tid| is_stuck(tid, snapshot)), [false, true]);
    }
}
