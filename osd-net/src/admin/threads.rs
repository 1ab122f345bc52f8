//! `dump_threads`. It reads the kernel's view, so it sees the embedder's threads as well as ours,
//! and the names that `top -H` and a debugger show. Ours also say what they are doing.

use std::collections::BTreeSet;
use std::time::Duration;

use osd_net_msgr::perf::activity::Doing;
use osd_net_msgr::thread;
use procfs::process::{Process, Task};
use serde_json::{Value, json};

/// No step of a thread of ours should take this long.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub(super) fn dump() -> Result<Value, String> {
    let tasks = Process::myself().and_then(|it| it.tasks());
    let tasks = tasks.map_err(|error| format!("cannot read /proc/self/task: {error}"))?;
    // A thread that ends meanwhile is left out.
    let mut threads: Vec<_> = tasks.flatten().filter_map(|it| describe(&it)).collect();
    threads.sort_by_key(|thread| thread["tid"].as_i64());

    let names =
        || threads.iter().map(|it| (it["name"].as_str().unwrap_or_default(), it["stuck"] == true));
    let mut seen = BTreeSet::new();
    let duplicates: BTreeSet<_> =
        names().map(|(name, _)| name).filter(|name| !seen.insert(*name)).collect();
    let stuck: Vec<_> = names().filter_map(|(name, stuck)| stuck.then_some(name)).collect();
    Ok(json!({ "threads": threads, "duplicate_names": duplicates, "stuck": stuck }))
}

fn describe(task: &Task) -> Option<Value> {
    let (stat, status) = (task.stat().ok()?, task.status().ok());
    let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
    let is_main = u32::try_from(stat.pid) == Ok(std::process::id());
    let (role, glimpse) = thread::look_at(stat.pid).unzip();
    let glimpse = glimpse.filter(|it| it.doing != Doing::Unknown);
    let range = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let cpus = status.as_ref().and_then(|it| it.cpus_allowed_list.as_ref());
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
        "activity": glimpse.map(|it| it.doing.name()),
        "activity_seconds": glimpse.map(|it| it.lasted.as_secs_f64()),
        "connection": glimpse.and_then(|it| it.connection),
        "busy_seconds": glimpse.map(|it| it.busy.as_secs_f64()),
        "busy_share": glimpse.map(|it| it.busy.div_duration_f64(it.age).min(1.0)),
        "stuck": glimpse.is_some_and(|it| it.doing.is_busy() && it.lasted >= STUCK_AFTER),
    }))
}
