//! A byte stream over one queue pair, between two osd-net peers.
//!
//! Small pieces are coalesced into SENDs. A large buffer is exposed through a memory window and
//! advertised in its place in the stream, and the receiver pulls it with an RDMA READ.

mod conduit;
mod credits;
mod endpoint;
mod inbound;
mod outbound;

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use osd_net_msgr::Error;
use osd_net_msgr::driver::{Channel, Pool, Watchpost};
use osd_net_msgr::wire::Outgoing;

pub(crate) use self::conduit::{Conduit, Holdings, Needs};
use self::credits::{Credits, Stamp};
pub(crate) use self::endpoint::Unconnected;
use self::inbound::Inbound;
use crate::device::{News, Stat};
use crate::memory::Span;
use crate::verbs::{Advert, Arrival, Done};

/// How many adverts a sender may have out, and so how many windows a pair has.
pub(crate) const WINDOWS: usize = 8;

const ADVERT_LEN: usize = 16;

/// Data leaves this much of the send queue free, so that credits can always be returned.
const RESERVED_ROOM: usize = 1;

/// What the peer can take.
struct PeerLimits {
    slot_len: usize,
    /// 0 if it can't pull.
    piece_len: usize,
}

struct CreditChannel {
    conduit: Conduit,
    peer: PeerLimits,
    credits: Credits,
    inbound: Inbound,
    /// Windows that the peer has read, and that are not yet invalidated.
    to_revoke: usize,
    news: News,
    finishing: bool,
    failure: Option<Error>,
}

impl CreditChannel {
    fn new(conduit: Conduit, peer: PeerLimits) -> Self {
        Self {
            conduit,
            peer,
            credits: Credits::new(),
            inbound: Inbound::default(),
            to_revoke: 0,
            news: News::default(),
            finishing: false,
            failure: None,
        }
    }

    /// Takes in what the polling thread has left. A failure is for good.
    fn catch_up(&mut self, cx: &Context<'_>) -> Result<(), Error> {
        if self.failure.is_none() {
            let mut news = std::mem::take(&mut self.news);
            self.conduit.inlet.collect(&mut news, cx.waker());
            self.failure = self.take_news(&mut news).err();
            self.news = news;
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn take_news(&mut self, news: &mut News) -> Result<(), Error> {
        for done in news.done.drain(..) {
            match done {
                Done::Arrived(arrival) => self.take_arrival(arrival)?,
                Done::Finished(receipt) => {
                    let Holdings { pair, device, .. } = &mut *self.conduit;
                    for buffer in pair.finish(&receipt) {
                        self.inbound.finish_pull(buffer, device);
                        self.credits.pulled();
                    }
                }
                Done::Failed { failure, .. } => return Err(self.conduit.fault(failure)),
            }
        }
        if std::mem::take(&mut news.recall) {
            self.credits.recall();
        }
        news.failure.take().map_or(Ok(()), |reason| Err(self.conduit.fault(reason)))
    }

    fn take_arrival(&mut self, arrival: Arrival) -> Result<(), Error> {
        let violation = |what: &str| Error::Protocol(format!("over RDMA, {what}"));
        let stamp =
            Stamp::unpack(arrival.immediate.ok_or_else(|| violation("a SEND has no stamp"))?);
        let counted = self.credits.arrived(stamp, &mut self.conduit.lease);
        counted.map_err(|_| violation("the peer used a credit that it did not have"))?;
        if stamp.surrendered > 0 {
            self.conduit.device.stats.add(Stat::CreditsRecalled, stamp.surrendered.into());
        }
        self.to_revoke += usize::from(stamp.pulled);
        if self.to_revoke > self.conduit.pair.bound_windows() {
            return Err(violation("the peer claims to have read what was not advertised"));
        }
        if !stamp.control {
            let allowed = WINDOWS.saturating_sub(self.credits.untold_pulls());
            self.inbound
                .push(arrival, stamp, allowed, self.conduit.device.piece_len)
                .map_err(violation)?;
        }
        self.inbound.ended |= stamp.end;
        Ok(())
    }

    /// Posts all that can be posted now, as one chain.
    fn post(&mut self, cx: &Context<'_>, out: &mut Outgoing) -> Result<(), Error> {
        let revoked = self.to_revoke.min(self.conduit.pair.room().saturating_sub(RESERVED_ROOM));
        self.conduit.pair.revoke(revoked);
        self.to_revoke -= revoked;
        if revoked > 0 {
            self.conduit.device.stats.add(Stat::WindowInvalidations, revoked);
        }
        self.inbound.start_pulls(&mut self.conduit, cx.waker());
        self.send_data(cx.waker(), out);
        if self.conduit.pair.room() > 0
            && let Some(stamp) = self.credits.stamp_control(&self.conduit.lease)
        {
            self.conduit.pair.send(None, Some(stamp.pack()));
            self.conduit.device.stats.add(Stat::ControlSends, 1);
        }
        self.conduit.ring()
    }
}

impl Channel for CreditChannel {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        most: usize,
    ) -> Poll<Result<Bytes, Error>> {
        self.catch_up(cx)?;
        self.inbound.room = most;
        self.inbound.poll_read(wanted, &mut self.credits, &mut self.conduit)
    }

    fn has_input(&self) -> bool {
        self.inbound.has_input()
    }

    fn footprint(&self) -> usize {
        self.inbound.footprint()
    }

    fn unshare(&mut self) {
        self.inbound.buffer.unshare();
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut Outgoing) -> Poll<Result<(), Error>> {
        self.catch_up(cx)?;
        self.post(cx, out)?;
        // This may have taken in news that the reader has not seen, and that won't wake it again.
        if self.inbound.has_unseen() {
            cx.waker().wake_by_ref();
        }
        if out.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if !std::mem::replace(&mut self.finishing, true) {
            self.credits.end();
        }
        let _ = self.poll_write(cx, &mut Outgoing::default())?;
        if self.credits.is_end_due() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn watchpost(&self) -> Arc<dyn Watchpost> {
        self.conduit.device.clone()
    }

    fn pool(&self) -> Option<Arc<dyn Pool>> {
        Some(self.conduit.device.bulk.clone())
    }
}

fn encode_advert(advert: Advert) -> [u8; ADVERT_LEN] {
    let Advert { span: Span { addr, len }, key } = advert;
    (u128::from(addr) | u128::from(len) << 64 | u128::from(key) << 96).to_le_bytes()
}

fn decode_advert(bytes: [u8; ADVERT_LEN]) -> Advert {
    let bits = u128::from_le_bytes(bytes);
    Advert { span: Span { addr: bits as u64, len: (bits >> 64) as u32 }, key: (bits >> 96) as u32 }
}
