//! The way to a peer, for a reliable pair's set-up and for datagrams.

use std::io;
use std::sync::Arc;

use ibverbs_sys as ffi;

use super::Owned;
use super::nic::Card;
use crate::verbs::{AddressHandle, Route};

const HOP_LIMIT: u8 = 64;

pub(super) fn path(route: &Route) -> ffi::ibv_ah_attr {
    ffi::ibv_ah_attr {
        grh: ffi::ibv_global_route {
            dgid: ffi::ibv_gid { raw: route.peer.gid.octets() },
            flow_label: 0,
            sgid_index: route.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: route.traffic_class,
        },
        dlid: route.peer.lid,
        sl: route.service_level,
        // RoCE needs the global header, and so do InfiniBand's virtual functions.
        is_global: 1,
        port_num: route.port,
        ..Default::default()
    }
}

pub(super) struct Address {
    handle: Owned<ffi::ibv_ah>,
    _card: Arc<Card>,
}

impl Address {
    pub fn new(card: Arc<Card>, route: &Route) -> io::Result<Self> {
        // SAFETY: the domain is the card's, which outlives the handle.
        let handle = unsafe {
            Owned::new(ffi::ibv_create_ah(card.domain.get(), &mut path(route)), ffi::ibv_destroy_ah)
        }?;
        Ok(Self { handle, _card: card })
    }
}

impl AddressHandle for Address {
    fn id(&self) -> usize {
        self.handle.get().expose_provenance()
    }
}
