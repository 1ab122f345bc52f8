//! The table of layers. A new top-level folder or file needs a place in it.

/// The rules for one crate.
pub(crate) struct Rules {
    /// The crate's folder in the workspace.
    pub(crate) folder: &'static str,
    /// The top-level modules, in order. Each may use only those before it, and `lib.rs` comes after
    /// all of them.
    pub(crate) layers: &'static [&'static str],
    /// The layers that the simulator runs, which must have no I/O, clock, lock or thread.
    pub(crate) pure: &'static [&'static str],
}

#[rustfmt::skip]
pub(crate) const CRATES: &[Rules] = &[
    Rules {
        folder: "msgr",
        layers: &["types", "perf", "wire", "auth", "proto", "transport", "runtime", "messenger"],
        pure: &["proto"],
    },
    Rules {
        folder: "rdma",
        layers: &["memory", "verbs", "device", "transport", "dispatcher", "stack"],
        pure: &[],
    },
    Rules {
        folder: "osd-net",
        layers: &[
            "config", "crush", "messages", "perf", "network", "pgs", "monitor", "membership",
            "heartbeat", "peers", "handle", "clients", "admin", "doctor", "node",
            // These modules give items of the other layers their released paths.
            "cluster", "osd", "testing",
        ],
        pure: &[],
    },
    Rules {
        folder: "tools",
        layers: &["table", "output", "logging", "cli", "probe", "daemon", "ctl", "bench"],
        pure: &[],
    },
];
