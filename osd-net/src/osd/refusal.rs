//! Every reason why an OSD does not run a request or drops a connection. Each has a counter and a log line.

use std::sync::atomic::{AtomicU64, Ordering};

use tracing::Level;

use crate::process::perf::{Reading, Section, SectionSource, Value};
use crate::rados::Errno;
use crate::{Connection, LogLimit};

/// What a client gets for a request that is not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Response {
    /// The request fails with this error.
    Fail(Errno),
    /// There is no answer. The client sends the request again when a new map calls for that.
    AwaitMap,
    /// There is no answer. Since the reason may pass without a new map, the client's connection is also
    /// dropped when this OSD's PGs change.
    AwaitPgs,
    /// There is no answer. Something else is certain to drop the connection.
    Nothing,
    /// The connection is dropped, so the client sends all its requests again, in order.
    Disconnect,
}

struct Description {
    counter: &'static str,
    /// A fault that an operator must mend is a warning. The ordinary life of a cluster is not.
    level: Level,
    response: Response,
    text: &'static str,
}

macro_rules! refusals {
    ($($name:ident: $counter:literal, $level:ident, $response:expr, $text:literal;)+) => {
        /// The reason why a request is not run, or why a connection is dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Refusal {
            $(#[doc = $text] $name,)+
        }

        const DESCRIPTIONS: &[Description] = {
            use Response::*;
            &[$(Description { counter: $counter, level: Level::$level, response: $response, text: $text },)+]
        };
    };
}

refusals! {
    Malformed: "malformed", WARN, Disconnect, "A message cannot be decoded.";
    Oversized: "oversized", WARN, Fail(Errno::MESSAGE_TOO_LONG), "A request is too large: raise ms_max_message_size.";
    ReplyTooLarge: "reply_too_large", WARN, Fail(Errno::TOO_LARGE), "A reply is too large: raise ms_max_message_size.";
    Invalid: "invalid", INFO, Fail(Errno::INVALID), "A request has no object's name, or operations that do not go together.";
    NameTooLong: "name_too_long", INFO, Fail(Errno::NAME_TOO_LONG), "A name is over osd_max_object_name_len or osd_max_object_namespace_len.";
    WriteTooLarge: "write_too_large", INFO, Fail(Errno::MESSAGE_TOO_LONG), "A write is over osd_max_write_size.";
    TooManyKeys: "too_many_keys", WARN, Fail(Errno::MESSAGE_TOO_LONG), "A request has over 1,048,576 omap keys: split it.";
    UnknownMethod: "unknown_method", INFO, Fail(Errno::NOT_SUPPORTED), "A request calls a method of an object class that this OSD lacks.";
    NoSnapshots: "no_snapshots", WARN, Fail(Errno::NOT_SUPPORTED), "A request needs snapshots, which this OSD does not support.";
    NoCephFs: "no_cephfs", WARN, AwaitPgs, "A request is of CephFS, which this OSD does not support.";

    NotPermitted: "not_permitted", INFO, Fail(Errno::NOT_PERMITTED), "The client's capabilities do not allow a request.";
    LocalTicket: "local_ticket", WARN, Fail(Errno::NOT_PERMITTED), "The client's ticket is not from a monitor.";
    Blocklisted: "blocklisted", INFO, Fail(Errno::BLOCKLISTED), "The client is on the blocklist.";
    NotAnOsd: "not_an_osd", WARN, Disconnect, "The peer is no OSD, and must use the public address instead.";
    WrongAddress: "wrong_address", WARN, Disconnect, "The OSD claims the cluster address of another: check its options.";

    NoPool: "no_pool", INFO, Fail(Errno::NO_ENTRY), "The pool does not exist.";
    PoolFails: "pool_eio", INFO, Fail(Errno::IO), "The pool has the flag eio.";
    OldMap: "old_map", INFO, AwaitPgs, "The PG has split or moved since the client's map.";
    NotPrimary: "not_primary", INFO, AwaitPgs, "This OSD is not the PG's primary.";
    ReplicaRead: "replica_read", INFO, Fail(Errno::TRY_AGAIN), "A read must go to the primary, since a replica's copy may be old.";
    PgNotServed: "pg_not_served", INFO, AwaitPgs, "The PG is not served, and the command `pgs` says why.";
    PgsChanged: "pgs_changed", INFO, Disconnect, "The PGs have changed, so the client must send its waiting requests again.";

    Full: "full", INFO, AwaitMap, "A write must wait until its pool has room.";
    NoSpace: "no_space", INFO, Fail(Errno::NO_SPACE), "A write that will not wait has found its pool full.";
    OverQuota: "over_quota", INFO, Fail(Errno::OVER_QUOTA), "A write that will not wait has found its pool at its quota.";
    Held: "held", INFO, Nothing, "A write must wait, because it or an earlier one has not fit into the store.";
    HoldEnded: "hold_ended", INFO, Disconnect, "The client must send the writes again that have waited for room.";
    TooManyHeld: "too_many_held", WARN, Disconnect, "Too many of the client's writes wait for room.";

    NotBooted: "not_booted", INFO, Disconnect, "The OSD has not booted, so the client was looking for an earlier process on this port.";
    SeenDown: "seen_down", INFO, Disconnect, "A peer has seen this OSD down, so its PGs may be another's.";
    Stopped: "stopped", INFO, Disconnect, "The OSD has stopped after a panic.";
    MapUnknown: "map_unknown", INFO, Disconnect, "The client cannot decode our maps, and must ask the monitors for the newest.";
    MapTimeout: "map_timeout", WARN, Disconnect, "The client's OSD map has not arrived here in 30 s: check the path to the monitors.";
    MapBacklog: "map_backlog", WARN, Disconnect, "Too many requests wait for an OSD map: check the path to the monitors.";
    PeeringBacklog: "peering_backlog", WARN, Disconnect, "Too many messages of peering wait for an OSD map.";

    Stale: "stale", INFO, Nothing, "A message about a PG is from before the PG's interval, or from before one of the two OSDs was down.";
    FalseEpoch: "false_epoch", WARN, Nothing, "A message about a PG names an OSD map that the monitors do not have.";
    WrongSender: "wrong_sender", WARN, Nothing, "A message about a PG is of a type that such a daemon does not send to an OSD.";

    Disconnected: "disconnected", INFO, Nothing, "The client's connection has ended while a request was queued.";
    Void: "void", INFO, Disconnect, "A request was void for a while, so later ones must not overtake it.";
    Discarded: "discarded", INFO, AwaitPgs, "The service has discarded a request.";
    Unanswered: "unanswered", WARN, Disconnect, "The service has dropped a request without an answer.";
    Abandoned: "abandoned", INFO, Disconnect, "The attempt of a write that this one has waited for was given up.";
}

impl Refusal {
    pub(crate) fn response(self) -> Response {
        DESCRIPTIONS[self as usize].response
    }
}

/// Counts and logs one OSD's refusals. It is the section `Refusals::osd.N` of the perf counters.
pub(crate) struct Refusals {
    osd: u32,
    /// Each reason has a limit of its own for the log, so that a frequent one hides no other.
    by_reason: [(AtomicU64, LogLimit); DESCRIPTIONS.len()],
}

impl Refusals {
    pub(super) fn new(osd: u32) -> Self {
        Self { osd, by_reason: std::array::from_fn(|_| Default::default()) }
    }

    #[cold]
    pub(super) fn record(&self, refusal: Refusal, peer: &Connection) {
        let (count, log_limit) = &self.by_reason[refusal as usize];
        let Description { counter, level, text, .. } = DESCRIPTIONS[refusal as usize];
        count.fetch_add(1, Ordering::Relaxed);
        if level <= tracing::level_filters::LevelFilter::current()
            && let Some(left_out) = log_limit.admit()
        {
            let name = peer.peer_name().map_or(peer.peer_type().to_string(), |it| it.to_string());
            let line =
                format!("{name} at {} is refused as {counter}. {text}{left_out}", peer.peer_addr());
            if level == Level::WARN { tracing::warn!("{line}") } else { tracing::info!("{line}") }
        }
    }

    /// Drops a connection for this reason, unless it has ended already.
    pub(super) fn disconnect(&self, refusal: Refusal, peer: &Connection) {
        debug_assert_eq!(refusal.response(), Response::Disconnect);
        if !peer.is_closed() {
            self.record(refusal, peer);
        }
        peer.mark_down();
    }

    /// Returns each counter's name and value.
    pub(super) fn counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let counts = self.by_reason.iter().map(|(count, _)| count.load(Ordering::Relaxed));
        DESCRIPTIONS.iter().map(|it| it.counter).zip(counts)
    }
}

impl SectionSource for Refusals {
    fn read_section(&self) -> Section {
        let readings = self.counts().zip(DESCRIPTIONS);
        Section {
            name: format!("Refusals::osd.{}", self.osd),
            metric_prefix: "osd_net_refused",
            labels: vec![("osd", self.osd.to_string())],
            readings: readings
                .map(|((name, count), it)| Reading::new(name, it.text, Value::Total(count)))
                .collect(),
        }
    }
}
