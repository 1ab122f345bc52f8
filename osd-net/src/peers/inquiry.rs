//! Without monitors, a peer is known by its public address alone, and is asked there for the rest.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::{Context, Peer, Table};
use crate::cluster::OsdAddrs;
use crate::heartbeat::is_misconfiguration;
use crate::heartbeat::watch::Side;
use crate::note::{self, Note};
use crate::{
    Cause, Connection, EntityAddr, EntityType, Error, Event, Handler, Inbox, Message, Received,
};

/// How often a peer that is down is asked whether it has new addresses.
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
const FASTEST_RETRY: Duration = Duration::from_millis(20);

pub(super) async fn keep_current(context: &Context, peer: &Peer) {
    let Some(contact) = peer.0.contact else { return };
    loop {
        if peer.is_up() {
            peer.0.roused.notified().await;
            continue;
        }
        let is_stranger = peer.addrs().is_none();
        // Boxed, so that a peer which is up does not keep room for it.
        let answer =
            Box::pin(tokio::time::timeout(context.pulse.patience, ask(context, contact))).await;
        let is_misconfigured = matches!(&answer, Ok(Err(error)) if is_misconfiguration(error));
        take(context, peer, contact, answer.unwrap_or(Ok(None)));
        if is_misconfigured {
            tokio::time::sleep(context.pulse.patience).await;
        }
        // Two peers that can ask and cannot ping would otherwise rouse each other without a pause.
        let pause = context.pulse.interval.min(SLOWEST_RETRY);
        let least = if is_stranger { FASTEST_RETRY } else { pause / 4 };
        tokio::time::sleep(least).await;
        let _ = tokio::time::timeout(pause.saturating_sub(least), peer.0.roused.notified()).await;
    }
}

async fn ask(context: &Context, contact: EntityAddr) -> Result<Option<(u32, OsdAddrs)>, Error> {
    let (handler, inbox) = Inbox::new();
    let messenger = context.network.messenger(context.name).label("inquiry").build(handler);
    let _ = messenger.connect(EntityType::OSD, contact).await?.try_send(Note::Inquiry.encode());
    while let Some(received) = inbox.recv().await {
        match received {
            Received::Message(_, message) => {
                if let Some(Note::Card { osd, addrs }) = Note::decode(&message) {
                    return Ok(Some((osd, addrs)));
                }
            }
            Received::Event(_, Event::Closed(error)) => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

fn take(
    context: &Context,
    peer: &Peer,
    contact: EntityAddr,
    answer: Result<Option<(u32, OsdAddrs)>, Error>,
) {
    let trouble = match &answer {
        Ok(Some((osd, addrs))) if *osd == peer.id() => {
            // A daemon that listens on all its addresses is reached where we have found it.
            let reachable = |addr: EntityAddr| match addr.socket() {
                any if any.ip().is_unspecified() => EntityAddr::new(
                    SocketAddr::new(contact.socket().ip(), any.port()),
                    addr.nonce(),
                ),
                _ => addr,
            };
            peer.move_to(Some(OsdAddrs::new(addrs.all().map(reachable))));
            None
        }
        Ok(Some((osd, _))) => {
            Some(format!("the daemon at {contact} is osd.{osd}: check the number"))
        }
        Ok(None) => {
            Some(format!("{contact} does not give its addresses: is it an osd-net daemon?"))
        }
        Err(error) => Some(format!("{contact}: {error}")),
    };
    let is_refused = matches!(answer, Err(Error::Refused));
    let fails_at_once = is_refused && context.fast_fail && peer.addrs().is_none();
    peer.update(|state| {
        if fails_at_once {
            Side::BOTH.into_iter().for_each(|side| state.watch.fail(side, Cause::Refused));
        }
        if let Some(why) = trouble.as_ref().filter(|_| trouble != state.trouble && !is_refused) {
            tracing::warn!("osd.{}: {why}", peer.id());
        }
        state.trouble = trouble;
    });
}

/// Stands before the embedder's handler on the public messenger, and answers inquiries.
pub(crate) struct Doorman<H> {
    pub handler: H,
    /// Set once the OSD has its addresses.
    pub table: Arc<OnceLock<Weak<Table>>>,
}

impl<H: Handler> Handler for Doorman<H> {
    #[inline]
    fn message(&self, connection: &Connection, message: Message) {
        if message.kind != note::KIND || Note::decode(&message) != Some(Note::Inquiry) {
            return self.handler.message(connection, message);
        }
        let Some(table) = self.table.get().and_then(Weak::upgrade) else {
            return connection.mark_down();
        };
        let card = Note::Card { osd: table.own_id(), addrs: table.addrs };
        let _ = connection.reply(card.encode().with_data(message.data));
        let name = connection.peer_name().filter(|name| name.kind() == EntityType::OSD);
        name.and_then(|name| table.get(name.id().try_into().ok()?))
            .iter()
            .for_each(|it| it.0.roused.notify_one());
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.handler.event(connection, event);
    }
}
