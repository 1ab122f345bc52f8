//! Binds a messenger's sockets, and runs the tasks that accept on them.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};

use super::accept::Protocol;
use super::router::Router;
use crate::wire::codec::AddrVec;
use crate::{Counter, EntityAddr, Error, log_limited};

/// The pause after a failed `accept`. The peer stays in the listen backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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

/// Listens until the messenger stops. Returns the addresses that peers are given.
pub(crate) fn listen(router: &Arc<Router>, plan: &ListenPlan) -> Result<AddrVec, Error> {
    let state = &router.state;
    let runtime = state.spawner.runtime();
    let _on_worker = runtime.enter();
    let backlog = state.local.settings.listen_backlog as u32;
    let (mut addrs, mut listeners) = (AddrVec::default(), Vec::new());
    for addr in &plan.addrs {
        let mut open = |protocol, socket: SocketAddr, announced_port| {
            let failed = |cause| Error::Bind {
                addr: EntityAddr::new(socket, addr.nonce()),
                cause: Arc::new(cause),
            };
            let listener = bind_within(socket, plan.ports.clone(), backlog).map_err(failed)?;
            let port = if announced_port == 0 {
                listener.local_addr().map_err(failed)?.port()
            } else {
                announced_port
            };
            listeners.push((listener, protocol));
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
    for (listener, protocol) in listeners {
        runtime.spawn(state.until_stopped(accept_all(router.clone(), listener, protocol)));
    }
    Ok(addrs)
}

/// Takes the lowest free port of the range, as Ceph does, if `addr` has none.
fn bind_within(
    mut addr: SocketAddr,
    ports: Option<RangeInclusive<u16>>,
    backlog: u32,
) -> io::Result<TcpListener> {
    let Some(ports) = ports.filter(|_| addr.port() == 0) else { return bind(addr, backlog) };
    for port in ports.clone() {
        addr.set_port(port);
        match bind(addr, backlog) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    let (min, max) = ports.into_inner();
    Err(io::Error::other(format!(
        "no port from {min} to {max} is free: widen ms_bind_port_min and ms_bind_port_max"
    )))
}

fn bind(addr: SocketAddr, backlog: u32) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(backlog)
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
