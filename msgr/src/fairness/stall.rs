//! Tells a peer that has stopped from one that is behind a full link.
//!
//! Silence alone cannot. On a full link TCP loses packets and backs off, so a healthy peer may be silent for a
//! minute. But other connections then lose packets too while they move bytes, and a peer that reads has an open
//! window.

use std::time::{Duration, Instant};

use crate::proto::MIN_PROGRESS;

/// The time between two checks of a connection. Checks are counted instead of seconds, so that no peer is blamed
/// for a pause of our own.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A peer may be silent for this long without an excuse. It covers three losses of one packet in a row.
const PATIENCE: Duration = Duration::from_secs(2);
/// It gets this many round trips more, for a link whose queue is long.
const ROUND_TRIPS: u32 = 4;
/// On a congested network it may be silent for this long, which is Linux's longest pause before it sends a
/// packet again.
const CONGESTED_PATIENCE: Duration = Duration::from_secs(120);

/// The network counts as congested for this long after a connection has shown that it is.
const CONGESTION_MEMORY: Duration = Duration::from_secs(30);
/// A connection shows that by a loss in this many bytes, which is 1% of the packets at an MTU of 1,500.
const BYTES_PER_LOSS: u64 = 150_000;

/// A host that drops its own packets leaves no gap that we could see. But many of its connections then pause for this
/// long in the middle of a frame, and go on. The network counts as congested once several have done that in a second.
const PAUSE: Duration = Duration::from_millis(500);
const MIN_RESUMPTIONS: u32 = 4;
/// A peer that goes on sends at least a packet of this size.
const MIN_PACKET: u64 = 1000;

/// What the connections of a process have lately seen of the network.
#[derive(Default)]
pub struct Congestion {
    seen_at: Option<Instant>,
    /// When the latest second with a resumption began, and how many it has had.
    resumptions: Option<(Instant, u32)>,
}

impl Congestion {
    /// Records that between two checks a connection has moved these bytes, and has lost these packets. A host
    /// that has died moves none, and a single loss may have any cause.
    pub fn record(&mut self, bytes: u64, losses: u64, now: Instant) {
        if losses > 1 && (1..=losses * BYTES_PER_LOSS).contains(&bytes) {
            self.seen_at = Some(now);
        }
    }

    /// Records that a peer [has resumed](StallWatch::has_resumed).
    pub fn record_resumption(&mut self, now: Instant) {
        self.resumptions.take_if(|(began, _)| now.saturating_duration_since(*began).as_secs() > 0);
        let (_, count) = self.resumptions.get_or_insert((now, 0));
        *count += 1;
        if *count >= MIN_RESUMPTIONS {
            self.seen_at = Some(now);
        }
    }

    /// Returns whether silence may be the network's fault.
    pub fn is_congested(&self, now: Instant) -> bool {
        self.seen_at.is_some_and(|at| now.saturating_duration_since(at) < CONGESTION_MEMORY)
    }
}

/// One direction of a connection, at one check.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    /// Whether we wait for the peer to move bytes, and it does not wait for us.
    pub is_due: bool,
    /// The bytes that the peer has moved, in all.
    pub moved: u64,
    /// Whether the network may be what keeps the bytes. It is not if the peer's window is shut.
    pub is_excused: bool,
    /// The time of a round trip, or zero if that is not known.
    pub round_trip: Duration,
}

/// Watches a peer's progress in one direction.
#[derive(Default)]
pub struct StallWatch {
    /// The bytes that the peer had moved when its silence began.
    moved: u64,
    /// The bytes that it had moved at the latest check.
    latest: u64,
    silence: Duration,
    /// The latest part of the silence, for which there has been no excuse.
    unexcused: Duration,
}

impl StallWatch {
    /// Returns whether the peer goes on after a pause. Call this before [`has_stopped`](Self::has_stopped).
    pub fn has_resumed(&self, seen: Observation) -> bool {
        self.silence >= PAUSE && seen.moved.saturating_sub(self.latest) >= MIN_PACKET
    }

    /// Records one check, and returns whether the peer has stopped.
    pub fn has_stopped(&mut self, seen: Observation) -> bool {
        if !seen.is_due || seen.moved.saturating_sub(self.moved) >= MIN_PROGRESS as u64 {
            *self = Self { moved: seen.moved, latest: seen.moved, ..Self::default() };
            return false;
        }
        (self.latest, self.silence) = (seen.moved, self.silence + CHECK_INTERVAL);
        self.unexcused =
            if seen.is_excused { Duration::ZERO } else { self.unexcused + CHECK_INTERVAL };
        self.unexcused >= PATIENCE + ROUND_TRIPS * seen.round_trip
            || self.silence > CONGESTED_PATIENCE
    }
}
