//! The way of one request, and its form in Ceph's dumps.

use std::borrow::Cow;
use std::time::{Duration, Instant, SystemTime};

use osd_net_msgr::messenger::held_message;
use osd_net_msgr::{Arrival, Hold};
use serde_json::{Value, json};

use crate::rados::{OpSummary, OsdOp, RequestId, TraceContext};
use crate::{Connection, EntityAddr, EntityName};

/// Beyond this many of the embedder's events, each new one replaces the latest.
const MAX_EVENTS: usize = 64;

/// Where a request is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The messenger has not dispatched it.
    Held(Hold),
    WaitingForMap,
    /// The service has it.
    Started,
    /// Its reply was queued at this time.
    Replied(Instant),
}

#[derive(Clone)]
pub(in crate::osd) struct Record {
    client: (EntityName, EntityAddr),
    /// This is `None` while the messenger has the request, since it has not been decoded.
    request: Option<(RequestId, OpSummary)>,
    pub(super) arrival: Arrival,
    pub(super) stage: Stage,
    /// When the service got it, or else when it was dispatched.
    pub(super) started: Instant,
    pub(super) done: Option<Instant>,
    rare: Option<Box<RareFields>>,
}

#[derive(Clone, Default)]
struct RareFields {
    trace: Option<TraceContext>,
    events: Vec<(Cow<'static, str>, Instant)>,
}

impl Record {
    #[inline]
    pub(super) fn new(client: (EntityName, EntityAddr), op: &OsdOp, arrival: Arrival) -> Self {
        let traced = |trace| Box::new(RareFields { trace: Some(trace), events: Vec::new() });
        Self {
            client,
            request: Some((op.id(client.0), OpSummary::of(op))),
            arrival,
            stage: Stage::Started,
            started: arrival.dispatched,
            done: None,
            rare: op.trace_context().map(traced),
        }
    }

    /// Returns the record of a connection's next message, if the messenger holds one back.
    pub(in crate::osd) fn held_on(connection: &Connection) -> Option<Self> {
        let (arrival, hold) = held_message(connection)?;
        let client = (connection.peer_name()?, connection.peer_addr());
        let (stage, started) = (Stage::Held(hold), arrival.dispatched);
        Some(Self { client, request: None, arrival, stage, started, done: None, rare: None })
    }

    pub(super) fn add_event(&mut self, name: Cow<'static, str>, now: Instant) {
        let events = &mut self.rare.get_or_insert_default().events;
        events.truncate(MAX_EVENTS - 1);
        events.push((name, now));
    }

    pub(in crate::osd) fn first_byte(&self) -> Instant {
        self.arrival.first_byte
    }

    /// Returns a key that sorts requests as they have arrived. Those of one read have the same first byte.
    pub(in crate::osd) fn order_of_arrival(&self) -> impl Ord + use<> {
        (self.first_byte(), matches!(self.stage, Stage::Held(_)), self.arrival.dispatched)
    }

    /// Returns the time from the first byte until the request was done, or else until `now`.
    #[inline]
    pub(in crate::osd) fn duration(&self, now: Instant) -> Duration {
        self.done.unwrap_or(now).saturating_duration_since(self.first_byte())
    }

    /// Returns whether the request is from the client with this name, address or IP address.
    pub(in crate::osd) fn is_from(&self, filter: &str) -> bool {
        let (name, addr) = self.client;
        let socket = addr.socket();
        [name.to_string(), self.client_addr(), socket.to_string(), socket.ip().to_string()]
            .contains(&filter.into())
    }

    fn client_addr(&self) -> String {
        format!("{}/{}", self.client.1.socket(), self.client.1.nonce())
    }

    pub(in crate::osd) fn description(&self) -> String {
        match &self.request {
            Some((id, summary)) => format!("osd_op({id} {summary})"),
            None => format!("undispatched({})", self.client.0),
        }
    }

    fn own_events(&self) -> &[(Cow<'static, str>, Instant)] {
        self.rare.as_ref().map_or(&[], |it| &it.events)
    }

    /// Says what the request waits for.
    pub(in crate::osd) fn flag_point(&self) -> &str {
        match self.stage {
            Stage::Replied(_) if self.done.is_some() => "done",
            _ if self.done.is_some() => "ended without a reply from the store",
            Stage::Held(Hold::Bytes) => "waiting for the rest of its bytes",
            Stage::Held(Hold::Memory) => "waiting for memory",
            Stage::Held(Hold::Throttle) => "waiting for the throttle",
            Stage::Held(Hold::Dispatch) => "waiting for dispatch",
            Stage::WaitingForMap => "waiting for the map",
            Stage::Started => {
                self.own_events().last().map_or("waiting for the store", |(name, _)| name)
            }
            Stage::Replied(_) => "waiting in the send queue",
        }
    }

    fn events(&self) -> Vec<(&str, Instant)> {
        let Arrival { first_byte, all_read, dispatched, .. } = self.arrival;
        let mut events = vec![("initiated", first_byte)];
        if !matches!(self.stage, Stage::Held(_)) {
            events.extend([("all_read", all_read), ("dispatched", dispatched)]);
        }
        if matches!(self.stage, Stage::Started | Stage::Replied(_)) {
            events.push(("started", self.started));
        }
        events.extend(self.own_events().iter().map(|(name, at)| (&**name, *at)));
        if let Stage::Replied(at) = self.stage {
            events.push(("reply_queued", at));
        }
        events.extend(self.done.map(|at| ("done", at)));
        events
    }

    /// Returns the seconds that the request has spent in each of its waits.
    fn waits(&self, now: Instant) -> Value {
        let end = self.done.unwrap_or(now);
        let (arrival, started, replied) = match self.stage {
            Stage::Held(hold) => (self.arrival.after(hold, end), end, end),
            Stage::WaitingForMap => (self.arrival, end, end),
            Stage::Started => (self.arrival, self.started, end),
            Stage::Replied(at) => (self.arrival, self.started, at),
        };
        let between = |from, to: Instant| to.saturating_duration_since(from).as_secs_f64();
        json!({
            "memory": arrival.memory_wait.as_secs_f64(),
            "throttle": arrival.throttle_wait.as_secs_f64(),
            "map": between(arrival.dispatched, started),
            "store": between(started, replied),
            "send_queue": between(replied, end),
        })
    }

    /// Returns the keys of Ceph's `OpRequest`, and `waits` and `traceparent`. `date` is that of `now`.
    pub(in crate::osd) fn to_json(&self, (now, date): (Instant, SystemTime)) -> Value {
        let age = |at| now.saturating_duration_since(at);
        let date_of = |at| {
            let date = date.checked_sub(age(at)).unwrap_or(date).max(SystemTime::UNIX_EPOCH);
            humantime::format_rfc3339_micros(date).to_string().replace('Z', "+0000")
        };
        let events = self.events().into_iter().scan(self.first_byte(), |previous, (name, at)| {
            let duration = at.saturating_duration_since(std::mem::replace(previous, at));
            Some(json!({ "event": name, "time": date_of(at), "duration": duration.as_secs_f64() }))
        });
        json!({
            "description": self.description(),
            "initiated_at": date_of(self.first_byte()),
            "age": age(self.first_byte()).as_secs_f64(),
            "duration": self.duration(now).as_secs_f64(),
            "continuous": false,
            "type_data": {
                "flag_point": self.flag_point(),
                "client_info": {
                    "client": self.client.0.to_string(),
                    "client_addr": self.client_addr(),
                    "tid": self.request.as_ref().map_or(0, |(id, _)| id.tid),
                },
                "traceparent": self.rare.as_ref().and_then(|it| it.trace).map(|it| it.to_string()),
                "waits": self.waits(now),
                "events": events.collect::<Value>(),
            },
        })
    }
}
