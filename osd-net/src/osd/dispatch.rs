//! The handlers of an OSD's messengers. Each is one `match` on the type of a message.

use std::sync::Arc;

use super::epochs::{Input, Peering, PgInputs};
use super::handle::OsdHandle;
use super::health::Guarded;
use super::peering::PgGate;
use super::peers::answer_addr_request;
use super::pgs::News;
use super::refusal::Refusal;
use super::requests::Rules;
use crate::process::admin::{MAX_REQUEST_BYTES, TellQueue};
use crate::rados::pg::{Create, Notify, PgMessage, Query};
use crate::rados::{CEPH_MSG_OSD_MAP, Command, Errno, ExtensionMessage, OsdOp};
use crate::{Connection, EntityType, Event, Handler, Message};

/// The handler of the public messenger.
pub(super) struct FromClients {
    pub(super) osd: OsdHandle,
    pub(super) rules: Arc<Rules>,
    /// A standalone OSD has none, and its service gets the messages of `ceph tell`.
    pub(super) tell_queue: Option<TellQueue>,
}

impl Handler for FromClients {
    #[inline]
    fn message(&self, connection: &Connection, message: Message) {
        match (message.kind, &self.tell_queue) {
            (OsdOp::KIND, _) => self.rules.handle_request(connection, message),
            (Command::KIND, Some(queue)) => self.handle_command(queue, connection, &message),
            (ExtensionMessage::KIND, _)
                if ExtensionMessage::decode(&message) == Some(ExtensionMessage::AddrRequest) =>
            {
                tell_addrs(&self.osd, connection, message)
            }
            _ => self.rules.handle_other(connection, message),
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.rules.handle_event(connection, event);
    }

    #[inline]
    fn reply_size(&self, message: &Message) -> Option<usize> {
        Some(if message.kind == OsdOp::KIND { self.rules.reply_size(message) } else { 0 })
    }
}

impl FromClients {
    fn handle_command(&self, queue: &TellQueue, connection: &Connection, message: &Message) {
        let (refusals, is_small) =
            (&self.osd.0.refusals, message.front.len() as u64 <= MAX_REQUEST_BYTES);
        match is_small.then(|| Command::decode(message)) {
            Some(Ok(command)) if self.rules.may_tell(connection) => queue.push(connection, command),
            Some(Ok(command)) => {
                refusals.record(Refusal::NotPermitted, connection);
                let why = "this needs a key with the osd caps `allow *`";
                let _ = connection.reply(command.refusal(Errno::NOT_PERMITTED, why));
            }
            _ => refusals.disconnect(Refusal::Malformed, connection),
        }
    }
}

fn tell_addrs(osd: &OsdHandle, connection: &Connection, request: Message) {
    match osd.running() {
        Some(running) => answer_addr_request(&running.table, connection, request),
        // The closed connection makes the peer ask again.
        None => osd.0.refusals.disconnect(Refusal::NotBooted, connection),
    }
}

/// The handler of the cluster messenger. Only OSDs get past it.
pub(super) struct FromOsds {
    pub(super) osd: OsdHandle,
    pub(super) pg_inputs: PgInputs,
    pub(super) gate: Option<Arc<PgGate>>,
    pub(super) embedder: Guarded,
}

impl Handler for FromOsds {
    fn message(&self, connection: &Connection, message: Message) {
        let osd = &self.osd;
        if connection.peer_type() != EntityType::OSD {
            return self.answer_probe(connection, message);
        }
        match message.kind {
            CEPH_MSG_OSD_MAP => {
                let monitor = osd.running().and_then(|running| running.monitor.clone());
                monitor.into_iter().for_each(|monitor| monitor.handle_peers_maps(&message));
            }
            Notify::KIND | Query::KIND if self.gate.is_none() => {
                if let Ok(decoded) = PgMessage::decode(message.clone())
                    && let (epoch, Some(peering)) = (decoded.map_epoch(), Peering::of(decoded))
                    && !self.pg_inputs.push(Input::Peering(connection.clone(), epoch, peering))
                {
                    osd.0.refusals.disconnect(Refusal::PeeringBacklog, connection);
                }
            }
            _ => {}
        }
        match (osd.0.questions.take_answer(connection, message), &self.gate) {
            (Some(message), Some(gate)) if PgMessage::is_kind(message.kind) => {
                gate.handle_message(connection, message)
            }
            (Some(message), _) => self.embedder.message(connection, message),
            (None, _) => {}
        }
    }

    fn event(&self, connection: &Connection, event: Event) {
        if connection.peer_type() != EntityType::OSD {
            return;
        }
        // These events come before any queued message is written to the new socket, so the wrong
        // OSD receives nothing.
        if matches!(event, Event::Connected | Event::Accepted | Event::Resumed)
            && self.osd.running().is_some_and(|it| it.table.has_anothers_addr(connection))
        {
            self.osd.0.refusals.disconnect(Refusal::WrongAddress, connection);
        }
        self.embedder.event(connection, event);
    }
}

impl FromOsds {
    /// Answers the messages with which `osd-netctl` probes the cluster network, and runs no command for them. Any other
    /// message of a client ends its connection.
    fn answer_probe(&self, connection: &Connection, message: Message) {
        if ExtensionMessage::decode(&message) == Some(ExtensionMessage::AddrRequest) {
            return tell_addrs(&self.osd, connection, message);
        }
        let is_command =
            message.kind == Command::KIND && message.front.len() as u64 <= MAX_REQUEST_BYTES;
        match is_command.then(|| Command::decode(&message)) {
            Some(Ok(it)) => {
                _ = connection.reply(it.refusal(Errno::NOT_PERMITTED, "use the public address"))
            }
            _ => self.osd.0.refusals.disconnect(Refusal::NotAnOsd, connection),
        }
    }
}

/// The handler of the manager's messages, and of those from the monitors that the monitor client has no use for.
pub(super) struct FromCluster {
    pub(super) osd: OsdHandle,
    pub(super) pg_inputs: PgInputs,
    pub(super) gate: Option<Arc<PgGate>>,
    pub(super) embedder: Guarded,
}

impl Handler for FromCluster {
    fn message(&self, connection: &Connection, message: Message) {
        let refusals = &self.osd.0.refusals;
        match (&self.gate, message.kind) {
            (Some(gate), kind) if PgMessage::is_kind(kind) => {
                return gate.handle_message(connection, message);
            }
            (None, Create::KIND) if connection.peer_type() == EntityType::MON => {
                let Ok(PgMessage::Create(create)) = PgMessage::decode(message.clone()) else {
                    return refusals.disconnect(Refusal::Malformed, connection);
                };
                let created =
                    News::Created(create.pgs.keys().map(|it| (it.pg, create.map_epoch)).collect());
                if !self.pg_inputs.push(Input::News(create.map_epoch, created)) {
                    refusals.disconnect(Refusal::PeeringBacklog, connection);
                }
            }
            _ => {}
        }
        self.embedder.message(connection, message);
    }

    fn event(&self, connection: &Connection, event: Event) {
        self.embedder.event(connection, event);
    }
}
