//! Carries pings to one peer, and its replies, as RDMA unreliable datagrams (UD).
//!
//! The two sides set up a channel over their heartbeat session:
//!
//! 1. The connecting side makes a [`UdSetup`], and sends its parameters in a `UdOffer`.
//! 2. The accepting side makes its own, finishes it, and sends its parameters in a `UdAnswer`.
//! 3. The connecting side finishes too, and pings through the [`UdChannel`] from then on.
//!
//! Anyone on the fabric can send to a UD queue pair, so each datagram is signed. The keys are
//! derived from the session's secret and from both sides' nonces.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::auth::datagram::{self, DatagramSigner, DatagramVerifier, Nonce};
use osd_net_msgr::messenger::link_secret;
use osd_net_msgr::proto::Side;
use osd_net_msgr::transport::{UdEndpoint, UdProvider, UdSender};
use tokio::sync::mpsc;

use crate::rados::UdParams;
use crate::{Connection, Error};

/// Gives one heartbeat messenger its UD endpoints.
#[derive(Clone)]
pub(super) struct UdSource {
    pub(super) provider: Arc<dyn UdProvider>,
    /// The messenger's address, which selects the device, the port and the GID.
    pub(super) local_ip: IpAddr,
}

/// Our end of a channel, before the peer's parameters are known.
pub(super) struct UdSetup {
    nonce: Nonce,
    endpoint: Box<dyn UdEndpoint>,
}

impl UdSetup {
    pub(super) async fn new(source: &UdSource) -> Result<Self, Error> {
        let nonce = datagram::nonce()?;
        Ok(Self { nonce, endpoint: source.provider.endpoint(source.local_ip).await? })
    }

    /// Returns the parameters to send to the peer.
    pub(super) fn params(&self) -> UdParams {
        UdParams { nonce: self.nonce, endpoint: self.endpoint.describe() }
    }

    /// Derives the keys, and creates the address handle for the peer's queue pair.
    pub(super) async fn finish(
        self,
        peer: UdParams,
        session: &Connection,
        side: Side,
    ) -> Result<UdChannel, Error> {
        let secret = link_secret(session).ok_or(Error::HandshakeCut)?;
        let (signer, verifier) = secret.keys(side == Side::Connecting, self.nonce, peer.nonce);
        let (sender, receiver) = self.endpoint.create_ah(peer.endpoint).await?;
        Ok(UdChannel { sender, receiver, signer, verifier })
    }
}

/// Sends signed datagrams to one peer, and receives that peer's.
pub(super) struct UdChannel {
    sender: Arc<dyn UdSender>,
    receiver: mpsc::Receiver<Bytes>,
    signer: DatagramSigner,
    verifier: DatagramVerifier,
}

impl UdChannel {
    /// Returns the length of the longest content that fits in a datagram.
    pub(super) fn max_content_len(&self) -> usize {
        self.sender.max_len() - datagram::OVERHEAD
    }

    /// Sends a datagram without waiting. It may be lost.
    pub(super) fn send(&mut self, content: &[u8]) {
        self.sender.send(&self.signer.sign(content));
    }

    /// Returns the content of the next datagram that is neither forged nor replayed, or `None` once
    /// the channel has failed.
    async fn recv(&mut self) -> Option<Bytes> {
        loop {
            let datagram = self.receiver.recv().await?;
            if let Some(content) = self.verifier.verify(&datagram) {
                return Some(datagram.slice_ref(content));
            }
        }
    }
}

/// Receives from a channel that may not exist, as a branch of `select!`. A channel that fails is
/// dropped, and without a channel this waits for ever.
pub(super) async fn recv_if_open(channel: &mut Option<UdChannel>) -> Bytes {
    if let Some(open) = channel {
        if let Some(content) = open.recv().await {
            return content;
        }
        *channel = None;
    }
    std::future::pending().await
}
