//! The transport of one link: its socket, and the queue pair that it may upgrade to.
//!
//! | Stage | Writes | Reads |
//! | --- | --- | --- |
//! | At first, and after a fallback | TCP | TCP |
//! | After [`UpgradeAction::SwitchWrites`] | RDMA | TCP |
//! | After [`UpgradeAction::SwitchReads`], or from the start in Ceph's dialect | RDMA | RDMA |

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::TcpStream;

use super::qp_setup::QpSetup;
use super::{
    BufferPool, BusyPoll, Hangup, RailStatuses, RdmaProvider, ReadRequest, SendProgress,
    SocketHealth, TcpTransport, Transport, TransportKind, tcp_info, tcp_options,
};
use crate::Error;
use crate::proto::{UpgradeAction, UpgradeOutcome};
use crate::wire::OutBuffer;

pub(crate) struct LinkTransport {
    /// The socket stays open beside a queue pair, because only a socket reports the peer's death.
    /// A link that rdma_cm has connected has none.
    tcp: Option<TcpTransport>,
    rdma: Option<Box<Rdma>>,
    /// This is present while the link may still upgrade.
    qp_setup: Option<Box<QpSetup>>,
}

/// The queue pair of a link whose writes have switched to it.
struct Rdma {
    qp: Box<dyn Transport>,
    /// The socket must take these bytes before anything is written to the queue pair.
    last_on_tcp: OutBuffer,
    has_switched_reads: bool,
}

/// The transport of an accepted link, on its way from the handshake's worker to the session's.
pub(crate) struct DetachedTransport {
    socket: Option<std::net::TcpStream>,
    rdma: Option<Box<Rdma>>,
}

impl DetachedTransport {
    /// Registers the socket with the current worker's runtime.
    pub(crate) fn attach(self) -> io::Result<LinkTransport> {
        let tcp = self.socket.map(TcpStream::from_std).transpose()?.map(Into::into);
        Ok(LinkTransport { tcp, rdma: self.rdma, qp_setup: None })
    }
}

impl LinkTransport {
    pub(crate) fn on_tcp(tcp: TcpTransport) -> Self {
        Self { tcp: Some(tcp), rdma: None, qp_setup: None }
    }

    /// Creates the transport of a link that is on RDMA from its first byte.
    pub(crate) fn on_rdma(tcp: Option<TcpTransport>, qp: Box<dyn Transport>) -> Self {
        let rdma = Rdma { qp, last_on_tcp: OutBuffer::default(), has_switched_reads: true };
        Self { tcp, rdma: Some(Box::new(rdma)), qp_setup: None }
    }

    /// Creates the transport of a link that has no socket, and so can never change to another transport.
    pub(crate) fn without_socket(transport: Box<dyn Transport>) -> Self {
        Self::on_rdma(None, transport)
    }

    /// Deregisters the socket from the current worker's runtime.
    pub(crate) fn detach(self) -> io::Result<DetachedTransport> {
        let socket = self.tcp.map(TcpTransport::into_std).transpose()?;
        Ok(DetachedTransport { socket, rdma: self.rdma })
    }

    /// Has the current worker poll the socket, in place of another. A queue pair wakes its task wherever that is.
    pub(crate) fn register_here(&mut self) -> io::Result<()> {
        self.tcp = self.tcp.take().map(TcpTransport::register_here).transpose()?;
        Ok(())
    }

    /// Gives the link the means to [upgrade](Self::handle_upgrade).
    pub(crate) fn enable_upgrade(&mut self, provider: Arc<dyn RdmaProvider>, local_ip: IpAddr) {
        self.qp_setup = Some(Box::new(QpSetup::new(provider, local_ip)));
    }

    /// Begins a step of the upgrade. [`poll_upgrade`](Self::poll_upgrade) completes the slow ones.
    pub(crate) fn handle_upgrade(&mut self, action: UpgradeAction) {
        let Some(setup) = &mut self.qp_setup else { return };
        match action {
            UpgradeAction::CreateQp => setup.create(),
            UpgradeAction::ConnectQp(peer_endpoint) => setup.connect(peer_endpoint),
            UpgradeAction::Probe(side) => setup.probe(side),
            UpgradeAction::DestroyQp => setup.destroy(),
            UpgradeAction::SwitchWrites(last_on_tcp) => {
                let rdma = |qp| Box::new(Rdma { qp, last_on_tcp, has_switched_reads: false });
                self.rdma = setup.take_probed().map(rdma);
            }
            UpgradeAction::SwitchReads => {
                if let Some(rdma) = &mut self.rdma {
                    rdma.has_switched_reads = true;
                    rdma.qp.on_peer_switched();
                }
                self.qp_setup = None;
            }
        }
    }

    /// Returns the outcome of the upgrade's latest step.
    pub(crate) fn poll_upgrade(&mut self, cx: &mut Context<'_>) -> Poll<UpgradeOutcome> {
        self.qp_setup.as_mut().map_or(Poll::Pending, |setup| setup.poll(cx))
    }

    /// Returns how far the bytes that were written to the socket have come. A queue pair has a
    /// check of its own.
    pub(crate) fn tcp_send_progress(&self, timeout: Duration) -> SendProgress {
        self.tcp
            .as_ref()
            .map_or(SendProgress::Done, |tcp| tcp_info::send_progress(&tcp.stream, timeout))
    }

    /// Returns the counts of the socket, if that carries the messages.
    pub(crate) fn flow_counts(&self, messages: u64) -> Option<crate::fairness::FlowCounts> {
        tcp_info::flow_counts(&self.tcp.as_ref().filter(|_| self.rdma.is_none())?.stream, messages)
    }

    /// Returns what the kernel knows of the peer. Beside a queue pair the socket carries nothing, and ends only
    /// when the peer has gone.
    pub(crate) fn socket_health(&self) -> SocketHealth {
        let health = self.tcp.as_ref().map(|tcp| tcp_info::health(&tcp.stream)).unwrap_or_default();
        match self.rdma {
            Some(_) => {
                SocketHealth { hangup: health.hangup.map(|_| Hangup::Gone), ..Default::default() }
            }
            None => health,
        }
    }

    /// Limits how much the kernel holds of the bytes that wait to be read, and of those that wait to be sent.
    pub(crate) fn limit_socket_buffers(&self, unread: usize, unsent: usize) {
        if let (Some(tcp), None) = (&self.tcp, &self.rdma) {
            // An old kernel keeps only its own limit, and a socket that has failed says so at its next read.
            let _ = tcp_options::limit_recv_buffer(&tcp.stream, unread);
            let _ = tcp_options::limit_unsent(&tcp.stream, unsent);
        }
    }

    /// Limits the bytes a second that the socket sends. A socket that has failed says so at its next read.
    pub(crate) fn pace_socket(&self, rate: Option<u64>) {
        self.tcp.iter().for_each(|tcp| _ = tcp_options::pace(&tcp.stream, rate));
    }

    /// Returns a way for other threads to ask about the socket, if the link has one.
    pub(crate) fn watch_socket(&mut self) -> Option<tcp_info::WatchedSocket> {
        self.tcp.as_mut().map(TcpTransport::watch)
    }

    /// Returns the socket, if a spinning worker should [read it directly](TcpTransport::poll_busily). A
    /// queue pair has [`busy_poll`](Transport::busy_poll) instead.
    pub(crate) fn socket_to_busy_poll(&mut self) -> Option<&mut TcpTransport> {
        self.tcp.as_mut().filter(|_| self.rdma.is_none())
    }

    /// Writes as much as goes without waiting. Call this before the link is dropped for an error
    /// that `out` explains to the peer.
    pub(crate) fn try_write(&mut self, out: &mut OutBuffer) {
        let _ = self.poll_write(&mut Context::from_waker(Waker::noop()), out);
    }

    /// Ends our direction, and waits for the peer to close. If we closed first, the stream could be
    /// reset before the peer has read all of it.
    pub(crate) async fn shutdown(&mut self) -> Result<(), Error> {
        poll_fn(|cx| self.poll_progress(cx)).await?;
        poll_fn(|cx| self.poll_finish(cx)).await?;
        poll_fn(|cx| self.poll_peer_closed(cx)).await
    }

    /// Discards what still arrives, so that the peer is not held up.
    fn poll_peer_closed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Some(rdma) = &mut self.rdma {
            let mut read = rdma.qp.poll_read(cx, ReadRequest::up_to(usize::MAX));
            while let Poll::Ready(Ok(_)) = read {
                read = rdma.qp.poll_read(cx, ReadRequest::up_to(usize::MAX));
            }
            // The peer is shutting down too, and waits for our socket as we wait for its.
            if let Poll::Ready(Err(Error::PeerClosed)) = read {
                let _ = self.tcp.poll_finish(cx);
            }
            let _ = rdma.qp.poll_progress(cx);
            if self.tcp.is_none() {
                return read.map(|it| it.map(drop).or_else(ignore_close));
            }
        }
        self.tcp.as_mut().map_or(Poll::Pending, |tcp| tcp.poll_discard(cx))
    }

    fn qp(&self) -> Option<&dyn Transport> {
        self.rdma.as_ref().map(|rdma| &*rdma.qp)
    }
}

fn ignore_close(error: Error) -> Result<(), Error> {
    if let Error::PeerClosed = error { Ok(()) } else { Err(error) }
}

/// A missing socket brings nothing, and is given nothing to write.
impl Transport for Option<TcpTransport> {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn poll_progress(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        request: ReadRequest<'_>,
    ) -> Poll<Result<Bytes, Error>> {
        self.as_mut().map_or(Poll::Pending, |tcp| tcp.poll_read(cx, request))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        self.as_mut().map_or(Poll::Ready(Ok(())), |tcp| tcp.poll_write(cx, out))
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.as_mut().map_or(Poll::Ready(Ok(())), |tcp| tcp.poll_finish(cx))
    }

    fn has_input(&self) -> bool {
        self.as_ref().is_some_and(Transport::has_input)
    }
}

impl Transport for LinkTransport {
    fn kind(&self) -> TransportKind {
        match &self.rdma {
            Some(rdma) if rdma.has_switched_reads => rdma.qp.kind(),
            _ => self.tcp.kind(),
        }
    }

    fn poll_progress(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(rdma) = &mut self.rdma else { return self.tcp.poll_progress(cx) };
        ready!(self.tcp.poll_write(cx, &mut rdma.last_on_tcp))?;
        rdma.qp.poll_progress(cx)
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        request: ReadRequest<'_>,
    ) -> Poll<Result<Bytes, Error>> {
        let Some(rdma) = self.rdma.as_mut().filter(|rdma| rdma.has_switched_reads) else {
            return self.tcp.poll_read(cx, request);
        };
        if let Poll::Ready(read) = rdma.qp.poll_read(cx, request) {
            return Poll::Ready(read);
        }
        // The socket is read only to learn of its end.
        ready!(self.tcp.poll_read(cx, ReadRequest::up_to(1)))?;
        Poll::Ready(Err(Error::protocol("bytes came over TCP after the switch to RDMA")))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, out: &mut OutBuffer) -> Poll<Result<(), Error>> {
        let Some(rdma) = &mut self.rdma else { return self.tcp.poll_write(cx, out) };
        ready!(self.tcp.poll_write(cx, &mut rdma.last_on_tcp))?;
        rdma.qp.poll_write(cx, out)
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        match &mut self.rdma {
            Some(rdma) => rdma.qp.poll_finish(cx),
            None => self.tcp.poll_finish(cx),
        }
    }

    fn has_input(&self) -> bool {
        self.qp().is_some_and(Transport::has_input) || self.tcp.has_input()
    }

    fn footprint(&self) -> usize {
        self.qp().map_or(0, Transport::footprint)
    }

    fn release_buffers(&mut self) {
        self.rdma.iter_mut().for_each(|rdma| rdma.qp.release_buffers());
    }

    fn needs_keepalives(&self) -> bool {
        self.qp().is_some_and(Transport::needs_keepalives)
    }

    fn rails(&self) -> Option<RailStatuses> {
        self.qp()?.rails()
    }

    fn buffer_pool(&self) -> Option<Arc<dyn BufferPool>> {
        self.qp()?.buffer_pool()
    }

    fn busy_poll(&self) -> Option<Arc<dyn BusyPoll>> {
        self.qp()?.busy_poll()
    }
}
