//! A TCP proxy that injects faults into the links that pass through it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use osd_net::EntityAddr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// The fault of one link. It happens once `after` bytes have passed in the chosen direction.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub towards_server: bool,
    pub after: u64,
    pub damage: Damage,
}

/// What a fault does to its link.
#[derive(Clone, Copy, Debug)]
pub enum Damage {
    /// Both sockets close.
    Cut,
    /// Nothing more passes in either direction, and both sockets stay open.
    Silence,
    /// One bit is flipped, and the rest passes.
    Corrupt,
}

/// A running proxy, which clients reach at `addr`. Dropping it closes all of its links.
pub struct Proxy {
    pub addr: EntityAddr,
    faults_injected: Arc<AtomicU64>,
    _task: JoinSet<()>,
}

impl Proxy {
    /// Starts a proxy for `server`. Each new link gets the next of `faults`. When they run out,
    /// links pass undamaged.
    pub async fn start(
        server: EntityAddr,
        faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
    ) -> Self {
        let listener = TcpListener::bind((server.socket().ip(), 0)).await.unwrap();
        let (addr, faults_injected) =
            (listener.local_addr().unwrap().into(), Arc::<AtomicU64>::default());
        let (mut faults, count, mut task) =
            (faults.into_iter(), faults_injected.clone(), JoinSet::new());
        task.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                links.spawn(relay(client, server.socket(), faults.next(), count.clone()));
                while links.try_join_next().is_some() {}
            }
        });
        Self { addr, faults_injected, _task: task }
    }

    /// Returns how many faults have happened so far.
    pub fn faults_injected(&self) -> u64 {
        self.faults_injected.load(Ordering::SeqCst)
    }
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    fault: Option<Fault>,
    faults_injected: Arc<AtomicU64>,
) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let silenced = tokio::select! {
        end = forward(from_client, to_server, fault.filter(|it| it.towards_server), &faults_injected) => end,
        end = forward(from_server, to_client, fault.filter(|it| !it.towards_server), &faults_injected) => end,
    };
    if silenced.unwrap_or(false) {
        std::future::pending().await
    }
}

/// Copies one direction of a link until it ends or its fault happens. Returns whether the link must
/// then stay open and silent.
async fn forward(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    fault: Option<Fault>,
    faults_injected: &AtomicU64,
) -> std::io::Result<bool> {
    if let Some(fault) = fault {
        if tokio::io::copy(&mut (&mut from).take(fault.after), &mut to).await? < fault.after {
            return Ok(false);
        }
        // Wait for the byte to damage, so that a fault beyond the end of the traffic is not
        // counted.
        let byte = from.read_u8().await?;
        faults_injected.fetch_add(1, Ordering::SeqCst);
        match fault.damage {
            Damage::Cut => return Ok(false),
            Damage::Silence => return Ok(true),
            Damage::Corrupt => to.write_u8(byte ^ 1 << (fault.after % 8)).await?,
        }
    }
    tokio::io::copy(&mut from, &mut to).await.map(|_| false)
}
