//! The rules that an OSD applies to its clients, and the library's client, in the test kit. `tests/mutations` breaks each of them on
//! purpose, and this suite must then fail.

mod client;
mod fencing;
mod fullness;
mod kit;
mod maps;
mod new_primaries;
mod panics;
mod peers;
mod pg_events;
mod pgs;
mod raw_client;
mod resends;
mod store;

use std::ops::Range;

use osd_net_msgr::clock;
use tracing::Level;
use tracing_subscriber::fmt::format::Writer;

/// Returns the seeds of a test with random faults. `RULES_SEEDS` sets their number, and `RULES_TRACE` names the one to run with its log.
fn seeds() -> Range<u64> {
    let number = |name| std::env::var(name).ok().map(|it| it.parse().unwrap());
    let Some(seed) = number("RULES_TRACE") else { return 0..number("RULES_SEEDS").unwrap_or(100) };
    let virtual_time: fn(&mut Writer<'_>) -> _ = |out| write!(out, "{:?}", clock::uptime());
    let _ =
        tracing_subscriber::fmt().with_max_level(Level::DEBUG).with_timer(virtual_time).try_init();
    seed..seed + 1
}
