//! The one path by which an OSD map takes effect.
//!
//! For each epoch in turn, the PG tracker takes the map in, and then the embedder's `on_osd_map` does. Once
//! the newest has come, the task does this:
//!
//! 1. It gives the tracker what other OSDs and the store have said about PGs, up to that epoch.
//! 2. It replaces the OSD's view, by which requests are admitted, and updates the peers.
//! 3. It answers other OSDs' questions about PGs.
//!
//! This is a task of its own, because placing many PGs takes too long for a handler.

use std::sync::{Arc, Weak};

use tokio::sync::mpsc;

use super::handle::OsdHandle;
use super::peers::PeerTable;
use super::pgs::{News, PgTracker};
use super::refusal::Refusal;
use crate::Connection;
use crate::cluster::MapFollower;
use crate::rados::{EncodedMap, OsdMap, PeeringMessage, PgQuery};

/// If more inputs than this are waiting, their sender's connection is dropped. It is a notify for each PG of
/// the largest pool that Ceph allows by default.
const MAX_QUEUED: usize = 1 << 16;

pub(super) type MapCallback = Box<dyn Fn(&Arc<OsdMap>, &EncodedMap) + Send + Sync>;

/// Something besides a map that bears on the OSD's PGs.
pub(super) enum Input {
    Peering(Connection, PeeringMessage),
    /// This news holds from the given epoch on.
    News(u32, News),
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
    /// The inputs that wait for the map of their epoch.
    early: Vec<Input>,
    has_been_up: bool,
}

impl Epochs {
    pub(super) fn new(
        (osd, table): (&OsdHandle, &Arc<PeerTable>),
        follower: MapFollower,
        tracker: PgTracker,
        on_osd_map: MapCallback,
    ) -> Self {
        let (osd, table) = (osd.clone(), Arc::downgrade(table));
        Self { osd, table, follower, tracker, on_osd_map, early: Vec::new(), has_been_up: false }
    }

    /// Runs until it is aborted.
    pub(super) async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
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
            }
        }
    }

    fn keep(&mut self, input: Input) {
        match input {
            // An embedder that peers decides about its PGs by itself.
            _ if self.tracker.osd().has_own_peering => {}
            Input::Peering(sender, _) if self.early.len() >= MAX_QUEUED => {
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
            old = map;
            tokio::task::yield_now().await;
        }
    }

    /// Gives the tracker the inputs whose epoch has come. Returns the queries among them.
    fn pass_on_news(&mut self) -> Vec<(Connection, PgQuery)> {
        let (map, mut queries) = (self.follower.map(), Vec::new());
        for input in std::mem::take(&mut self.early) {
            match input {
                Input::News(epoch, news) if epoch <= map.epoch() => {
                    self.tracker.handle_news(news, map)
                }
                Input::Peering(sender, message) if message.epoch() <= map.epoch() => {
                    match (message, sender.peer_name()) {
                        (PeeringMessage::Query(query), _) => queries.push((sender, query)),
                        (PeeringMessage::Notify(notify), Some(name)) => {
                            self.tracker.handle_notify(name.id() as u32, &notify)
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
    fn answer(&self, queries: Vec<(Connection, PgQuery)>) {
        for (primary, query) in queries.iter().filter(|(_, it)| self.tracker.has_no_copy(it.pg)) {
            let _ = primary.reply(query.answer_no_copy(self.follower.map().epoch()));
        }
    }
}
