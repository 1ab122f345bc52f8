//! Handles everything that arrives at a heartbeat messenger.
//!
//! On a session that a peer opened, it answers pings and offers of datagrams. On a session that
//! one of our pingers opened, it forwards the responses to that pinger.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use osd_net_msgr::auth::datagram::Nonce;
use osd_net_msgr::log_limited;
use osd_net_msgr::proto::Side;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::liveness::{Liveness, osd_of};
use super::map_sharing::MapSharing;
use super::ud::{self, UdChannel, UdSetup, UdSource};
use crate::rados::{ExtensionMessage, OsdPing, Ping, PingReply, UdParams};
use crate::{Connection, Error, Event, Handler, Message};

/// Each offer costs an address handle, so one session's offers are accepted no faster than this.
const MIN_OFFER_INTERVAL: Duration = Duration::from_millis(100);

/// A peer's response to something that a pinger sent on its session.
pub(super) enum Response {
    /// A `PING_REPLY`, with its round-trip time if that is known.
    PingReply(Option<Duration>),
    /// The answer to the offer that had `offer_nonce`.
    UdAnswer { offer_nonce: Nonce, params: UdParams },
}

pub(super) struct HeartbeatHandler {
    pub(super) liveness: Arc<Liveness>,
    map_sharing: Arc<MapSharing>,
    /// This is `None` unless the messenger's stack is RDMA.
    pub(super) ud_source: Option<UdSource>,
    /// The queue of each pinger, by the id of its connection.
    pub(super) pingers: DashMap<u64, mpsc::Sender<Response>>,
    /// When each OSD of the map last pinged us on a session.
    pub(super) last_pings: DashMap<u32, Instant>,
    /// The latest offer of each peer that has made one, by the id of its connection. Removing an
    /// entry ends the task that answers that peer's datagrams.
    ud_offers: DashMap<u64, watch::Sender<UdParams>>,
}

impl HeartbeatHandler {
    pub(super) fn new(
        liveness: Arc<Liveness>,
        map_sharing: Arc<MapSharing>,
        ud_source: Option<UdSource>,
    ) -> Self {
        Self {
            liveness,
            map_sharing,
            ud_source,
            pingers: DashMap::new(),
            last_pings: DashMap::new(),
            ud_offers: DashMap::new(),
        }
    }

    fn handle_osd_ping(&self, connection: &Connection, front: &Bytes) {
        match OsdPing::decode(front) {
            Ok(OsdPing::Ping(ping)) => self.answer_ping(connection, ping),
            Ok(OsdPing::Reply(reply)) => {
                self.take_reply(connection, &reply);
                self.forward_to_pinger(connection, Response::PingReply(reply.round_trip));
            }
            Ok(OsdPing::YouDied(epoch)) if self.pingers.contains_key(&connection.id()) => {
                self.liveness.record_you_died(epoch);
                if self.liveness.died_after(self.liveness.view.map().epoch(), || false).is_some() {
                    let peer = connection.peer_addr();
                    log_limited!(
                        WARN,
                        "{peer} has seen this OSD down, so nothing is served until the map of epoch {epoch} is here"
                    );
                }
            }
            Ok(_) => {}
            Err(error) => {
                let peer = connection.peer_addr();
                log_limited!(WARN, "{peer}: dropped for a bad MOSDPing: {error}");
                connection.mark_down();
            }
        }
    }

    fn answer_ping(&self, connection: &Connection, ping: Ping) {
        if let Some(reply) = self.liveness.answer(connection, ping) {
            let _ = connection.reply(OsdPing::message(reply));
        }
        let map = self.liveness.view.map();
        self.map_sharing.answer(&map, connection, ping);
        if let Some(sender) = osd_of(connection).filter(|id| map.is_up(*id)) {
            self.last_pings.insert(sender, Instant::now());
        }
    }

    /// Notes the peer's clock, and sends it the maps that it lacks. A peer whose map still shows us down sends no ping, so
    /// only its replies show that it is behind.
    pub(super) fn take_reply(&self, connection: &Connection, reply: &PingReply) {
        self.liveness.record_clock(connection, reply.bounds);
        if let Some(sender) = osd_of(connection) {
            self.map_sharing.share(
                &self.liveness.view.map(),
                sender,
                reply.map_epoch,
                connection.features(),
            );
        }
    }

    /// The response is dropped if the connection has no pinger, or if the pinger's queue is full.
    fn forward_to_pinger(&self, connection: &Connection, response: Response) {
        if let Some(pinger) = self.pingers.get(&connection.id()) {
            let _ = pinger.try_send(response);
        }
    }

    /// Passes an offer to the connection's datagram task, which the first offer starts. Without
    /// RDMA the offer gets no answer, just as from a Ceph OSD.
    fn handle_ud_offer(&self, connection: &Connection, offer: &UdParams) {
        let Some(source) = &self.ud_source else { return };
        // The offer is kept for as long as the session, so it must not share the receive buffer.
        let offer =
            UdParams { nonce: offer.nonce, endpoint: Bytes::copy_from_slice(&offer.endpoint) };
        let offers = self.ud_offers.entry(connection.id()).or_insert_with(|| {
            let (sender, receiver) = watch::channel(UdParams::default());
            tokio::spawn(answer_datagrams(
                self.liveness.clone(),
                self.map_sharing.clone(),
                source.clone(),
                connection.clone(),
                receiver,
            ));
            sender
        });
        offers.send_replace(offer);
    }
}

impl Handler for HeartbeatHandler {
    fn message(&self, connection: &Connection, message: Message) {
        match ExtensionMessage::decode(&message) {
            Some(ExtensionMessage::UdOffer(offer)) => self.handle_ud_offer(connection, &offer),
            Some(ExtensionMessage::UdAnswer { offer_nonce, params }) => {
                self.forward_to_pinger(connection, Response::UdAnswer { offer_nonce, params });
            }
            _ if message.kind == OsdPing::KIND => self.handle_osd_ping(connection, &message.front),
            _ => {}
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.ud_offers.remove(&connection.id());
        }
    }
}

/// Answers the pings that one peer sends as datagrams, until its session ends. Each new offer
/// replaces the channel.
async fn answer_datagrams(
    liveness: Arc<Liveness>,
    map_sharing: Arc<MapSharing>,
    source: UdSource,
    session: Connection,
    mut offers: watch::Receiver<UdParams>,
) {
    let mut channel = None;
    let mut last_offer_at = None;
    loop {
        tokio::select! {
            biased;
            changed = offers.changed() => {
                if changed.is_err() {
                    return;
                }
                if let Some(previous) = last_offer_at.replace(Instant::now()) {
                    sleep_until(previous + MIN_OFFER_INTERVAL).await;
                }
                let offer = offers.borrow_and_update().clone();
                channel = answer_offer(&source, &session, offer).await;
            }
            front = ud::recv_if_open(&mut channel) => {
                if let Ok(OsdPing::Ping(ping)) = OsdPing::decode(&front)
                    && let Some(channel) = &mut channel
                    && let Some(reply) = liveness.answer(&session, ping)
                {
                    channel.send(&reply);
                    map_sharing.answer(&liveness.view.map(), &session, ping);
                }
            }
        }
    }
}

/// Sets up our end of a channel, and sends the answer. If that fails, the answer declines the
/// offer.
async fn answer_offer(
    source: &UdSource,
    session: &Connection,
    offer: UdParams,
) -> Option<UdChannel> {
    let offer_nonce = offer.nonce;
    let set_up = async {
        let setup = UdSetup::new(source).await?;
        let params = setup.params();
        Ok::<_, Error>((params, setup.finish(offer, session, Side::Accepting).await?))
    };
    let (params, channel) = match set_up.await {
        Ok((params, channel)) => (params, Some(channel)),
        Err(error) => {
            log_limited!(DEBUG, "no datagrams for {}: {error}", session.peer_addr());
            (UdParams::default(), None)
        }
    };
    let _ = session.reply(ExtensionMessage::UdAnswer { offer_nonce, params }.encode());
    channel
}
