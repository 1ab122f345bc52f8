//! A way for authenticated datagrams to one peer and back. It is agreed over a heartbeat session,
//! whose secret keys it.

use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::auth::datagram::{self, LinkSecret, Nonce, Opener, Sealer};
use osd_net_msgr::driver::{DatagramEndpoint, Outlet};
use tokio::sync::mpsc;

use super::Datagrams;
use crate::{Connection, Error};

/// Our half of a lane.
pub struct Proposal {
    pub nonce: Nonce,
    endpoint: Box<dyn DatagramEndpoint>,
}

pub struct Lane {
    outlet: Arc<dyn Outlet>,
    arrivals: mpsc::Receiver<Bytes>,
    sealer: Sealer,
    opener: Opener,
}

impl Proposal {
    pub async fn new(Datagrams { fabric, ip }: &Datagrams) -> Result<Self, Error> {
        Ok(Self { nonce: datagram::nonce()?, endpoint: fabric.endpoint(*ip).await? })
    }

    pub fn describe(&self) -> Bytes {
        self.endpoint.describe()
    }

    /// Joins it with the peer's half. `dialled` says whether we dialled the session.
    pub async fn join(
        self,
        (nonce, endpoint): (Nonce, Bytes),
        session: &Connection,
        dialled: bool,
    ) -> Result<Lane, Error> {
        let secret = LinkSecret::of(session).ok_or(Error::HandshakeCut)?;
        let (sealer, opener) = secret.keys(dialled, self.nonce, nonce);
        let (outlet, arrivals) = self.endpoint.aim(endpoint).await?;
        Ok(Lane { outlet, arrivals, sealer, opener })
    }
}

impl Lane {
    /// The longest content that it carries.
    pub fn longest(&self) -> usize {
        self.outlet.longest() - datagram::OVERHEAD
    }

    pub fn send(&mut self, content: &[u8]) {
        self.outlet.send(&self.sealer.seal(content));
    }

    /// The next content that is truly the peer's. `None` once the lane has failed.
    pub async fn recv(&mut self) -> Option<Bytes> {
        loop {
            let datagram = self.arrivals.recv().await?;
            if let Some(content) = self.opener.open(&datagram) {
                return Some(datagram.slice_ref(content));
            }
        }
    }
}

/// Like [`Lane::recv`], but a lane that fails is dropped, and without one it waits for ever.
pub async fn next_on(lane: &mut Option<Lane>) -> Bytes {
    if let Some(open) = lane {
        if let Some(content) = open.recv().await {
            return content;
        }
        *lane = None;
    }
    std::future::pending().await
}
