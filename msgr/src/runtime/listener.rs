//! Binds a messenger's sockets, and runs the tasks that accept on them.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{mpsc, oneshot};

use super::accept::Protocol;
use super::messenger_state::MessengerState;
use super::router::Router;
use crate::proto::Settings;
use crate::transport::{CmListener, SimulatedLink, mark_packets};
use crate::wire::codec::AddrVec;
use crate::{Counter, EntityAddr, Error, log_limited};

/// The pause after a failed `accept`. The peer stays in the listen backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const CM_RELISTEN_PAUSE: Duration = Duration::from_secs(5);

/// Where a messenger is to listen.
#[derive(Clone, Debug)]
pub struct ListenPlan {
    /// The addresses for msgr2, of which there is at least one.
    pub addrs: Vec<EntityAddr>,
    /// Behind NAT, peers are given this in place of the bound address. Its port may be 0.
    pub announced: Option<SocketAddr>,
    /// The ports to choose from where an address has none. Without a range, the kernel chooses.
    pub ports: Option<RangeInclusive<u16>>,
    /// Whether each IP address gets a second port, for clients that speak msgr1.
    pub has_msgr1: bool,
}

impl From<EntityAddr> for ListenPlan {
    fn from(addr: EntityAddr) -> Self {
        Self { addrs: vec![addr], announced: None, ports: None, has_msgr1: false }
    }
}

/// Listens until the messenger stops. Returns the addresses that peers are given, and those of the
/// sockets for msgr2.
pub(crate) fn listen(
    router: &Arc<Router>,
    plan: &ListenPlan,
) -> Result<(AddrVec, Vec<SocketAddr>), Error> {
    let state = &router.state;
    let runtime = state.spawner.runtime();
    let _on_worker = runtime.enter();
    let (mut addrs, mut listeners) = (AddrVec::default(), Vec::new());
    for addr in &plan.addrs {
        let mut open = |protocol, socket: SocketAddr, announced_port| {
            let failed = |cause| Error::Bind {
                addr: EntityAddr::new(socket, addr.nonce()),
                cause: Arc::new(cause),
            };
            let opened = Listener::open(state, socket, plan.ports.clone());
            let (port, listener) = opened.map_err(failed)?;
            listeners.push((listener, protocol, SocketAddr::new(socket.ip(), port)));
            let port = if announced_port == 0 { port } else { announced_port };
            let mut known_as = plan.announced.unwrap_or(socket);
            known_as.set_port(port);
            Ok::<_, Error>(EntityAddr::new(known_as, addr.nonce()))
        };
        addrs.push_msgr2(open(
            Protocol::Msgr2,
            addr.socket(),
            plan.announced.map_or(0, |it| it.port()),
        )?);
        if plan.has_msgr1 {
            let mut socket = addr.socket();
            socket.set_port(0);
            addrs.push_msgr1(open(Protocol::Msgr1, socket, 0)?);
        }
    }
    if !state.local.set_addrs(addrs.clone()) {
        let cause = io::Error::other("this messenger listens already; make one for each address");
        return Err(Error::Bind { addr: plan.addrs[0], cause: cause.into() });
    }
    let for_msgr2 = listeners.iter().filter(|(_, protocol, _)| *protocol == Protocol::Msgr2);
    let bound = for_msgr2.map(|(.., addr)| *addr).collect();
    for (listener, protocol, _) in listeners {
        runtime.spawn(state.until_stopped(listener.run(router.clone(), protocol)));
    }
    Ok((addrs, bound))
}

enum Listener {
    Tcp(TcpListener),
    Simulated(mpsc::UnboundedReceiver<SimulatedLink>),
}

impl Listener {
    /// Returns the listener with its port.
    fn open(
        state: &MessengerState,
        addr: SocketAddr,
        ports: Option<RangeInclusive<u16>>,
    ) -> io::Result<(u16, Self)> {
        if let Some(host) = &state.simulated_host {
            return host.listen(addr).map(|(port, links)| (port, Self::Simulated(links)));
        }
        let listener = bind_within(addr, ports, &state.local.settings)?;
        Ok((listener.local_addr()?.port(), Self::Tcp(listener)))
    }

    async fn run(self, router: Arc<Router>, protocol: Protocol) {
        match self {
            Self::Tcp(listener) => accept_all(router, listener, protocol).await,
            Self::Simulated(mut links) => {
                while let Some(link) = links.recv().await {
                    router.begin_simulated_handshake(link);
                }
            }
        }
    }
}

/// Listens with rdma_cm too, if the options ask for that. After a failure it goes on trying.
pub(crate) async fn listen_with_cm(router: &Arc<Router>, addr: SocketAddr) -> Result<(), Error> {
    let (state, router) = (&router.state, router.clone());
    if state.connection_manager().is_none() {
        return Ok(());
    }
    // The listener must belong to a worker, since the caller's runtime may have no I/O driver.
    let (tell, outcome) = oneshot::channel();
    state.spawner.runtime().spawn(state.until_stopped(async move {
        let Some(manager) = router.state.connection_manager() else { return };
        let (backlog, mut tell) = (router.state.local.settings.listen_backlog as u32, Some(tell));
        loop {
            let listening = manager.listen(addr, backlog).await;
            if let Some(tell) = tell.take() {
                let _ = tell.send(listening.as_ref().map(drop).map_err(Error::clone));
            }
            if let Ok(listener) = listening {
                accept_all_from_cm(&router, listener).await;
                tracing::warn!("{addr} cannot listen with rdma_cm until its device is back");
            }
            tokio::time::sleep(CM_RELISTEN_PAUSE).await;
        }
    }));
    outcome.await.unwrap_or(Err(Error::Shutdown))
}

async fn accept_all_from_cm(router: &Arc<Router>, listener: Box<dyn CmListener>) {
    loop {
        match listener.next().await {
            Ok(request) => {
                // A stock OSD takes a rejection for our death, so a request waits for a slot, and evicts none.
                let slots = &router.state.dialect_slots;
                let slot = loop {
                    match (!slots.is_full()).then(|| slots.take()) {
                        Some(Ok(slot)) => break slot,
                        _ => tokio::time::sleep(ACCEPT_PAUSE).await,
                    }
                };
                router.begin_cm_handshake(request, slot);
            }
            Err(Error::PeerClosed) => return,
            Err(error) => {
                router.state.counters.add(Counter::AcceptErrors);
                log_limited!(WARN, "cannot accept: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Takes the lowest free port of the range, as Ceph does, if `addr` has none.
fn bind_within(
    mut addr: SocketAddr,
    ports: Option<RangeInclusive<u16>>,
    settings: &Settings,
) -> io::Result<TcpListener> {
    let Some(ports) = ports.filter(|_| addr.port() == 0) else { return bind(addr, settings) };
    for port in ports.clone() {
        addr.set_port(port);
        match bind(addr, settings) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    let (min, max) = ports.into_inner();
    Err(io::Error::other(format!(
        "no port from {min} to {max} is free: widen ms_bind_port_min and ms_bind_port_max"
    )))
}

fn bind(addr: SocketAddr, settings: &Settings) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    mark_packets(&socket, addr.is_ipv6(), settings.marks)?;
    socket.listen(settings.listen_backlog as u32)
}

async fn accept_all(router: Arc<Router>, listener: TcpListener, protocol: Protocol) {
    let mut is_failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, remote)) => {
                is_failing = false;
                router.begin_handshake(stream, remote, protocol);
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                router.state.counters.add(Counter::AcceptErrors);
                if !std::mem::replace(&mut is_failing, true) {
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
