//! A queue pair that owns the memory of its requests and windows.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::{AddressHandle, QueuePair, Receipt, Request, RequestId, Route, Work};
use crate::memory::{Buffer, Span};

/// One request in so many asks for a completion, which stands for all before it.
const SIGNAL_EVERY: usize = 16;

/// Where a peer can read one payload, and with which key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advert {
    pub span: Span,
    pub key: u32,
}

/// Requests are gathered into a chain, and [`ring`](Self::ring) posts it.
pub struct Pair {
    // First, so that it is destroyed before any memory that it may use is let go.
    raw: Box<dyn QueuePair>,
    depth: usize,
    chain: Vec<Request>,
    /// What each unfinished request holds, the chain's included. The first is number `finished`.
    holds: VecDeque<Hold>,
    finished: u64,
    unsignalled: usize,
    /// Bound windows, oldest first, each with the bytes behind it.
    bound: VecDeque<(Window, Bytes)>,
    unbound: Vec<Window>,
    /// The slots of its own receive queue, and whether each is posted.
    slots: Vec<(Buffer, bool)>,
}

#[derive(Clone, Copy)]
struct Window {
    index: usize,
    key: u32,
}

#[expect(dead_code, reason = "memory is held only to be dropped at the right time")]
enum Hold {
    Nothing,
    /// Needed only until the request is posted.
    Inline(Buffer),
    Sent(Buffer),
    SentTo(Buffer, Arc<dyn AddressHandle>),
    ReadInto(Buffer),
    Revoked(Bytes),
}

impl Pair {
    /// `raw` must have room for `depth` requests and one more, for [`drain`](Self::drain).
    /// `slots` are posted to its own receive queue.
    pub fn new(raw: Box<dyn QueuePair>, depth: usize, slots: Vec<Buffer>) -> io::Result<Self> {
        let windows = raw.window_keys().into_iter().enumerate();
        let mut pair = Self {
            unbound: windows.map(|(index, key)| Window { index, key }).collect(),
            raw,
            depth,
            chain: Vec::new(),
            holds: VecDeque::new(),
            finished: 0,
            unsignalled: 0,
            bound: VecDeque::new(),
            slots: slots.into_iter().map(|buffer| (buffer, false)).collect(),
        };
        (0..pair.slots.len()).try_for_each(|slot| pair.post_slot(slot))?;
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        self.raw.number()
    }

    pub fn connect(&mut self, route: &Route) -> io::Result<()> {
        self.raw.connect(route)
    }

    /// How many more requests fit. This has nothing to do with the peer's credits.
    pub fn room(&self) -> usize {
        self.depth.saturating_sub(self.holds.len())
    }

    pub fn has_unbound_window(&self) -> bool {
        !self.unbound.is_empty()
    }

    pub fn bound_windows(&self) -> usize {
        self.bound.len()
    }

    pub fn send(&mut self, buffer: Option<Buffer>, immediate: Option<u32>) {
        let span = buffer.as_ref().map_or(Span::default(), Buffer::span);
        let inline = span.len as usize <= self.raw.inline_limit();
        let hold = buffer.map_or(Hold::Nothing, if inline { Hold::Inline } else { Hold::Sent });
        self.push(Work::Send { span, immediate, inline }, hold);
    }

    /// Sends a datagram to the queue pair `pair` at `address`.
    pub fn send_to(&mut self, address: Arc<dyn AddressHandle>, pair: u32, buffer: Buffer) {
        let work = Work::SendTo { span: buffer.span(), address: address.id(), pair };
        self.push(work, Hold::SentTo(buffer, address));
        self.signal();
    }

    /// Reads the peer's bytes. [`finish`](Self::finish) gives the buffer back.
    pub fn read(&mut self, into: Buffer, advert: Advert) {
        let work = Work::Read { into: into.span(), from: advert.span.addr, key: advert.key };
        self.push(work, Hold::ReadInto(into));
        self.signal();
    }

    /// Lets the peer read `bytes`, and nothing else, until they are revoked.
    pub fn expose(&mut self, bytes: Bytes) -> Option<Advert> {
        let Window { index, key } = self.unbound.pop()?;
        let (key, span) = (key & !0xff | key.wrapping_add(1) & 0xff, Span::of(&bytes));
        self.push(Work::Bind { window: index, key, span }, Hold::Nothing);
        self.bound.push_back((Window { index, key }, bytes));
        Some(Advert { span, key })
    }

    /// Invalidates the `count` oldest windows. Their bytes are let go when the last is done.
    pub fn revoke(&mut self, count: usize) {
        for _ in 0..count {
            let Some((window, bytes)) = self.bound.pop_front() else { break };
            self.push(Work::Invalidate { key: window.key }, Hold::Revoked(bytes));
            // The queue works in order, so a later bind comes after this.
            self.unbound.push(window);
        }
        if count > 0 {
            self.signal();
        }
    }

    /// Asks for a completion for the last request of the chain.
    pub fn signal(&mut self) {
        if let Some(request) = self.chain.last_mut() {
            let serial = self.finished + self.holds.len() as u64 - 1;
            request.id = RequestId::Send { serial, signalled: true }.pack();
            request.signalled = true;
            self.unsignalled = 0;
        }
    }

    fn push(&mut self, work: Work, hold: Hold) {
        let id =
            RequestId::Send { serial: self.finished + self.holds.len() as u64, signalled: false };
        self.chain.push(Request { id: id.pack(), signalled: false, work });
        self.holds.push_back(hold);
        self.unsignalled += 1;
    }

    /// Posts the chain. Says whether there was one.
    pub fn ring(&mut self) -> io::Result<bool> {
        if self.chain.is_empty() {
            return Ok(false);
        }
        // A queue that is half full of unsignalled requests might never be heard from again.
        if self.unsignalled >= SIGNAL_EVERY.min(self.depth / 2) {
            self.signal();
        }
        // SAFETY: `holds` and `bound` own every span until a receipt shows its request finished,
        // or until `raw` is gone. `Bytes` are never written.
        let posted = unsafe { self.raw.post(&self.chain) };
        for hold in self.holds.iter_mut().rev().take(self.chain.len()) {
            if matches!(hold, Hold::Inline(_)) {
                *hold = Hold::Nothing;
            }
        }
        self.chain.clear();
        posted.map(|()| true)
    }

    /// Lets go of all that finished with this receipt, and gives the buffers of its READs.
    pub fn finish(&mut self, receipt: &Receipt) -> impl Iterator<Item = Buffer> + use<'_> {
        let posted = (self.holds.len() - self.chain.len()) as u64;
        let count = match receipt.id {
            RequestId::Send { serial, .. } if receipt.pair == self.number() => {
                (serial + 1).saturating_sub(self.finished).min(posted)
            }
            _ => 0,
        };
        self.finished += count;
        self.holds.drain(..count as usize).filter_map(|hold| match hold {
            Hold::ReadInto(buffer) => Some(buffer),
            _ => None,
        })
    }

    /// What arrived, if this receipt is for its own receive queue.
    pub fn arrived(&mut self, receipt: &Receipt) -> Option<&[u8]> {
        let RequestId::Own(slot) = receipt.id else { return None };
        let ours = receipt.pair == self.number();
        let (buffer, posted) = self.slots.get_mut(slot as usize).filter(|_| ours)?;
        *posted = false;
        buffer.get(..receipt.len)
    }

    /// Posts the slot of a receipt again, once [`arrived`](Self::arrived) has shown it.
    pub fn repost(&mut self, receipt: Receipt) -> io::Result<()> {
        match receipt.id {
            RequestId::Own(slot) => self.post_slot(slot as usize),
            _ => Ok(()),
        }
    }

    fn post_slot(&mut self, slot: usize) -> io::Result<()> {
        let Some((buffer, posted @ false)) = self.slots.get_mut(slot) else { return Ok(()) };
        *posted = true;
        // SAFETY: the slot is read next by `arrived`, which needs this request's receipt.
        unsafe { self.raw.post_receive(RequestId::Own(slot as u32).pack(), buffer.span()) }
    }

    /// Puts it in the error state, where every request completes as flushed.
    pub fn fail(&mut self) -> io::Result<()> {
        self.raw.fail()
    }

    /// Posts a marker, whose completion comes after all others. Then it [`is_idle`](Self::is_idle).
    pub fn drain(&mut self) -> io::Result<()> {
        self.send(None, None);
        self.signal();
        self.ring().map(drop)
    }

    pub fn is_idle(&self) -> bool {
        self.holds.is_empty()
    }
}
