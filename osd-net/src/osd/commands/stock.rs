//! The commands of Ceph's OSD that concern parts which this one does not have.
//!
//! Runbooks send them to `osd.*`, and stop at the first error. So each says that it has no effect here, and succeeds.
//! An embedder that has such a part registers the command again.

use crate::AdminSocket;
use crate::process::admin::no_effect;

/// The first words of those commands. The ones that damage or stop an OSD on purpose are left out.
const COMMANDS: [&str; 40] = [
    "bench",
    "bluefs",
    "bluestore",
    "cache drop",
    "cache status",
    "calc_objectstore_db_histogram",
    "clear_shards_repaired",
    "cluster_log",
    "compact",
    "config help",
    "cpu_profiler",
    "dump_blocklist",
    "dump_mempools",
    "dump_objectstore_kv_stats",
    "dump_op_pq_state",
    "dump_osd_pg_stats",
    "dump_pg_recovery_stats",
    "dump_pgstate_history",
    "dump_pool_statfs",
    "dump_recovery_reservations",
    "dump_scrub_reservations",
    "dump_scrubs",
    "dump_watchers",
    "flush_journal",
    "flush_store_cache",
    "get_latest_osdmap",
    "get_mapped_pools",
    "git_version",
    "heap",
    "list_devices",
    "log dump",
    "log flush",
    "log reopen",
    "objecter_requests",
    "reset_pg_recovery_stats",
    "rotate-stored-key",
    "scrub_purged_snaps",
    "send_beacon",
    "smart",
    "trim stale osdmaps",
];

pub(in crate::osd) fn register_stock_commands(admin: &AdminSocket) {
    for name in COMMANDS {
        admin.register(&format!("{name} [words...]"), "", move |_| {
            Ok(no_effect(format!("`{name}` has no effect here: this OSD is built on osd-net")))
        });
    }
}
