//! Divides a link among more sockets than TCP can divide it among.
//!
//! Each TCP socket keeps a few packets in flight, however full the link is. Hundreds of them overflow its queue all
//! the time. The unlucky ones then back off for minutes, and Linux ends a connection whose packets its own host has
//! dropped for 8 s. So the sockets that lose many packets are paced, each at an equal share of what they all deliver.

use std::time::{Duration, Instant};

/// TCP copes with fewer sockets than this by itself.
const MIN_MEMBERS: usize = 32;

/// The members' rate is measured over this long.
const WINDOW: Duration = Duration::from_secs(1);

/// The shares leave this fraction of the link free, so that its queue drains.
const SPARE_FRACTION: u64 = 16;

/// The shares grow by this fraction after each window in which the link has not overflowed, and decline by at
/// most the second after any other.
const GROWTH_FRACTION: u64 = 16;
const DECLINE_FRACTION: u64 = 8;

/// A share is at least this many bytes a second, which limits the pause after the kernel's largest packet to 16 s.
const MIN_SHARE: u64 = 4 << 10;

/// A link overflows if it loses this many packets, and those are about an eighth of all.
const MIN_LOSSES: u64 = 4;
const BYTES_PER_LOSS: u64 = 12_000;

/// A socket leaves after this long, to find out whether its path has become faster.
const TERM: Duration = Duration::from_secs(30);

/// What a socket has sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sent {
    /// The bytes that have left the host.
    pub bytes: u64,
    /// The packets that were lost, on the network or in this host's own queue.
    pub losses: u64,
}

impl Sent {
    /// Returns what has been sent since the earlier counts.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(earlier.bytes),
            losses: self.losses.saturating_sub(earlier.losses),
        }
    }

    fn shows_overflow(self) -> bool {
        self.losses >= MIN_LOSSES && self.losses * BYTES_PER_LOSS >= self.bytes
    }
}

/// The rate of the link that a process's lossy sockets are taken to share.
#[derive(Default)]
pub struct Crowd {
    /// When the current window began, and what the members have sent in it.
    window: Option<(Instant, Sent)>,
    /// The link's bytes a second, or 0 if that is not known.
    rate: u64,
}

impl Crowd {
    /// Records what one of `members` sockets has sent since its last check. Returns the bytes a second that it
    /// may send, or `None` if it needs no pacing.
    pub fn share(&mut self, members: usize, sent: Sent, now: Instant) -> Option<u64> {
        let (began, sum) = self.window.get_or_insert((now, Sent::default()));
        *sum = Sent { bytes: sum.bytes + sent.bytes, losses: sum.losses + sent.losses };
        let elapsed = now.saturating_duration_since(*began);
        if elapsed >= WINDOW {
            let measured = (sum.bytes as f64 / elapsed.as_secs_f64()) as u64;
            self.rate = match sum.shows_overflow() {
                // Members report several times in each window, so a long one means that the last crowd has gone.
                _ if elapsed >= 2 * WINDOW => 0,
                _ if members < MIN_MEMBERS => measured,
                // One burst can overflow a link that was idle for the rest of the window.
                true => measured.max(self.rate - self.rate / DECLINE_FRACTION),
                false if measured < self.rate / 2 => self.rate,
                // The link may have had room for more.
                false => measured.max(self.rate + self.rate / GROWTH_FRACTION),
            };
            self.window = Some((now, Sent::default()));
        }
        let total = self.rate - self.rate / SPARE_FRACTION;
        (members >= MIN_MEMBERS && total > 0).then(|| (total / members as u64).max(MIN_SHARE))
    }
}

/// Decides whether one socket belongs to the [`Crowd`].
#[derive(Default)]
pub struct Candidate {
    /// The counts from which losses are judged.
    start: Sent,
    joined_at: Option<Instant>,
}

impl Candidate {
    /// Records one check, and returns whether the socket is a member. It is backlogged if it has bytes that its
    /// peer has room for.
    pub fn is_member(&mut self, sent: Sent, is_backlogged: bool, now: Instant) -> bool {
        let has_served = self.joined_at.is_some_and(|at| now.saturating_duration_since(at) > TERM);
        if !is_backlogged || has_served {
            *self = Self { start: sent, joined_at: None };
        }
        if sent.since(self.start).shows_overflow() {
            self.joined_at.get_or_insert(now);
        }
        self.joined_at.is_some()
    }
}
