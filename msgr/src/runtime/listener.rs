//! The task that accepts a messenger's sockets.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};

use super::router::Router;
use crate::{Counter, EntityAddr, log_limited};

/// The pause after a failed `accept`. The peer stays in the listen backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Listens on `addr` until the messenger stops. Returns the address with its port filled in.
pub(crate) fn listen(router: &Arc<Router>, addr: EntityAddr) -> io::Result<EntityAddr> {
    let state = &router.state;
    let runtime = state.spawner.runtime();
    let _on_worker = runtime.enter();
    let socket = if addr.socket().is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr.socket())?;
    let listener = socket.listen(state.local.settings.listen_backlog as u32)?;
    let bound = EntityAddr::new(listener.local_addr()?, addr.nonce());
    if state.local.my_addr.set(bound).is_err() {
        return Err(io::Error::other("this messenger listens already; make one for each address"));
    }
    runtime.spawn(state.until_stopped(accept_all(router.clone(), listener)));
    Ok(bound)
}

async fn accept_all(router: Arc<Router>, listener: TcpListener) {
    let mut is_failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, remote)) => {
                is_failing = false;
                router.begin_handshake(stream, remote);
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
