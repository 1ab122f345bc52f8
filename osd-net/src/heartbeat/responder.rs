//! The handler of a heartbeat messenger. It answers pings, and brings replies to their probes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use osd_net_msgr::auth::datagram::Nonce;
use osd_net_msgr::log_limited;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::Datagrams;
use super::lane::{self, Lane, Proposal};
use super::ping::{self, Heard, Ping};
use crate::cluster::OsdMap;
use crate::note::Note;
use crate::{Connection, Error, Event, Handler, Message};

/// Each offer costs an address handle, so one peer's are taken no faster than this.
const OFFER_PAUSE: Duration = Duration::from_millis(100);

/// What comes back on a session that a probe dialled.
#[derive(Clone)]
pub(super) enum Echo {
    Reply(Option<Duration>),
    Answer { offer: Nonce, half: (Nonce, Bytes) },
}

#[derive(Default)]
pub struct Responder {
    /// The latest, or without a cluster an empty one.
    pub map: Mutex<Arc<OsdMap>>,
    pub(super) datagrams: Option<Datagrams>,
    /// By the connections that we dialled.
    pub(super) probes: DashMap<u64, mpsc::Sender<Echo>>,
    /// The latest offer on each connection that has had one. Removing it ends its lane.
    offers: DashMap<u64, watch::Sender<(Nonce, Bytes)>>,
}

impl Responder {
    pub fn new(datagrams: Option<Datagrams>) -> Self {
        Self { datagrams, ..Self::default() }
    }

    fn answer(&self, connection: &Connection, ping: Ping) {
        let sender = connection.peer_name().and_then(|name| name.id().try_into().ok());
        let obituary = sender.and_then(|sender| ping.obituary(sender, &self.map.lock()));
        for front in std::iter::once(ping.reply()).chain(obituary) {
            let _ = connection.reply(ping::message(front));
        }
    }

    fn pass_on(&self, connection: &Connection, echo: Echo) {
        self.probes
            .get(&connection.id())
            .into_iter()
            .for_each(|probe| _ = probe.try_send(echo.clone()));
    }

    fn take_offer(&self, connection: &Connection, half: (Nonce, Bytes)) {
        let Some(datagrams) = &self.datagrams else { return };
        let offers = self.offers.entry(connection.id()).or_insert_with(|| {
            let (offers, latest) = watch::channel(Default::default());
            tokio::spawn(serve_lanes(datagrams.clone(), connection.clone(), latest));
            offers
        });
        offers.send_replace(half);
    }
}

impl Handler for Responder {
    fn message(&self, connection: &Connection, message: Message) {
        match Note::decode(&message) {
            Some(Note::Offer { nonce, endpoint }) => {
                self.take_offer(connection, (nonce, Bytes::copy_from_slice(&endpoint)));
            }
            Some(Note::Answer { offer, nonce, endpoint }) => {
                self.pass_on(connection, Echo::Answer { offer, half: (nonce, endpoint) });
            }
            _ if message.kind != ping::KIND => {}
            _ => match ping::read(&message.front) {
                Ok(Heard::Ping(ping)) => self.answer(connection, ping),
                Ok(Heard::Reply(round_trip)) => self.pass_on(connection, Echo::Reply(round_trip)),
                Ok(Heard::Other) => {}
                Err(error) => {
                    log_limited!(
                        WARN,
                        "{}: dropped for a bad MOSDPing: {error}",
                        connection.peer_addr()
                    );
                    connection.mark_down();
                }
            },
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if event.is_final() {
            self.offers.remove(&connection.id());
        }
    }
}

/// Answers the pings that come by datagram, on the lane of the latest offer.
async fn serve_lanes(
    datagrams: Datagrams,
    session: Connection,
    mut offers: watch::Receiver<(Nonce, Bytes)>,
) {
    let (mut lane, mut taken_at) = (None::<Lane>, None);
    loop {
        tokio::select! {
            offered = offers.changed() => {
                if offered.is_err() {
                    return;
                }
                if let Some(before) = taken_at.replace(tokio::time::Instant::now()) {
                    tokio::time::sleep_until(before + OFFER_PAUSE).await;
                }
                let half = offers.borrow_and_update().clone();
                lane = accept(&datagrams, &session, half).await;
            }
            content = lane::next_on(&mut lane) => {
                if let (Ok(Heard::Ping(ping)), Some(lane)) = (ping::read(&content), &mut lane) {
                    lane.send(&ping.reply());
                }
            }
        }
    }
}

async fn accept(datagrams: &Datagrams, session: &Connection, half: (Nonce, Bytes)) -> Option<Lane> {
    let offer = half.0;
    let joined = async {
        let ours = Proposal::new(datagrams).await?;
        let answer = Note::Answer { offer, nonce: ours.nonce, endpoint: ours.describe() };
        Ok::<_, Error>((answer, Some(ours.join(half, session, false).await?)))
    };
    let (answer, lane) = joined.await.unwrap_or_else(|error| {
        log_limited!(DEBUG, "no datagrams for {}: {error}", session.peer_addr());
        (Note::Answer { offer, nonce: Nonce::default(), endpoint: Bytes::new() }, None)
    });
    let _ = session.reply(answer.encode());
    lane
}
