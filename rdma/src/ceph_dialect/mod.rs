//! The dialect of stock Ceph's `async+rdma`.
//!
//! Three lines of text over TCP connect the queue pairs: the dialer's, the acceptor's, and the
//! dialer's again. Then the msgr2 stream travels as plain SENDs, with no credits. So each such peer
//! gets a receive queue of its own: when that is full, its device waits, and nobody else does.

mod channel;
mod line;

use std::net::IpAddr;

use async_trait::async_trait;
use osd_net_msgr::Error;
use osd_net_msgr::driver::{Channel, Dialect};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use self::channel::PlainChannel;
pub use self::line::Line;
use crate::Dispatcher;
use crate::channel::{Conduit, Needs};
use crate::device::{BASE_SLOTS, Device};
use crate::verbs::{PairAddr, Route};

/// Ceph does not negotiate it.
const MTU: u16 = 1024;

const FEWEST_SLOTS: usize = 2;
const MOST_SLOTS: usize = 16;

#[async_trait]
impl Dialect for Dispatcher {
    async fn dial(&self, socket: &mut TcpStream, local: IpAddr) -> Result<Box<dyn Channel>, Error> {
        let conduit = self.ceph_conduit(local).await.map_err(|error| {
            Error::Rdma(format!(
                "the peer does not answer msgr2, so it may be Ceph on async+rdma, but {error}"
            ))
        })?;
        write_line(socket, conduit.addr(), 0).await?;
        let peer = read_line(socket, &[], conduit.addr().number).await?;
        let conduit = connect(conduit, peer).await?;
        write_line(socket, conduit.addr(), peer.number).await?;
        Ok(Box::new(PlainChannel::new(conduit)))
    }

    /// A banner begins with "ce" too, but goes on with "p".
    fn recognises(&self, opening: &[u8; 3]) -> bool {
        opening.iter().all(u8::is_ascii_hexdigit)
    }

    async fn accept(
        &self,
        opening: &[u8],
        socket: &mut TcpStream,
        local: IpAddr,
    ) -> Result<Box<dyn Channel>, Error> {
        let peer = read_line(socket, opening, 0).await?;
        let conduit = connect(self.ceph_conduit(local).await?, peer).await?;
        write_line(socket, conduit.addr(), peer.number).await?;
        read_line(socket, &[], conduit.addr().number).await?;
        Ok(Box::new(PlainChannel::new(conduit)))
    }
}

impl Dispatcher {
    async fn ceph_conduit(&self, local: IpAddr) -> Result<Conduit, Error> {
        let (depth, slot_len) = (self.settings.send_queue_depth, self.settings.ceph_buffer_len);
        self.conduit(local, move |device| needs(device, depth, slot_len)).await
    }
}

/// The fuller the bulk pool is, the fewer buffers a peer gets.
fn needs(device: &Device, depth: u32, slot_len: usize) -> Result<Needs, Error> {
    // The two queues together must not be deeper than the completion queue allows for a peer.
    let most = MOST_SLOTS.min(BASE_SLOTS + depth as usize / 4);
    let count = (device.bulk.free_bytes() / slot_len / 10).clamp(FEWEST_SLOTS, most);
    let slots: Vec<_> = (0..count).map_while(|_| device.bulk.take_reserved(slot_len)).collect();
    if slots.len() < FEWEST_SLOTS {
        let name = &device.name;
        let advice = "raise ms_async_rdma_pinned_bytes, and memlock with it";
        return Err(Error::Rdma(format!(
            "{name} has no buffers left for another Ceph peer: {advice}"
        )));
    }
    Ok(Needs { sends: depth + 1 - depth / 4, windows: 0, slots })
}

async fn connect(conduit: Conduit, peer: PairAddr) -> Result<Conduit, Error> {
    let route = Route { mtu: MTU, waits_for_buffers: true, ..conduit.route_to(peer) };
    conduit.connect(route).await
}

async fn write_line(socket: &mut TcpStream, sender: PairAddr, answers: u32) -> Result<(), Error> {
    // Ceph takes a line in one read, so it must go in one write.
    Ok(socket.write_all(&Line { sender, answers }.to_bytes()).await?)
}

/// Reads a line that begins with `opening` and must be for the queue pair `ours`.
async fn read_line(socket: &mut TcpStream, opening: &[u8], ours: u32) -> Result<PairAddr, Error> {
    let mut bytes = [0; line::LEN];
    let (start, rest) = bytes.split_at_mut(opening.len());
    start.copy_from_slice(opening);
    socket.read_exact(rest).await?;
    let line = Line::parse(&bytes).filter(|line| line.answers == ours);
    let bad = || {
        Error::Protocol(format!("a bad line of Ceph's RDMA set-up: \"{}\"", bytes.escape_ascii()))
    };
    line.map(|line| line.sender).ok_or_else(bad)
}
