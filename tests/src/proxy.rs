//! A TCP proxy that damages the links through it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use osd_net::EntityAddr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// What happens to one link, once `after` bytes have passed in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub towards_server: bool,
    pub after: u64,
    pub harm: Harm,
}

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// Both sockets close.
    Cut,
    /// Nothing more passes in either direction, and both sockets stay open.
    Silence,
    /// One bit is flipped, and the rest passes.
    Corrupt,
}

pub struct Proxy {
    pub addr: EntityAddr,
    struck: Arc<AtomicU64>,
    _task: JoinSet<()>,
}

impl Proxy {
    /// Each link takes the next of `faults`. When those run out, links pass unharmed.
    pub async fn start(
        server: EntityAddr,
        faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
    ) -> Self {
        let listener = TcpListener::bind((server.socket().ip(), 0)).await.unwrap();
        let (addr, struck) = (listener.local_addr().unwrap().into(), Arc::<AtomicU64>::default());
        let (mut faults, count, mut task) = (faults.into_iter(), struck.clone(), JoinSet::new());
        task.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                links.spawn(relay(client, server.socket(), faults.next(), count.clone()));
                while links.try_join_next().is_some() {}
            }
        });
        Self { addr, struck, _task: task }
    }

    /// How many faults have happened.
    pub fn struck(&self) -> u64 {
        self.struck.load(Ordering::SeqCst)
    }
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    fault: Option<Fault>,
    struck: Arc<AtomicU64>,
) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let silenced = tokio::select! {
        end = pass(from_client, to_server, fault.filter(|it| it.towards_server), &struck) => end,
        end = pass(from_server, to_client, fault.filter(|it| !it.towards_server), &struck) => end,
    };
    if silenced.unwrap_or(false) {
        std::future::pending().await
    }
}

/// Says whether the link is to stay open in silence.
async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    fault: Option<Fault>,
    struck: &AtomicU64,
) -> std::io::Result<bool> {
    if let Some(fault) = fault {
        if tokio::io::copy(&mut (&mut from).take(fault.after), &mut to).await? < fault.after {
            return Ok(false);
        }
        // A fault strikes a byte, so that one past the end of the traffic is not counted.
        let byte = from.read_u8().await?;
        struck.fetch_add(1, Ordering::SeqCst);
        match fault.harm {
            Harm::Cut => return Ok(false),
            Harm::Silence => return Ok(true),
            Harm::Corrupt => to.write_u8(byte ^ 1 << (fault.after % 8)).await?,
        }
    }
    tokio::io::copy(&mut from, &mut to).await.map(|_| false)
}
