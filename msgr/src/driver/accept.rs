//! Listens, and takes each accepted link through its handshake.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::budget::{Charge, GRAIN};
use super::handshakes::Slot;
use super::hub::Hub;
use super::opening;
use super::pipe::{Detached, Pipe};
use crate::engine::{Applicant, Incoming};
use crate::{Counter, EntityAddr, Error, log_limited};

/// The pause after a failed `accept`. The peer stays in the backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A link on its way to its session.
pub(super) struct Offer {
    pub applicant: Applicant,
    pub pipe: Detached,
    /// Its place among the handshakes in progress.
    pub slot: Slot,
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
                    log_limited!(
                        WARN,
                        "cannot accept: {error}; if files ran out, raise `ulimit -n`"
                    );
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

fn begin(hub: &Arc<Hub>, stream: TcpStream, remote: SocketAddr) {
    let slot = match hub.handshakes.take_slot() {
        Ok(slot) => slot,
        Err(error) => return hub.report_handshake(remote, &error),
    };
    let ours = hub.clone();
    tokio::spawn(until_stopped(hub, async move {
        let offer = async {
            let (incoming, pipe, slot) = opening::accept(&ours, stream, slot).await?;
            hear_request(&ours, incoming, pipe, slot).await
        };
        conclude(&ours, remote, offer.await);
    }));
}

/// Goes on with a handshake whose request was turned down.
pub(super) fn go_on(hub: &Arc<Hub>, incoming: Box<Incoming>, pipe: Detached, slot: Slot) {
    let (ours, remote) = (hub.clone(), incoming.link.ends().remote);
    hub.spawner.runtime().spawn(until_stopped(hub, async move {
        let offer = async { hear_request(&ours, incoming, pipe.attach()?, slot).await };
        conclude(&ours, remote, offer.await);
    }));
}

fn conclude(hub: &Arc<Hub>, remote: SocketAddr, offer: Result<Offer, Error>) {
    match offer {
        Ok(offer) => hub.route(offer),
        Err(error) => hub.report_handshake(remote, &error),
    }
}

async fn hear_request(
    hub: &Hub,
    mut incoming: Box<Incoming>,
    mut pipe: Pipe,
    slot: Slot,
) -> Result<Offer, Error> {
    let mut charge = Charge::new(&hub.budget, Some(&hub.handshake_bytes));
    loop {
        // The bytes are kept twice: in the frame, and for the signature. So are our answers.
        charge.set(2 * (incoming.link.fed() as usize + incoming.link.output().len()));
        charge.check("the memory held for handshakes")?;
        hub.budget.enforce();
        if let Err(error) = incoming.advance(&hub.local, Instant::now()) {
            pipe.write_last_words(incoming.link.output());
            return Err(incoming.cause(error));
        }
        incoming = match incoming.apply() {
            Ok(applicant) => return Ok(Offer { applicant, pipe: pipe.detach()?, slot }),
            Err(incoming) => incoming,
        };
        let deadline = incoming.deadline().into();
        let exchange = poll_fn(|cx| {
            ready!(pipe.poll_write(cx, incoming.link.output()))?;
            // A copy, or each stranger could keep a read buffer alive.
            incoming.link.feed(Bytes::copy_from_slice(&ready!(pipe.poll_read(cx, 0, GRAIN))?));
            Poll::Ready(Ok::<_, Error>(()))
        });
        // The engine reports a missed deadline, on the next turn.
        let exchanged = tokio::time::timeout_at(deadline, slot.guard(exchange)).await;
        exchanged.unwrap_or(Ok(())).map_err(|error| incoming.cause(error))?;
    }
}
