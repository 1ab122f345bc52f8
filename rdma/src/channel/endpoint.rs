//! What two osd-net peers tell each other to connect their queue pairs.

use async_trait::async_trait;
use bytes::Bytes;
use osd_net_msgr::driver::{Channel, Endpoint};
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use osd_net_msgr::{Error, encoded_as_fields};

use super::{Conduit, CreditChannel, PeerLimits};
use crate::device::SLOT_LEN;
use crate::verbs::{PairAddr, Route};

const VERSION: u8 = 1;

/// A SEND must have room for an advert, and for enough data to be worth it.
const SMALLEST_SLOT: u32 = 1024;

struct Description {
    /// 0 for InfiniBand, and 1 or 2 for that version of RoCE.
    network: u8,
    gid: [u8; 16],
    lid: u16,
    number: u32,
    first_psn: u32,
    mtu: u16,
    slot_len: u32,
    reads: u8,
    piece_len: u32,
}

encoded_as_fields!(Description {
    network,
    gid,
    lid,
    number,
    first_psn,
    mtu,
    slot_len,
    reads,
    piece_len
});

pub(crate) struct Unconnected(pub Conduit);

impl Unconnected {
    fn description(&self) -> Description {
        let (Self(conduit), addr) = (self, self.0.addr());
        Description {
            network: conduit.inlet.site.roce_version(),
            gid: addr.gid.octets(),
            lid: addr.lid,
            number: addr.number,
            first_psn: addr.first_psn,
            mtu: conduit.inlet.site.mtu,
            slot_len: SLOT_LEN as u32,
            reads: conduit.device.nic.abilities().reads,
            piece_len: conduit.device.piece_len as u32,
        }
    }
}

#[async_trait]
impl Endpoint for Unconnected {
    fn describe(&self) -> Bytes {
        Encoder::default().versioned(VERSION, 1, |out| _ = out.put(self.description())).finish()
    }

    async fn connect(self: Box<Self>, peer: Bytes) -> Result<Box<dyn Channel>, Error> {
        let ours = self.description();
        let peer: Description =
            Decoder::new(&peer).versioned("an RDMA endpoint", VERSION)?.1.get()?;
        self.0.inlet.site.check_peer(peer.network, peer.mtu)?;
        if peer.slot_len < SMALLEST_SLOT {
            return Err(Error::Protocol("an RDMA endpoint has impossible sizes".into()));
        }
        let Description { gid, lid, number, first_psn, .. } = peer;
        let route = Route {
            mtu: ours.mtu.min(peer.mtu),
            reads: ours.reads.min(peer.reads),
            ..self.0.route_to(PairAddr { gid: gid.into(), lid, number, first_psn })
        };
        let limits = PeerLimits {
            slot_len: ours.slot_len.min(peer.slot_len) as usize,
            piece_len: if route.reads > 0 {
                ours.piece_len.min(peer.piece_len) as usize
            } else {
                0
            },
        };
        Ok(Box::new(CreditChannel::new(self.0.connect(route).await?, limits)))
    }
}
