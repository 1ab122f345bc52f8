//! A device's shared objects.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{self as ffi, ibv_access_flags as access, ibv_wc_status as status};

use super::address::Address;
use super::context::Context;
use super::queue_pair::CardPair;
use super::{Owned, check};
use crate::memory::{Region, Span};
use crate::verbs::{
    Abilities, AddressHandle, Completion, Event, Failure, Nic, QueuePair, Route, Shape, Sizes,
};

const POLL_BATCH: usize = 64;

/// More READs at once gain nothing, and each takes memory on the card.
const MOST_READS: i32 = 16;

const TYPE_2_WINDOWS: u32 = ffi::IBV_DEVICE_MEM_WINDOW_TYPE_2A | ffi::IBV_DEVICE_MEM_WINDOW_TYPE_2B;

/// The fields are in the order in which they must be destroyed.
pub struct Card {
    pub(super) receives: Owned<ffi::ibv_srq>,
    pub(super) completions: Owned<ffi::ibv_cq>,
    notices: Owned<ffi::ibv_comp_channel>,
    pub(super) memory: Owned<ffi::ibv_mr>,
    pub(super) domain: Owned<ffi::ibv_pd>,
    pub(super) context: Context,
    _region: Arc<Region>,
    local_key: u32,
    abilities: Abilities,
}

impl Card {
    pub fn new(context: Context, region: Arc<Region>, sizes: Sizes) -> io::Result<Self> {
        let limits = context.attributes()?;
        if limits.max_srq == 0 {
            return Err(io::Error::other("it has no shared receive queues: use another card"));
        }
        if sizes.receives > limits.max_srq_wr as u32 || sizes.completions > limits.max_cqe as u32 {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        // SAFETY: the context is open, and the domain is dropped before it.
        let domain = unsafe { Owned::new(ffi::ibv_alloc_pd(context.get()), ffi::ibv_dealloc_pd) }?;
        let abilities = Abilities {
            // Some kernel drivers claim windows that their library cannot make, so one is tried.
            windows: limits.device_cap_flags & TYPE_2_WINDOWS != 0
                && window(&context, &domain).is_ok(),
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, MOST_READS) as u8,
        };
        // No remote access: a peer gets that only through a window, for one payload.
        let mut rights = access::IBV_ACCESS_LOCAL_WRITE;
        if abilities.windows {
            rights |= access::IBV_ACCESS_MW_BIND;
        }
        let attr = ffi::ibv_srq_attr { max_wr: sizes.receives, max_sge: 1, srq_limit: 0 };
        let mut queue = ffi::ibv_srq_init_attr { srq_context: null_mut(), attr };

        // SAFETY: each call gets live objects of this context, and is paired with its own
        // destructor. Locals drop in reverse, so an early return keeps the order too. The card
        // holds the region for as long as it is registered.
        let card = unsafe {
            let (base, size) = (region.base().cast(), region.size());
            let memory = ffi::ibv_reg_mr(domain.get(), base, size, rights.0 as i32);
            let memory = Owned::new(memory, ffi::ibv_dereg_mr)?;
            let notices = ffi::ibv_create_comp_channel(context.get());
            let notices = Owned::new(notices, ffi::ibv_destroy_comp_channel)?;
            let entries = sizes.completions as i32;
            let completions =
                ffi::ibv_create_cq(context.get(), entries, null_mut(), notices.get(), 0);
            let completions = Owned::new(completions, ffi::ibv_destroy_cq)?;
            let receives =
                Owned::new(ffi::ibv_create_srq(domain.get(), &mut queue), ffi::ibv_destroy_srq)?;
            let local_key = (*memory.get()).lkey;
            Self {
                receives,
                completions,
                notices,
                memory,
                domain,
                context,
                _region: region,
                local_key,
                abilities,
            }
        };
        for descriptor in card.descriptors() {
            rustix::io::ioctl_fionbio(descriptor, true)?;
        }
        Ok(card)
    }

    pub(super) fn element(&self, span: Span) -> ffi::ibv_sge {
        ffi::ibv_sge { addr: span.addr, length: span.len, lkey: self.local_key }
    }
}

/// A type 2 memory window, which must be dropped before its domain.
pub(super) fn window(
    context: &Context,
    domain: &Owned<ffi::ibv_pd>,
) -> io::Result<Owned<ffi::ibv_mw>> {
    let (allocate, free) = (provided(context.ops().alloc_mw)?, provided(context.ops().dealloc_mw)?);
    // SAFETY: the domain is alive, and of this context.
    unsafe { Owned::new(allocate(domain.get(), ffi::IBV_MW_TYPE_2), free) }
}

pub(super) fn provided<F>(function: Option<F>) -> io::Result<F> {
    function.ok_or_else(|| io::ErrorKind::Unsupported.into())
}

// SAFETY: the verbs specification promises all that the trait asks.
unsafe impl Nic for Card {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn queue_pair(self: Arc<Self>, shape: Shape) -> io::Result<Box<dyn QueuePair>> {
        Ok(Box::new(CardPair::reliable(self, shape)?))
    }

    fn datagram_pair(self: Arc<Self>, shape: Shape) -> io::Result<Box<dyn QueuePair>> {
        Ok(Box::new(CardPair::for_datagrams(self, shape)?))
    }

    fn address_handle(self: Arc<Self>, route: &Route) -> io::Result<Arc<dyn AddressHandle>> {
        Ok(Arc::new(Address::new(self, route)?))
    }

    unsafe fn post_receive(&self, id: u64, span: Span) -> io::Result<()> {
        let mut element = self.element(span);
        let mut request =
            ffi::ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut element, num_sge: 1 };
        let post = provided(self.context.ops().post_srq_recv)?;
        // SAFETY: the provider copies the request, and the caller vouches for the span.
        check(unsafe { post(self.receives.get(), &mut request, &mut null_mut()) })
    }

    fn poll(&self, out: &mut Vec<Completion>, most: usize) -> io::Result<()> {
        // Zeroed, since a provider fills only some fields of a failed completion.
        let mut batch = [ffi::ibv_wc::default(); POLL_BATCH];
        let poll = provided(self.context.ops().poll_cq)?;
        // SAFETY: the array has room for as many as are asked for.
        let count = unsafe {
            poll(self.completions.get(), most.min(POLL_BATCH) as i32, batch.as_mut_ptr())
        };
        let count = usize::try_from(count).map_err(|_| io::Error::other("ibv_poll_cq failed"))?;
        out.extend(batch.iter().take(count).map(completion));
        Ok(())
    }

    fn arm(&self) -> io::Result<()> {
        let arm = provided(self.context.ops().req_notify_cq)?;
        // SAFETY: the queue is alive.
        check(unsafe { arm(self.completions.get(), 0) })
    }

    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: both stay open until their objects are destroyed, which the borrow prevents.
        unsafe {
            [(*self.notices.get()).fd, (*self.context.get()).async_fd]
                .map(|fd| BorrowedFd::borrow_raw(fd))
        }
    }

    fn take_notice(&self) {
        let mut queue = null_mut();
        // SAFETY: the channel is alive and does not block. Destroying a queue waits for its
        // notices to be acknowledged, so each is at once.
        unsafe {
            if ffi::ibv_get_cq_event(self.notices.get(), &mut queue, &mut null_mut()) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }

    fn take_event(&self) -> Option<Event> {
        loop {
            let mut raw = MaybeUninit::zeroed();
            // SAFETY: the descriptor does not block, and a call that succeeds fills the event.
            // Its object can't be destroyed until the acknowledgement, which comes last.
            let event = unsafe {
                if ffi::ibv_get_async_event(self.context.get(), raw.as_mut_ptr()) != 0 {
                    let drained = io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
                    return (!drained).then_some(Event::Fatal);
                }
                let event = event(raw.assume_init_ref());
                ffi::ibv_ack_async_event(raw.as_mut_ptr());
                event
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn is_present(&self) -> bool {
        // A container may hide sysfs altogether, which says nothing about the device.
        let path = self.context.sysfs_path();
        path.exists() || !path.parent().is_some_and(|class| class.exists())
    }
}

fn completion(raw: &ffi::ibv_wc) -> Completion {
    let has_immediate = raw.wc_flags.0 & ffi::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
    Completion {
        id: raw.wr_id(),
        pair: raw.qp_num,
        len: raw.len() as u32,
        immediate: has_immediate.then(|| u32::from_be(raw.imm_data)),
        failure: raw.error().map(|(code, _vendor)| match code {
            status::IBV_WC_WR_FLUSH_ERR => Failure::Flushed,
            status::IBV_WC_RETRY_EXC_ERR => Failure::Unreachable,
            status::IBV_WC_RNR_RETRY_EXC_ERR => Failure::NoBuffer,
            status::IBV_WC_REM_ACCESS_ERR => Failure::AccessDenied,
            status::IBV_WC_LOC_LEN_ERR => Failure::TooLong,
            other => Failure::Other(other),
        }),
    }
}

/// # Safety
/// The event must not have been acknowledged yet.
unsafe fn event(raw: &ffi::ibv_async_event) -> Option<Event> {
    // SAFETY: it is called only for the events whose element is a queue pair.
    let pair = || unsafe { (*raw.element.qp).qp_num };
    Some(match raw.event_type {
        ffi::IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastReceive(pair()),
        ffi::IBV_EVENT_QP_FATAL | ffi::IBV_EVENT_QP_REQ_ERR | ffi::IBV_EVENT_QP_ACCESS_ERR => {
            Event::PairFailed(pair())
        }
        ffi::IBV_EVENT_PORT_ACTIVE
        | ffi::IBV_EVENT_PORT_ERR
        | ffi::IBV_EVENT_GID_CHANGE
        | ffi::IBV_EVENT_LID_CHANGE => Event::PortChanged,
        ffi::IBV_EVENT_DEVICE_FATAL | ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_SRQ_ERR => {
            Event::Fatal
        }
        _ => return None,
    })
}
