//! One datagram queue pair, and the task that hands what it receives to its readers.

use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::device::{DATAGRAM_RECEIVES, DATAGRAM_SENDS, Device, Inlet, News, Stat};
use crate::dispatcher::Site;
use crate::verbs::{AddressHandle, Done, Pair, Route, Shape};

pub(super) const TOKEN_LEN: usize = size_of::<u64>();

/// A device puts the routing header before each datagram that it receives.
const ROUTING_HEADER_LEN: usize = 40;

/// The pool has room for the receives of this many pairs. Two addresses leave a third for sends.
const POOL_SHARES: usize = 6;

/// How many datagrams wait for one reader. More are lost.
const READER_BACKLOG: usize = 8;

type Readers = std::collections::HashMap<u64, mpsc::Sender<Bytes>>;

pub(super) struct Carrier {
    pair: Mutex<Pair>,
    /// By token. `None` once the pair has failed.
    readers: Mutex<Option<Readers>>,
    inlet: Arc<Inlet>,
    device: Arc<Device>,
}

impl Carrier {
    pub fn new(device: Arc<Device>, site: Site) -> io::Result<Arc<Self>> {
        // A datagram that did not fit would fail the pair, and anyone on the fabric can send one.
        let slot_len = usize::from(site.mtu) + ROUTING_HEADER_LEN;
        let count = (device.datagrams.size() / POOL_SHARES / slot_len).clamp(1, DATAGRAM_RECEIVES);
        let slots: Option<Vec<_>> =
            (0..count).map(|_| device.datagrams.take(slot_len, None)).collect();
        let slots = slots.ok_or_else(|| io::Error::other("raise ms_async_rdma_pinned_bytes"))?;
        let shape = Shape {
            port: site.port,
            sends: DATAGRAM_SENDS as u32,
            own_receives: count as u32,
            windows: 0,
        };
        let pair = Pair::new(device.nic.clone().datagram_pair(shape)?, DATAGRAM_SENDS - 1, slots)?;
        let inlet = Arc::new(Inlet::new(site).for_datagrams());
        device.inlets.insert(pair.number(), inlet.clone());
        Ok(Arc::new(Self {
            pair: Mutex::new(pair),
            readers: Mutex::new(Some(Readers::new())),
            inlet,
            device,
        }))
    }

    pub fn serves(&self, site: &Site) -> bool {
        self.inlet.site == *site && !self.device.is_lost() && self.readers.lock().is_some()
    }

    pub fn seats_taken(&self) -> usize {
        self.readers.lock().as_ref().map_or(0, Readers::len)
    }

    /// A place for one peer, and the datagrams that will bear its token.
    pub fn seat(self: Arc<Self>) -> (Seat, mpsc::Receiver<Bytes>) {
        let (token, (reader, arrivals)) =
            (RandomState::new().hash_one(()), mpsc::channel(READER_BACKLOG));
        if let Some(readers) = &mut *self.readers.lock() {
            readers.insert(token, reader);
        }
        let pair = self.pair.lock().number();
        (Seat { carrier: Arc::downgrade(&self), pair, token }, arrivals)
    }

    /// Runs until the pair fails. Its peers then make new lanes, on a new pair.
    pub async fn serve(self: Arc<Self>) {
        let mut news = News::default();
        let why = poll_fn(|cx| {
            self.take_news(&mut news, cx).map_or_else(Poll::Ready, |()| Poll::Pending)
        })
        .await;
        tracing::info!("a datagram queue pair of {} failed: {why}", self.device.name);
        *self.readers.lock() = None;
    }

    fn take_news(&self, news: &mut News, cx: &Context<'_>) -> Result<(), String> {
        self.inlet.collect(news, cx.waker());
        let mut pair = self.pair.lock();
        for done in news.done.drain(..) {
            match done {
                Done::Finished(receipt) if receipt.is_receive() => {
                    self.hand_over(pair.arrived(&receipt).unwrap_or_default());
                    pair.repost(receipt).map_err(|error| error.to_string())?;
                }
                Done::Finished(receipt) => pair.finish(&receipt).for_each(drop),
                Done::Failed { failure, .. } => return Err(failure.to_string()),
                Done::Arrived(_) => {}
            }
        }
        news.failure.take().map_or(Ok(()), Err)
    }

    fn hand_over(&self, received: &[u8]) {
        let hand_over = || {
            let (token, datagram) = received.get(ROUTING_HEADER_LEN..)?.split_first_chunk()?;
            let reader = self.readers.lock().as_ref()?.get(&u64::from_le_bytes(*token))?.clone();
            reader.try_send(Bytes::copy_from_slice(datagram)).ok()
        };
        let stat = hand_over().map_or(Stat::DatagramsDropped, |()| Stat::DatagramsReceived);
        self.device.stats.add(stat, 1);
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.device.inlets.remove(&self.pair.get_mut().number());
    }
}

/// One peer's place on a carrier. It is weak, so that it keeps no failed device open.
pub(super) struct Seat {
    carrier: Weak<Carrier>,
    pub pair: u32,
    pub token: u64,
}

impl Seat {
    /// A call that waits for the network.
    pub fn address_handle(&self, route: &Route) -> io::Result<Arc<dyn AddressHandle>> {
        let carrier = self.carrier.upgrade().ok_or(io::ErrorKind::NetworkDown)?;
        carrier.device.nic.clone().address_handle(route)
    }

    pub fn send(&self, to: (&Arc<dyn AddressHandle>, u32), token: u64, datagram: &[u8]) {
        let Some(carrier) = self.carrier.upgrade() else { return };
        let (mut pair, device) = (carrier.pair.lock(), &carrier.device);
        let buffer = device.datagrams.take(TOKEN_LEN + datagram.len(), None);
        let Some(mut buffer) = buffer.filter(|_| pair.room() > 0) else {
            return device.stats.add(Stat::DatagramsDropped, 1);
        };
        buffer[..TOKEN_LEN].copy_from_slice(&token.to_le_bytes());
        buffer[TOKEN_LEN..].copy_from_slice(datagram);
        pair.send_to(to.0.clone(), to.1, buffer);
        match pair.ring() {
            Ok(_) => device.stats.add(Stat::DatagramsSent, 1),
            Err(error) => carrier.inlet.fail(format!("cannot post: {error}")),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Some(carrier) = self.carrier.upgrade()
            && let Some(readers) = &mut *carrier.readers.lock()
        {
            readers.remove(&self.token);
        }
    }
}
