//! A queue pair: reliable, or for datagrams.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{
    self as ffi, ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_qp_state as state,
    ibv_qp_type as kind, ibv_send_flags as flags, ibv_wr_opcode as opcode,
};

use super::nic::{Card, provided, window};
use super::{Owned, address, check};
use crate::memory::Span;
use crate::verbs::{QueuePair, Request, Route, Shape, Work};

/// A card can't be asked how much it inlines, only tried. The first fits a reply to a write.
const INLINE_LIMITS: [u32; 3] = [256, 64, 0];

/// 4.096 µs × 2^16 is 0.27 s a try, so a dead path is found in about 2 s.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;
const RNR_RETRY_FOREVER: u8 = 7;
/// 0.64 ms.
const RNR_PAUSE: u8 = 12;
/// The key that every datagram bears. It keeps other programs' out, and is no secret.
const QUEUE_KEY: u32 = 0x4f53_444e;

/// The fields are in the order in which they must be destroyed: a bound window holds its pair.
pub struct CardPair {
    windows: Vec<Owned<ffi::ibv_mw>>,
    pair: Owned<ffi::ibv_qp>,
    card: Arc<Card>,
    inline_limit: usize,
    /// Room for a chain, kept to spare an allocation for each post.
    scratch: Vec<(ffi::ibv_send_wr, ffi::ibv_sge)>,
}

// SAFETY: the pointers in `scratch` are used only within one call of `post`.
unsafe impl Send for CardPair {}

impl CardPair {
    pub fn reliable(card: Arc<Card>, shape: Shape) -> io::Result<Self> {
        let mut made = Err(io::ErrorKind::InvalidInput.into());
        for limit in INLINE_LIMITS {
            made = made.or_else(|_| {
                create(&card, kind::IBV_QPT_RC, shape, limit).map(|pair| (pair, limit))
            });
        }
        let (pair, inline_limit) = made?;
        let windows = (0..shape.windows)
            .map(|_| window(&card.context, &card.domain))
            .collect::<io::Result<_>>()?;
        let mut pair =
            Self { windows, pair, card, inline_limit: inline_limit as usize, scratch: Vec::new() };

        let readable = if shape.windows > 0 { access::IBV_ACCESS_REMOTE_READ.0 } else { 0 };
        pair.modify(
            ffi::ibv_qp_attr {
                qp_state: state::IBV_QPS_INIT,
                port_num: shape.port,
                qp_access_flags: readable,
                ..Default::default()
            },
            mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS,
        )?;
        Ok(pair)
    }

    pub fn for_datagrams(card: Arc<Card>, shape: Shape) -> io::Result<Self> {
        let pair = create(&card, kind::IBV_QPT_UD, shape, 0)?;
        let mut pair =
            Self { windows: Vec::new(), pair, card, inline_limit: 0, scratch: Vec::new() };
        for (qp_state, fields) in [
            (state::IBV_QPS_INIT, mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_QKEY),
            (state::IBV_QPS_RTR, mask(0)),
            (state::IBV_QPS_RTS, mask::IBV_QP_SQ_PSN),
        ] {
            let (port_num, qkey) = (shape.port, QUEUE_KEY);
            pair.modify(
                ffi::ibv_qp_attr { qp_state, port_num, qkey, ..Default::default() },
                fields,
            )?;
        }
        Ok(pair)
    }

    fn modify(&mut self, mut attr: ffi::ibv_qp_attr, fields: mask) -> io::Result<()> {
        let fields = (fields | mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair is alive, and the kernel checks the attributes.
        check(unsafe { ffi::ibv_modify_qp(self.pair.get(), &mut attr, fields) })
    }

    fn translate(&self, request: &Request) -> (ffi::ibv_send_wr, ffi::ibv_sge) {
        let mut raw = ffi::ibv_send_wr { wr_id: request.id, ..Default::default() };
        if request.signalled {
            raw.send_flags |= flags::IBV_SEND_SIGNALED.0;
        }
        let mut local = Span::default();
        raw.opcode = match request.work {
            Work::Send { span, immediate, inline } => {
                local = span;
                if inline && span.len > 0 {
                    raw.send_flags |= flags::IBV_SEND_INLINE.0;
                }
                raw.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
                if immediate.is_some() { opcode::IBV_WR_SEND_WITH_IMM } else { opcode::IBV_WR_SEND }
            }
            Work::SendTo { span, address, pair } => {
                local = span;
                raw.wr.ud.ah = std::ptr::with_exposed_provenance_mut(address);
                raw.wr.ud.remote_qpn = pair;
                raw.wr.ud.remote_qkey = QUEUE_KEY;
                opcode::IBV_WR_SEND
            }
            Work::Read { into, from, key } => {
                local = into;
                raw.wr.rdma.remote_addr = from;
                raw.wr.rdma.rkey = key;
                opcode::IBV_WR_RDMA_READ
            }
            Work::Bind { window, key, span } => {
                raw.__bindgen_anon_2.bind_mw.mw = self.windows[window].get();
                raw.__bindgen_anon_2.bind_mw.rkey = key;
                raw.__bindgen_anon_2.bind_mw.bind_info = ffi::ibv_mw_bind_info {
                    mr: self.card.memory.get(),
                    addr: span.addr,
                    length: span.len.into(),
                    mw_access_flags: access::IBV_ACCESS_REMOTE_READ.0,
                };
                opcode::IBV_WR_BIND_MW
            }
            Work::Invalidate { key } => {
                raw.__bindgen_anon_1.invalidate_rkey = key;
                opcode::IBV_WR_LOCAL_INV
            }
        };
        // Some cards take an element of length 0 for one of 2 GiB.
        raw.num_sge = i32::from(local.len > 0);
        (raw, self.card.element(local))
    }
}

fn create(
    card: &Card,
    qp_type: kind::Type,
    shape: Shape,
    inline_limit: u32,
) -> io::Result<Owned<ffi::ibv_qp>> {
    let shares = shape.own_receives == 0;
    let mut attr = ffi::ibv_qp_init_attr {
        send_cq: card.completions.get(),
        recv_cq: card.completions.get(),
        srq: if shares { card.receives.get() } else { null_mut() },
        cap: ffi::ibv_qp_cap {
            max_send_wr: shape.sends,
            max_recv_wr: shape.own_receives,
            max_send_sge: 1,
            max_recv_sge: u32::from(!shares),
            max_inline_data: inline_limit,
        },
        qp_type,
        ..Default::default()
    };
    // SAFETY: the domain and the queues are the card's, which outlives the pair.
    unsafe { Owned::new(ffi::ibv_create_qp(card.domain.get(), &mut attr), ffi::ibv_destroy_qp) }
}

// SAFETY: the verbs specification promises all that the trait asks.
unsafe impl QueuePair for CardPair {
    fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number does not change.
        unsafe { (*self.pair.get()).qp_num }
    }

    fn inline_limit(&self) -> usize {
        self.inline_limit
    }

    fn window_keys(&self) -> Vec<u32> {
        // SAFETY: the windows are alive.
        self.windows.iter().map(|window| unsafe { (*window.get()).rkey }).collect()
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        self.modify(
            ffi::ibv_qp_attr {
                qp_state: state::IBV_QPS_RTR,
                ah_attr: address::path(route),
                path_mtu: route.mtu.max(256).ilog2() - 7,
                dest_qp_num: route.peer.number,
                rq_psn: route.peer.first_psn,
                max_dest_rd_atomic: route.reads,
                min_rnr_timer: RNR_PAUSE,
                ..Default::default()
            },
            mask::IBV_QP_AV
                | mask::IBV_QP_PATH_MTU
                | mask::IBV_QP_DEST_QPN
                | mask::IBV_QP_RQ_PSN
                | mask::IBV_QP_MAX_DEST_RD_ATOMIC
                | mask::IBV_QP_MIN_RNR_TIMER,
        )?;
        self.modify(
            ffi::ibv_qp_attr {
                qp_state: state::IBV_QPS_RTS,
                sq_psn: route.first_psn,
                timeout: ACK_TIMEOUT,
                retry_cnt: RETRIES,
                rnr_retry: if route.waits_for_buffers { RNR_RETRY_FOREVER } else { 0 },
                max_rd_atomic: route.reads,
                ..Default::default()
            },
            mask::IBV_QP_SQ_PSN
                | mask::IBV_QP_TIMEOUT
                | mask::IBV_QP_RETRY_CNT
                | mask::IBV_QP_RNR_RETRY
                | mask::IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    fn fail(&mut self) -> io::Result<()> {
        self.modify(
            ffi::ibv_qp_attr { qp_state: state::IBV_QPS_ERR, ..Default::default() },
            mask(0),
        )
    }

    unsafe fn post(&mut self, chain: &[Request]) -> io::Result<()> {
        let post = provided(self.card.context.ops().post_send)?;
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.extend(chain.iter().map(|request| self.translate(request)));
        let mut first = null_mut();
        for (request, element) in scratch.iter_mut().rev() {
            (request.next, request.sg_list) = (first, element);
            first = request;
        }
        // SAFETY: the list lies in `scratch`, which does not move during the call, and the
        // provider copies it. The caller vouches for the spans.
        let posted = check(unsafe { post(self.pair.get(), first, &mut null_mut()) });
        for request in chain {
            if let Work::Bind { window, key, .. } = request.work {
                // Providers name a window by this field, and leave a type 2's to us.
                // SAFETY: the window is alive, and only this pair uses it.
                unsafe { (*self.windows[window].get()).rkey = key };
            }
        }
        scratch.clear();
        self.scratch = scratch;
        posted
    }

    unsafe fn post_receive(&mut self, id: u64, span: Span) -> io::Result<()> {
        let mut element = self.card.element(span);
        let mut request =
            ffi::ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut element, num_sge: 1 };
        let post = provided(self.card.context.ops().post_recv)?;
        // SAFETY: the provider copies the request, and the caller vouches for the span.
        check(unsafe { post(self.pair.get(), &mut request, &mut null_mut()) })
    }
}
