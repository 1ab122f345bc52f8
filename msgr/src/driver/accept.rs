//! Listens, and takes each accepted link through its handshake.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::OwnedSemaphorePermit;

use super::hub::Hub;
use super::socket::{Detached, Socket};
use crate::engine::{Applicant, Incoming};
use crate::{Counter, EntityAddr, Error};

/// The pause after a failed `accept`. The peer stays in the backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A link on its way to its session.
pub(super) struct Offer {
    pub applicant: Applicant,
    pub socket: Detached,
    /// Its place among the handshakes in progress.
    pub slot: OwnedSemaphorePermit,
}

/// Listens on `addr`, and gives the address with its port.
pub(super) fn listen(hub: &Arc<Hub>, addr: EntityAddr) -> io::Result<EntityAddr> {
    let runtime = hub.spawner.runtime();
    let _on_worker = runtime.enter();
    let socket = if addr.socket().is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr.socket())?;
    let listener = socket.listen(hub.local.settings.listen_backlog as u32)?;
    let bound = EntityAddr::new(listener.local_addr()?, addr.nonce());
    if hub.local.bound.set(bound).is_err() {
        return Err(io::Error::other("this messenger listens already; make one for each address"));
    }
    runtime.spawn(until_stopped(hub, accept_all(hub.clone(), listener)));
    Ok(bound)
}

fn until_stopped<F: Future>(hub: &Hub, work: F) -> impl Future<Output = ()> + use<F> {
    let mut stopping = hub.stopping.subscribe();
    async move {
        tokio::select! {
            _ = stopping.wait_for(|stopping| *stopping) => {}
            _ = work => {}
        }
    }
}

async fn accept_all(hub: Arc<Hub>, listener: TcpListener) {
    let mut failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, remote)) => {
                failing = false;
                begin(&hub, stream, remote);
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                hub.counters.add(Counter::AcceptErrors);
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("cannot accept: {error}; if files ran out, raise `ulimit -n`");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

fn begin(hub: &Arc<Hub>, stream: TcpStream, remote: SocketAddr) {
    let Ok(slot) = hub.handshakes.clone().try_acquire_owned() else {
        let limit = hub.local.settings.max_handshakes;
        let (what, option) = ("the number of handshakes in progress", "ms_max_handshakes");
        return hub.report(remote, &Error::OverLimit { what, found: limit + 1, limit, option });
    };
    match Socket::new(stream) {
        Ok((socket, ends)) => {
            let incoming = Incoming::new(&hub.local, ends, Instant::now());
            tokio::spawn(until_stopped(hub, shake_hands(hub.clone(), incoming, Ok(socket), slot)));
        }
        Err(error) => tracing::debug!("{remote}: {error}"),
    }
}

/// Goes on with a handshake whose request was turned down.
pub(super) fn go_on(
    hub: &Arc<Hub>,
    incoming: Box<Incoming>,
    socket: Detached,
    slot: OwnedSemaphorePermit,
) {
    let ours = hub.clone();
    let work = async move { shake_hands(ours, incoming, socket.attach(), slot).await };
    hub.spawner.runtime().spawn(until_stopped(hub, work));
}

async fn shake_hands(
    hub: Arc<Hub>,
    incoming: Box<Incoming>,
    socket: io::Result<Socket>,
    slot: OwnedSemaphorePermit,
) {
    let remote = incoming.link.ends().remote;
    let offer = async {
        let mut socket = socket?;
        let applicant = hear_request(&hub, incoming, &mut socket).await?;
        Ok(Offer { applicant, socket: socket.detach()?, slot })
    };
    match offer.await {
        Ok(offer) => hub.route(offer),
        Err(error) => hub.report(remote, &error),
    }
}

async fn hear_request(
    hub: &Hub,
    mut incoming: Box<Incoming>,
    socket: &mut Socket,
) -> Result<Applicant, Error> {
    loop {
        if let Err(error) = incoming.advance(&hub.local, Instant::now()) {
            // A last word, if the socket takes it at once.
            let _ =
                socket.poll_write(&mut Context::from_waker(Waker::noop()), incoming.link.output());
            return Err(error);
        }
        incoming = match incoming.apply() {
            Ok(applicant) => return Ok(applicant),
            Err(incoming) => incoming,
        };
        let deadline = incoming.deadline().into();
        let exchange = poll_fn(|cx| {
            ready!(socket.poll_write(cx, incoming.link.output()))?;
            incoming.link.feed(ready!(socket.poll_read(cx, 0))?);
            Poll::Ready(Ok::<_, Error>(()))
        });
        // The engine reports a missed deadline, on the next turn.
        tokio::time::timeout_at(deadline, exchange).await.unwrap_or(Ok(()))?;
    }
}
