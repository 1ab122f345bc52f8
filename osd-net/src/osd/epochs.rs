//! The one path by which an OSD map takes effect.
//!
//! For each epoch in turn, the PG tracker takes the map in, then the embedder's `on_osd_map` does, and then its
//! `on_pg_event` hears what has changed. Once the newest has come, the task does this:
//!
//! 1. It gives the tracker what other OSDs and the store have said about PGs, up to that epoch.
//! 2. It replaces the OSD's view, by which requests are admitted, and updates the peers.
//! 3. It answers other OSDs' questions about PGs, or lets their messages through to an embedder that peers.
//!
//! This is a task of its own, because placing many PGs takes too long for a handler.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use tokio::sync::mpsc;

use super::handle::OsdHandle;
use super::peering::{Intervals, PgGate};
use super::peers::PeerTable;
use super::pgs::{News, PgTracker};
use super::refusal::Refusal;
use crate::Connection;
use crate::cluster::MapFollower;
use crate::rados::pg::{Notify, PgInfo, PgMessage, PgNotify, Query, QueryKind, Spg};
use crate::rados::{EncodedMap, ObjectId, OsdMap, PgId};

/// If more inputs than this are waiting, their sender's connection is dropped. It is a notify for each PG of
/// the largest pool that Ceph allows by default.
const MAX_QUEUED: usize = 1 << 16;

pub(super) type MapCallback = Box<dyn Fn(&Arc<OsdMap>, &EncodedMap) + Send + Sync>;

/// Something besides a map that bears on the OSD's PGs.
pub(super) enum Input {
    /// Another OSD has sent this at the given epoch.
    Peering(Connection, u32, Peering),
    /// This news holds from the given epoch on.
    News(u32, News),
}

/// What an OSD that does not peer keeps of the two messages with which peering begins.
pub(super) enum Peering {
    /// The sender's copy of this PG has been written to, or has not.
    Notify {
        pg: PgId,
        is_empty: bool,
    },
    Query(Box<Query>),
}

impl Peering {
    /// Returns `None` for any other message. A query for a log goes to no OSD without a copy.
    pub(super) fn of(message: PgMessage) -> Option<Self> {
        match message {
            PgMessage::Notify(it) => Some(Self::Notify {
                pg: it.pgid.pg,
                is_empty: it.notify.info.last_update == Default::default(),
            }),
            PgMessage::Query(it) if it.query.kind == QueryKind::Info => Some(Self::Query(it)),
            _ => None,
        }
    }
}

/// The queue of the task's inputs.
#[derive(Clone)]
pub(super) struct PgInputs(mpsc::Sender<Input>);

impl PgInputs {
    pub(super) fn new() -> (Self, mpsc::Receiver<Input>) {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        (Self(sender), receiver)
    }

    /// Returns `false` if the queue is full, and the input has been dropped.
    #[must_use]
    pub(super) fn push(&self, input: Input) -> bool {
        !matches!(self.0.try_send(input), Err(mpsc::error::TrySendError::Full(_)))
    }

    /// Gives the tracker news that holds at once. A full queue drops it, so the caller must repeat it.
    pub(super) fn tell(&self, news: News) {
        let _ = self.push(Input::News(0, news));
    }
}

pub(super) struct Epochs {
    osd: OsdHandle,
    table: Weak<PeerTable>,
    follower: MapFollower,
    tracker: PgTracker,
    on_osd_map: MapCallback,
    /// These two serve an embedder that has asked for the events of its PGs.
    gate: Option<Arc<PgGate>>,
    intervals: Intervals,
    /// The inputs that wait for the map of their epoch.
    early: Vec<Input>,
    has_been_up: bool,
}

impl Epochs {
    pub(super) fn new(
        (osd, table): (&OsdHandle, &Arc<PeerTable>),
        follower: MapFollower,
        tracker: PgTracker,
        (on_osd_map, gate): (MapCallback, Option<Arc<PgGate>>),
    ) -> Self {
        let (osd, table) = (osd.clone(), Arc::downgrade(table));
        Self {
            osd,
            table,
            follower,
            tracker,
            on_osd_map,
            gate,
            intervals: Intervals::default(),
            early: Vec::new(),
            has_been_up: false,
        }
    }

    /// Runs until it is aborted. If the follower begins at a stored map, `stored` has the store's PGs.
    pub(super) async fn run(mut self, inputs: mpsc::Receiver<Input>, stored: BTreeSet<PgId>) {
        let first = self.follower.map().clone();
        if first.epoch() > 0 {
            self.tracker.resume(&first, &stored).await;
            self.intervals = Intervals::resume(&first, &self.tracker, &stored);
        }
        match self.gate.clone() {
            Some(gate) => _ = tokio::join!(self.follow(inputs), gate.drop_false_epochs()),
            None => self.follow(inputs).await,
        }
    }

    async fn follow(&mut self, mut inputs: mpsc::Receiver<Input>) {
        loop {
            tokio::select! {
                biased;
                () = self.follower.receive() => {}
                Some(input) = inputs.recv() => self.keep(input),
            }
            while let Ok(input) = inputs.try_recv() {
                self.keep(input);
            }
            self.advance().await;
            // An OSD begins at the monitors' oldest map, and must not act on any but their newest.
            if self.follower.has_caught_up() {
                let queries = self.pass_on_news();
                self.publish().await;
                self.answer(queries);
                let map = self.follower.map();
                self.gate
                    .iter()
                    .for_each(|gate| gate.activate(map, self.tracker.osd().is_up_in(map)));
            }
        }
    }

    fn keep(&mut self, input: Input) {
        match input {
            // An embedder that peers decides about its PGs by itself.
            _ if self.tracker.osd().has_own_peering => {}
            Input::Peering(sender, ..) if self.early.len() >= MAX_QUEUED => {
                self.osd.0.refusals.disconnect(Refusal::PeeringBacklog, &sender)
            }
            input => self.early.push(input),
        }
    }

    /// Takes in each map that has arrived.
    async fn advance(&mut self) {
        let mut old = self.follower.map().clone();
        while let Some(encoded) = self.follower.next_map() {
            let map = self.follower.map().clone();
            self.tracker.advance(&old, &map).await;
            self.osd.0.health.guard("on_osd_map", || (self.on_osd_map)(&map, &encoded));
            if let Some(gate) = &self.gate {
                gate.close().into_iter().for_each(|pg| self.intervals.forget(pg, self.osd.id()));
                gate.announce(&map, self.intervals.advance(&old, &map, &self.tracker).await);
            }
            old = map;
            tokio::task::yield_now().await;
        }
    }

    /// Gives the tracker the inputs whose epoch has come. Returns the queries among them.
    fn pass_on_news(&mut self) -> Vec<(Connection, Box<Query>)> {
        let (map, mut queries) = (self.follower.map(), Vec::new());
        for input in std::mem::take(&mut self.early) {
            match input {
                Input::News(epoch, news) if epoch <= map.epoch() => {
                    self.tracker.handle_news(news, map)
                }
                Input::Peering(sender, epoch, message) if epoch <= map.epoch() => {
                    match (message, sender.peer_name()) {
                        (Peering::Query(query), _) => queries.push((sender, query)),
                        (Peering::Notify { pg, is_empty }, Some(name)) => {
                            self.tracker.handle_notify(name.id() as u32, pg, epoch, is_empty)
                        }
                        _ => {}
                    }
                }
                later => self.early.push(later),
            }
        }
        queries
    }

    async fn publish(&mut self) {
        let (map, osd) = (self.follower.map(), &self.osd.0);
        let (pgs, duties) = self.tracker.assess(map).await;
        let Some(table) = self.table.upgrade() else { return };
        self.has_been_up |= self.tracker.osd().is_up_in(map);
        table.change_map(map, self.has_been_up, || {
            osd.view.replace(map.clone(), duties, |old| old.change_to(pgs, &osd.refusals));
        });
        self.follower.confirm();
    }

    /// A PG that was placed here cannot become active elsewhere until we have said that we have no copy.
    /// This comes after the new view, so that no write is admitted once the answer has gone.
    fn answer(&self, queries: Vec<(Connection, Box<Query>)>) {
        for (primary, query) in
            queries.iter().filter(|(_, it)| self.tracker.has_no_copy(it.pgid.pg))
        {
            let answer = PgMessage::from(no_copy(query, self.follower.map().epoch()));
            let _ = primary.reply(answer.encode(primary.features().unwrap_or(0)));
        }
    }
}

/// Returns the answer of an OSD that has no copy of the PG, and whose map has this epoch.
///
/// Its `last_backfill` calls the copy incomplete. A primary that lacks replicas would otherwise take this OSD
/// into the acting set, whatever CRUSH says, and then wait for it to peer.
fn no_copy(Query { pgid: Spg { pg, .. }, query }: &Query, epoch: u32) -> Notify {
    let info =
        PgInfo { pg: *pg, shard: query.to, last_backfill: ObjectId::MIN, ..PgInfo::default() };
    let (query_epoch, to, from) = (query.epoch_sent, query.from, query.to);
    let notify = PgNotify { query_epoch, epoch_sent: epoch, info, to, from, ..PgNotify::default() };
    Notify { pgid: Spg { pg: *pg, shard: to }, notify }
}
