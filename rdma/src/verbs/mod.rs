//! The few verbs that the stack uses, as traits, so that a test can supply a device of its own.
//!
//! The traits are as unsafe as the hardware. `Receives` and `Pair` wrap them safely: they own
//! each buffer for as long as a device may touch it.

mod ibv;
mod pair;
mod receives;

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use ibv::{Libibverbs, prepare_for_fork};
pub(crate) use pair::{Advert, Pair};
pub(crate) use receives::{Arrival, Done, Receipt, Receives};

use crate::memory::{Region, Span};

/// The host's RDMA devices.
pub trait Verbs: Send + Sync + 'static {
    /// Every port of every device.
    fn ports(&self) -> io::Result<Vec<Port>>;

    /// Opens a device with one completion queue and one shared receive queue, and registers
    /// `region` for local use. `OutOfMemory` means that a smaller region may do, and
    /// `QuotaExceeded` that smaller queues may.
    fn open(&self, device: &str, region: Arc<Region>, sizes: Sizes) -> io::Result<Arc<dyn Nic>>;
}

/// How many entries a device's shared queues need.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Sizes {
    pub receives: u32,
    pub completions: u32,
}

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub kind: PortKind,
    pub active: bool,
    /// In bytes.
    pub mtu: u16,
    pub lid: u16,
    pub gids: Vec<Gid>,
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PortKind {
    InfiniBand,
    Roce,
    Iwarp,
}

/// One entry of a port's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    pub roce_v2: bool,
}

/// An open device.
///
/// # Safety
/// It touches memory only as posted requests ask. It completes each request at most once, with
/// that request's id, and only when it is done with the memory. A send queue's requests finish in
/// order. A received length is no more than was posted.
pub unsafe trait Nic: Send + Sync {
    /// What it can do beyond SENDs.
    fn abilities(&self) -> Abilities;

    /// A reliable queue pair that is not connected yet.
    fn queue_pair(self: Arc<Self>, shape: Shape) -> io::Result<Box<dyn QueuePair>>;

    /// A datagram queue pair with its own receive queue, ready for use.
    fn datagram_pair(self: Arc<Self>, _: Shape) -> io::Result<Box<dyn QueuePair>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The way for datagrams to a peer's port.
    fn address_handle(self: Arc<Self>, _: &Route) -> io::Result<Arc<dyn AddressHandle>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Adds a buffer to the shared receive queue.
    ///
    /// # Safety
    /// Nothing else may touch `span` until the request completes or the device is dropped.
    unsafe fn post_receive(&self, id: u64, span: Span) -> io::Result<()>;

    /// Appends up to `most` completions.
    fn poll(&self, out: &mut Vec<Completion>, most: usize) -> io::Result<()>;

    /// Asks for one notice, at the next completion.
    fn arm(&self) -> io::Result<()>;

    /// What to sleep on: the first is readable with a notice, the second with an event.
    fn descriptors(&self) -> [BorrowedFd<'_>; 2];

    /// Consumes a notice, if there is one.
    fn take_notice(&self);

    /// The next asynchronous event, if there is one.
    fn take_event(&self) -> Option<Event>;

    /// Whether the host still lists it. Some drivers send no event when a device is removed.
    fn is_present(&self) -> bool;
}

/// A resolved route.
pub trait AddressHandle: Send + Sync {
    /// What names it in a request, for as long as it lives.
    fn id(&self) -> usize;
}

/// What a device can do beyond SENDs.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Whether it has type 2 memory windows.
    pub windows: bool,
    /// How many READs a queue pair can have under way, in either direction.
    pub reads: u8,
}

/// The make of a queue pair.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub port: u8,
    pub sends: u32,
    /// The depth of its own receive queue. With 0 it uses the shared one.
    pub own_receives: u32,
    pub windows: usize,
}

/// A queue pair with its memory windows.
///
/// # Safety
/// As for [`Nic`]. Once it is dropped, none of its requests or windows touches memory.
pub unsafe trait QueuePair: Send {
    /// The number that names it on its device.
    fn number(&self) -> u32;

    /// The longest SEND that can be copied into its request.
    fn inline_limit(&self) -> usize;

    /// The key that each window starts with. A bind changes its low 8 bits.
    fn window_keys(&self) -> Vec<u32>;

    /// Makes it ready to receive and to send.
    fn connect(&mut self, route: &Route) -> io::Result<()>;

    /// Puts it in the error state, where every request completes as flushed.
    fn fail(&mut self) -> io::Result<()>;

    /// Posts a chain with one doorbell. After an error, any part of it may have been posted.
    ///
    /// # Safety
    /// Until a request has finished, nothing may write the span of a SEND, or touch that of a
    /// READ. Nothing may write a window's span until its invalidation has finished. An inline
    /// SEND needs its span only during the call. A datagram's address handle must be of this device,
    /// and outlive the request.
    unsafe fn post(&mut self, chain: &[Request]) -> io::Result<()>;

    /// Adds a buffer to its own receive queue.
    ///
    /// # Safety
    /// Nothing else may touch `span` until the request completes or the pair is dropped.
    unsafe fn post_receive(&mut self, id: u64, span: Span) -> io::Result<()>;
}

/// How a queue pair reaches its peer.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Route {
    pub port: u8,
    pub gid_index: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    pub mtu: u16,
    pub first_psn: u32,
    pub reads: u8,
    /// Whether a SEND that finds no buffer is tried again without end, or fails at once.
    pub waits_for_buffers: bool,
    pub peer: PairAddr,
}

/// Where a queue pair is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PairAddr {
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub number: u32,
    pub first_psn: u32,
}

/// One request of a send queue.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Request {
    pub id: u64,
    pub signalled: bool,
    pub work: Work,
}

/// What a request does.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Work {
    Send { span: Span, immediate: Option<u32>, inline: bool },
    SendTo { span: Span, address: usize, pair: u32 },
    Read { into: Span, from: u64, key: u32 },
    Bind { window: usize, key: u32, span: Span },
    Invalidate { key: u32 },
}

/// The end of a request. If it failed, only `id` and `pair` mean anything.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Completion {
    pub id: u64,
    pub pair: u32,
    pub failure: Option<Failure>,
    pub len: u32,
    pub immediate: Option<u32>,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Failure {
    #[error("the queue pair is in the error state")]
    Flushed,
    #[error(
        "the peer's device does not answer: check the link, the MTU and any firewall on UDP 4791"
    )]
    Unreachable,
    #[error("the peer had no receive buffer ready")]
    NoBuffer,
    #[error("the peer's device refused access to its memory")]
    AccessDenied,
    #[error("a message is longer than the buffer that receives it")]
    TooLong,
    #[error("a work request failed with ibv_wc_status {0}")]
    Other(u32),
}

/// Something that happened to a device outside any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A port went up or down, or an address changed.
    PortChanged,
    /// This queue pair has failed.
    PairFailed(u32),
    /// This failed queue pair will take no more buffers from the shared queue.
    LastReceive(u32),
    /// The device, or one of its shared queues, has failed for good.
    Fatal,
}

/// What a request's id says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RequestId {
    /// The request with this serial number in its send queue.
    Send { serial: u64, signalled: bool },
    /// This slot of the shared receive queue.
    Shared(u32),
    /// This slot of a pair's own receive queue.
    Own(u32),
}

impl RequestId {
    fn pack(self) -> u64 {
        match self {
            Self::Send { serial, signalled } => serial << 2 | u64::from(signalled),
            Self::Shared(slot) => u64::from(slot) << 2 | 2,
            Self::Own(slot) => u64::from(slot) << 2 | 3,
        }
    }

    fn unpack(id: u64) -> Self {
        match id & 3 {
            2 => Self::Shared((id >> 2) as u32),
            3 => Self::Own((id >> 2) as u32),
            low => Self::Send { serial: id >> 2, signalled: low == 1 },
        }
    }
}
