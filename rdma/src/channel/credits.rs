//! Flow control, with no verbs in it. Every SEND needs a credit: a receive buffer that the peer
//! has promised. Credits and notices ride in the SEND's 32 immediate bits.
//!
//! Data credits come back when the reader has taken the data. Control credits come back at once,
//! so a reader that has paused never holds up a grant or a notice.

use crate::device::{BASE_SLOTS, Lease};

/// The last of the three is kept for a message that returns some, so the two sides can't both
/// run out. And a return is sent for its own sake only for two, so returns don't go on for ever.
const CONTROL_CREDITS: u8 = BASE_SLOTS as u8 - 1;

/// The immediate data of a SEND.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// It has no data, and uses a control credit.
    pub control: bool,
    /// Its data ends with an advert.
    pub advert: bool,
    /// It used the sender's last data credit.
    pub hungry: bool,
    /// The sender wants back the credits that the receiver is not using.
    pub recall: bool,
    /// No more data will follow.
    pub end: bool,
    /// Control credits returned.
    pub returned: u8,
    /// Data credits granted.
    pub granted: u8,
    /// Data credits given up unused.
    pub surrendered: u8,
    /// Adverts that have been read, oldest first.
    pub pulled: u8,
}

impl Stamp {
    pub fn pack(self) -> u32 {
        let flags = [self.control, self.advert, self.hungry, self.recall, self.end];
        let low =
            flags.into_iter().rev().fold(self.returned, |bits, flag| bits << 1 | u8::from(flag));
        u32::from_le_bytes([low, self.granted, self.surrendered, self.pulled])
    }

    pub fn unpack(bits: u32) -> Self {
        let [low, granted, surrendered, pulled] = bits.to_le_bytes();
        let [control, advert, hungry, recall, end] = [0, 1, 2, 3, 4].map(|bit| low >> bit & 1 != 0);
        let returned = low >> 5 & 3;
        Self { control, advert, hungry, recall, end, returned, granted, surrendered, pulled }
    }
}

/// The peer used or returned a credit that it did not have.
#[derive(Debug)]
pub struct Overrun;

/// One side's view of a channel's credits.
pub struct Credits {
    data: u8,
    control: u8,
    /// What the peer has, or has used on SENDs that are still on their way.
    peer_data: u8,
    peer_control: u8,
    /// What the next SEND will tell.
    due: Stamp,
    /// Whether data has arrived since the last call for a recall.
    peer_is_busy: bool,
}

impl Credits {
    pub fn new() -> Self {
        Self {
            data: 1,
            control: CONTROL_CREDITS,
            peer_data: 1,
            peer_control: CONTROL_CREDITS,
            due: Stamp::default(),
            peer_is_busy: false,
        }
    }

    /// Takes in a SEND. A control message's buffer must be posted again before the next stamp.
    pub fn arrived(&mut self, stamp: Stamp, lease: &mut Lease) -> Result<(), Overrun> {
        if stamp.control {
            self.peer_control = self.peer_control.checked_sub(1).ok_or(Overrun)?;
            self.due.returned += 1;
        } else {
            self.peer_data = self.peer_data.checked_sub(1).ok_or(Overrun)?;
            self.peer_is_busy = true;
        }
        self.data = self.data.checked_add(stamp.granted).ok_or(Overrun)?;
        self.control += stamp.returned;
        if self.control > CONTROL_CREDITS || usize::from(stamp.surrendered) >= lease.window() {
            return Err(Overrun);
        }
        if stamp.surrendered > 0 {
            self.peer_data = self.peer_data.checked_sub(stamp.surrendered).ok_or(Overrun)?;
            lease.shrink(stamp.surrendered.into());
        }
        if stamp.recall && self.due.surrendered == 0 {
            self.due.surrendered = self.data.saturating_sub(1);
            self.data -= self.due.surrendered;
        }
        Ok(())
    }

    /// A data SEND's buffer has been posted again. Says whether its sender wanted more credits
    /// than other peers have left for it.
    pub fn consumed(&mut self, stamp: Stamp, lease: &mut Lease) -> bool {
        if lease.is_over_share() {
            lease.shrink(1);
            return false;
        }
        let (gain, crowded) = if stamp.hungry { lease.grow() } else { (0, false) };
        self.due.granted += 1 + gain as u8;
        crowded
    }

    /// Asks for the peer's spare credits, if it has sent nothing since the last call.
    pub fn recall(&mut self) {
        self.due.recall |= !std::mem::take(&mut self.peer_is_busy) && self.peer_data > 1;
    }

    pub fn pulled(&mut self) {
        self.due.pulled += 1;
    }

    /// How many adverts have been read that the peer has not been told of.
    pub fn untold_pulls(&self) -> usize {
        self.due.pulled.into()
    }

    pub fn end(&mut self) {
        self.due.end = true;
    }

    pub fn is_end_due(&self) -> bool {
        self.due.end
    }

    pub fn can_send_data(&self) -> bool {
        self.data > 0
    }

    /// The stamp for a data SEND, which [`can_send_data`](Self::can_send_data) must allow.
    pub fn stamp_data(&mut self, advert: bool) -> Stamp {
        self.data -= 1;
        Stamp { advert, hungry: self.data == 0, ..self.tell() }
    }

    /// The stamp for a control message, if something can't wait for data to carry it.
    pub fn stamp_control(&mut self, lease: &Lease) -> Option<Stamp> {
        let Stamp { recall, end, returned, granted, surrendered, pulled, .. } = self.due;
        let (left, granted, window) =
            (usize::from(self.peer_data), usize::from(granted), lease.window());
        let running_low = granted > 0 && (left == 0 || left * 2 < window && granted * 4 >= window);
        let urgent = running_low || recall || end || returned >= 2 || surrendered > 0 || pulled > 0;
        let allowed = self.control >= 2 || self.control == 1 && returned > 0;
        (urgent && allowed).then(|| {
            self.control -= 1;
            Stamp { control: true, ..self.tell() }
        })
    }

    fn tell(&mut self) -> Stamp {
        self.peer_data += self.due.granted;
        self.peer_control += self.due.returned;
        std::mem::take(&mut self.due)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::device::Lender;

    struct Side {
        credits: Credits,
        lease: Lease,
        to_send: usize,
        on_the_way: VecDeque<u32>,
        unread: VecDeque<Stamp>,
        read: usize,
    }

    impl Side {
        /// Takes one step if it can. A stamp crosses as its bits.
        fn step(&mut self, peer: &mut Side, choice: u8) -> bool {
            let sent = match choice {
                0 if self.to_send > 0 && self.credits.can_send_data() => {
                    self.to_send -= 1;
                    Some(self.credits.stamp_data(false))
                }
                1 => self.credits.stamp_control(&self.lease),
                2 => {
                    let Some(stamp) = self.on_the_way.pop_front().map(Stamp::unpack) else {
                        return false;
                    };
                    self.credits.arrived(stamp, &mut self.lease).unwrap();
                    self.unread.extend((!stamp.control).then_some(stamp));
                    return true;
                }
                3 => {
                    let Some(stamp) = self.unread.pop_front() else { return false };
                    self.credits.consumed(stamp, &mut self.lease);
                    self.read += 1;
                    return true;
                }
                _ => None,
            };
            peer.on_the_way.extend(sent.map(Stamp::pack));
            let buffers_used = peer.on_the_way.len() + peer.unread.len();
            assert!(buffers_used < peer.lease.window() + BASE_SLOTS);
            sent.is_some()
        }
    }

    #[test]
    fn any_interleaving_delivers_everything_within_its_buffers_and_then_falls_silent() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let lender = Lender::new(rng.usize(2 * BASE_SLOTS..400));
            let counts = [rng.usize(..200), rng.usize(..200)];
            let [mut a, mut b] = counts.map(|to_send| Side {
                credits: Credits::new(),
                lease: lender.lease().unwrap(),
                to_send,
                on_the_way: VecDeque::new(),
                unread: VecDeque::new(),
                read: 0,
            });
            for _ in 0..rng.usize(..3000) {
                let (side, peer) = if rng.bool() { (&mut a, &mut b) } else { (&mut b, &mut a) };
                side.step(peer, rng.u8(..4));
                if rng.u8(..20) == 0 {
                    side.credits.recall();
                }
            }
            let mut rounds = 0;
            while (0..4).fold(false, |any, it| any | a.step(&mut b, it) | b.step(&mut a, it)) {
                rounds += 1;
                assert!(rounds < 5000, "seed {seed} never falls silent");
            }
            assert_eq!([b.read, a.read], counts, "seed {seed}");
        }
    }

    #[test]
    fn a_send_without_a_credit_is_an_overrun() {
        let (mut credits, mut lease) = (Credits::new(), Lender::new(8).lease().unwrap());
        assert!(credits.arrived(Stamp::default(), &mut lease).is_ok());
        assert!(credits.arrived(Stamp::default(), &mut lease).is_err());
    }
}
