//! Makes a pipe of a new socket. With a fabric, that means finding out whether the peer is a
//! stock Ceph daemon on RDMA, which speaks its own dialect before any banner.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::Dialect;
use super::handshakes::Slot;
use super::hub::Hub;
use super::pipe::Pipe;
use super::socket::Socket;
use crate::Error;
use crate::engine::{Ends, HANDSHAKE_TIMEOUT, Incoming};
use crate::wire::Outgoing;

/// How long a listener may be silent before the dialect is tried beside msgr2.
const SILENCE: Duration = Duration::from_millis(500);

/// A pipe that this side dialled.
pub(super) struct Dialled {
    pub pipe: Pipe,
    pub ends: Ends,
    /// How much of the link's banner has been sent already.
    pub sent: usize,
}

pub(super) async fn dial(hub: Arc<Hub>, addr: SocketAddr) -> Result<Dialled, Error> {
    let interval = hub.local.settings.redial_timeout / 2;
    let (socket, ends) = Socket::dial(addr, interval).await?;
    let Some(dialect) = hub.dialect() else {
        return Ok(Dialled { pipe: Pipe::new(socket), ends, sent: 0 });
    };
    let mut banner = Outgoing::default();
    banner.copy(&hub.local.banner.to_bytes());
    let sent = banner.len();
    std::future::poll_fn(|cx| socket.poll_write(cx, &mut banner)).await?;

    // Ceph's RDMA listener answers a banner with silence, and in the end by closing. A slow
    // listener is silent too, so the first socket stays in the race.
    let speaks = async { matches!(socket.stream.peek(&mut [0]).await, Ok(1)) };
    let other = {
        let mut speaks = pin!(speaks);
        match tokio::time::timeout(SILENCE, &mut speaks).await {
            Ok(true) => None,
            Ok(false) => Some(dial_in_dialect(dialect, addr, interval).await?),
            Err(_) => tokio::select! {
                biased;
                true = speaks => None,
                Ok(dialled) = dial_in_dialect(dialect, addr, interval) => Some(dialled),
                else => Some(dial_in_dialect(dialect, addr, interval).await?),
            },
        }
    };
    Ok(other.unwrap_or(Dialled { pipe: Pipe::new(socket), ends, sent }))
}

async fn dial_in_dialect(
    dialect: &dyn Dialect,
    addr: SocketAddr,
    interval: Duration,
) -> Result<Dialled, Error> {
    let (mut socket, ends) = Socket::dial(addr, interval).await?;
    let channel = dialect.dial(&mut socket.stream, ends.local.ip()).await?;
    Ok(Dialled {
        pipe: Pipe::on_fabric(socket, channel),
        ends: Ends { on_fabric: true, ..ends },
        sent: 0,
    })
}

/// Gives the handshake, its pipe, and its place among the handshakes of its kind.
pub(super) async fn accept(
    hub: &Hub,
    stream: TcpStream,
    slot: Slot,
) -> Result<(Box<Incoming>, Pipe, Slot), Error> {
    let (now, (mut socket, ends)) = (Instant::now(), Socket::new(stream)?);
    let mut incoming = Incoming::new(&hub.local, ends, now);
    let Some(dialect) = hub.dialect() else { return Ok((incoming, Pipe::new(socket), slot)) };

    // Our banner must wait, since a dialer of the dialect would choke on it.
    let deadline = incoming.deadline().into();
    let sort_out = async {
        let mut opening = [0; 3];
        slot.guard(async { Ok(socket.stream.read_exact(&mut opening).await?) }).await?;
        if !dialect.recognises(&opening) {
            incoming.link.feed(Bytes::copy_from_slice(&opening));
            return Ok((incoming, Pipe::new(socket), slot));
        }
        // This pins memory for a stranger, so far fewer may do it at once.
        let slot = hub.dialect_handshakes.take_slot()?;
        let accepting = dialect.accept(&opening, &mut socket.stream, ends.local.ip());
        let channel = slot.guard(accepting).await?;
        let incoming = Incoming::new(&hub.local, Ends { on_fabric: true, ..ends }, now);
        Ok((incoming, Pipe::on_fabric(socket, channel), slot))
    };
    tokio::time::timeout_at(deadline, Box::pin(sort_out)).await.unwrap_or(Err(HANDSHAKE_TIMEOUT))
}
