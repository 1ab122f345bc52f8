//! The simulated network: who listens where, and which paths are cut.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use osd_net_msgr::Watched;
use osd_net_msgr::proto::SocketAddrs;
use osd_net_msgr::transport::{SimulatedHost, SimulatedLink};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::host::Host;
use super::pipe::{Pipe, Stream, delay};
use crate::Error;

/// Listeners take their ports from here on, as Ceph's daemons do.
const FIRST_PORT: u16 = 6800;

/// No link is known by its source port, so all have the first that Linux would give.
const SOURCE_PORT: u16 = 32768;

/// The way from one address to another. `None` stands for every address.
type Path = (Option<IpAddr>, Option<IpAddr>);

#[derive(Default)]
pub(super) struct Links {
    listeners: Mutex<BTreeMap<SocketAddr, UnboundedSender<SimulatedLink>>>,
    cuts: Watched<Vec<Path>>,
    streams: Mutex<Vec<OpenStream>>,
}

struct OpenStream {
    from: IpAddr,
    to: IpAddr,
    stream: Weak<Mutex<Stream>>,
}

fn is_cut(cuts: &[Path], from: IpAddr, to: IpAddr) -> bool {
    let matches = |end: Option<IpAddr>, ip| end.is_none_or(|end| end == ip);
    from != to && cuts.iter().any(|(start, end)| matches(*start, from) && matches(*end, to))
}

impl Links {
    /// Holds back all that `from` sends to `to`. `None` stands for every other host.
    pub(super) fn cut(&self, from: Option<Host>, to: Option<Host>) {
        self.change_cuts(|cuts| cuts.push((from.map(Host::ip), to.map(Host::ip))));
    }

    pub(super) fn heal(&self) {
        self.change_cuts(Vec::clear);
    }

    /// Fails each link between two hosts, with all that is on its way.
    pub(super) fn reset(&self, one: Host, other: Host) {
        self.for_each_stream(|from, to, stream| {
            if [(from, to), (to, from)].contains(&(one.ip(), other.ip())) {
                stream.reset();
            }
        });
    }

    fn change_cuts(&self, change: impl FnOnce(&mut Vec<Path>)) {
        self.cuts.update(change);
        let cuts = self.cuts.get();
        self.for_each_stream(|from, to, stream| stream.set_cut(is_cut(&cuts, from, to)));
    }

    fn for_each_stream(&self, mut visit: impl FnMut(IpAddr, IpAddr, &mut Stream)) {
        for OpenStream { from, to, stream } in &*self.streams.lock() {
            stream.upgrade().into_iter().for_each(|stream| visit(*from, *to, &mut stream.lock()));
        }
    }

    fn open_stream(&self, from: IpAddr, to: IpAddr) -> Arc<Mutex<Stream>> {
        let (stream, mut streams) = (Arc::default(), self.streams.lock());
        streams.retain(|open| open.stream.strong_count() > 0);
        streams.push(OpenStream { from, to, stream: Arc::downgrade(&stream) });
        stream
    }
}

/// One host's place on the network.
pub(super) struct Interface {
    pub(super) links: Arc<Links>,
    pub(super) ip: IpAddr,
}

#[async_trait]
impl SimulatedHost for Interface {
    async fn connect(&self, remote: SocketAddr) -> Result<SimulatedLink, Error> {
        let (links, local) = (&self.links, SocketAddr::new(self.ip, SOURCE_PORT));
        let (here, there) = (local.ip(), remote.ip());
        tokio::time::sleep(delay()).await;
        let is_open = |cuts: &Vec<Path>| !is_cut(cuts, here, there) && !is_cut(cuts, there, here);
        links.cuts.wait_for(|cuts| is_open(cuts).then_some(())).await;

        let listener = links.listeners.lock().get(&remote).cloned().ok_or(Error::Refused)?;
        let (out, back) = (links.open_stream(here, there), links.open_stream(there, here));
        let end = |input, output, local, remote| -> SimulatedLink {
            (
                Box::new(Pipe::new(input, output)),
                SocketAddrs { local, remote, starts_on_rdma: false },
            )
        };
        listener.send(end(out.clone(), back.clone(), remote, local)).map_err(|_| Error::Refused)?;
        Ok(end(back, out, local, remote))
    }

    fn listen(&self, addr: SocketAddr) -> io::Result<(u16, UnboundedReceiver<SimulatedLink>)> {
        let mut listeners = self.links.listeners.lock();
        listeners.retain(|_, listener| !listener.is_closed());
        let ports =
            if addr.port() == 0 { FIRST_PORT..=u16::MAX } else { addr.port()..=addr.port() };
        let mut addrs = ports.map(|port| SocketAddr::new(self.ip, port));
        let addr =
            addrs.find(|addr| !listeners.contains_key(addr)).ok_or(io::ErrorKind::AddrInUse)?;
        let (listener, links) = mpsc::unbounded_channel();
        listeners.insert(addr, listener);
        Ok((addr.port(), links))
    }
}
