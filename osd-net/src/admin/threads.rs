//! `dump_threads`. It reads the kernel's view, so it sees the embedder's threads as well as ours,
//! and the names that `top -H` and a debugger show.

use std::collections::BTreeSet;

use osd_net_msgr::thread::role_of;
use procfs::ProcResult;
use procfs::process::{Process, Stat};
use serde_json::{Value, json};

pub(super) fn dump() -> Value {
    let threads = match read_all() {
        Ok(threads) => threads,
        Err(error) => return json!({ "error": format!("cannot read /proc/self/task: {error}") }),
    };
    let mut seen = BTreeSet::new();
    let duplicates: BTreeSet<_> =
        threads.iter().map(|it| &it.comm).filter(|name| !seen.insert(*name)).collect();
    json!({ "threads": threads.iter().map(describe).collect::<Value>(), "duplicate_names": duplicates })
}

fn read_all() -> ProcResult<Vec<Stat>> {
    // A thread that ends meanwhile is left out.
    let mut threads: Vec<_> =
        Process::myself()?.tasks()?.flatten().filter_map(|it| it.stat().ok()).collect();
    threads.sort_by_key(|thread| thread.pid);
    Ok(threads)
}

fn describe(thread: &Stat) -> Value {
    let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
    let is_main = u32::try_from(thread.pid) == Ok(std::process::id());
    json!({
        "tid": thread.pid,
        "name": thread.comm,
        "role": role_of(thread.pid).unwrap_or(if is_main { "main" } else { "embedder" }),
        "state": match thread.state {
            'R' => "running",
            'S' => "sleeping",
            'D' => "uninterruptible",
            'T' | 't' => "stopped",
            _ => "exiting",
        },
        "cpu": thread.processor,
        "user_seconds": seconds(thread.utime),
        "system_seconds": seconds(thread.stime),
    })
}
