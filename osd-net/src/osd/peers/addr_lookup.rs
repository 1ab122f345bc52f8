//! Learns the addresses of a standalone peer.
//!
//! Without monitors there is no OSD map, and a peer is known only by its public address. While the
//! peer is not up, it is asked there for all four addresses, since a restart changes them.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::context::PeerContext;
use super::peer::Peer;
use super::table::PeerTable;
use crate::osd::heartbeat::{Cause, is_misconfiguration};
use crate::rados::{ExtensionMessage, OsdAddrs};
use crate::{Connection, EntityAddr, EntityType, Error, Event, Inbox, Message, Received};

/// The longest time between two lookups. A shorter heartbeat interval takes its place.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The shortest time between two lookups of a peer whose addresses are still unknown.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);

/// The id and addresses that the daemon gave, or `None` if it did not answer.
type LookupResult = Result<Option<(u32, OsdAddrs)>, Error>;

/// Keeps a standalone peer's addresses current. For a peer from the OSD map it returns at once.
pub(super) async fn run(context: &PeerContext, peer: &Peer) {
    let Some(lookup_addr) = peer.lookup_addr() else { return };
    let config = &context.config();
    loop {
        if peer.is_up() {
            peer.0.wake_addr_lookup.notified().await;
            continue;
        }
        let had_addrs = peer.addrs().is_some();
        // The future is boxed so that the task of a peer that is up does not reserve room for it.
        let lookup = Box::pin(timeout(config.session_timeout, request_addrs(context, lookup_addr)));
        let result = lookup.await.unwrap_or(Ok(None));
        let is_misconfigured = result.as_ref().is_err_and(is_misconfiguration);
        apply_result(context, peer, lookup_addr, result);
        if is_misconfigured {
            sleep(config.session_timeout).await;
        }

        // A lookup wakes the other side's lookup. The first part of the delay cannot be cut short,
        // or two peers whose pings fail would keep waking each other without a pause.
        let max_delay = config.interval.min(MAX_RETRY_DELAY);
        let min_delay = if had_addrs { max_delay / 4 } else { MIN_RETRY_DELAY };
        sleep(min_delay).await;
        let woken = peer.0.wake_addr_lookup.notified();
        let _ = timeout(max_delay.saturating_sub(min_delay), woken).await;
    }
}

/// Sends an `AddrRequest` from a messenger that lives only for this lookup.
async fn request_addrs(context: &PeerContext, lookup_addr: EntityAddr) -> LookupResult {
    let (handler, inbox) = Inbox::new();
    let messenger = context.network.messenger(context.name).label("inquiry").build(handler);
    let connection = messenger.connect(EntityType::OSD, lookup_addr).await?;
    let _ = connection.try_send(ExtensionMessage::AddrRequest.encode());
    while let Some(received) = inbox.recv().await {
        match received {
            Received::Message(_, message) => {
                if let Some(ExtensionMessage::AddrReply { osd, addrs }) =
                    ExtensionMessage::decode(&message)
                {
                    return Ok(Some((osd, addrs)));
                }
            }
            Received::Event(_, Event::Closed(error)) => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

fn apply_result(context: &PeerContext, peer: &Peer, lookup_addr: EntityAddr, result: LookupResult) {
    let lookup_error = match &result {
        Ok(Some((osd, addrs))) if *osd == peer.id() => {
            let addrs = addrs.to_array().map(|addr| resolve_wildcard(addr, lookup_addr));
            peer.set_addrs(Some(OsdAddrs::from_array(addrs)));
            None
        }
        Ok(Some((osd, _))) => {
            Some(format!("the daemon at {lookup_addr} is osd.{osd}: check the number"))
        }
        Ok(None) => {
            Some(format!("{lookup_addr} does not give its addresses: is it an osd-net daemon?"))
        }
        Err(error) => Some(format!("{lookup_addr}: {error}")),
    };
    let is_refused = matches!(result, Err(Error::Refused));
    // Once the addresses are known, the pingers detect a refusal themselves.
    let fails_fast = is_refused && context.config().fast_fail && peer.addrs().is_none();
    peer.update_state(|state| {
        if fails_fast {
            state.detector.handle_failure_of_both(Cause::Refused);
        }
        // Each new error is logged once. A refusal is left to the peer's `Down` event.
        if let Some(error) = &lookup_error
            && lookup_error != state.lookup_error
            && !is_refused
        {
            tracing::warn!("osd.{}: {error}", peer.id());
        }
        state.lookup_error = lookup_error;
    });
}

/// Answers an `AddrRequest`, from a standalone peer or from `osd-netctl doctor`.
pub(crate) fn answer_addr_request(table: &PeerTable, connection: &Connection, request: Message) {
    let reply = ExtensionMessage::AddrReply { osd: table.whoami(), addrs: table.my_addrs() };
    let _ = connection.reply(reply.encode().with_data(request.data));

    // A peer that asks has probably just started, so its own addresses are looked up now.
    if let Some(name) = connection.peer_name().filter(|name| name.kind() == EntityType::OSD)
        && let Some(peer) = name.id().try_into().ok().and_then(|id| table.get(id))
    {
        peer.0.wake_addr_lookup.notify_one();
    }
}

/// Replaces a wildcard IP address, such as 0.0.0.0, with the one at which the peer was reached.
fn resolve_wildcard(addr: EntityAddr, reached_at: EntityAddr) -> EntityAddr {
    if !addr.socket().ip().is_unspecified() {
        return addr;
    }
    EntityAddr::new(SocketAddr::new(reached_at.socket().ip(), addr.socket().port()), addr.nonce())
}
