//! Applies each OSD map in turn, and publishes it together with the OSD's PGs. It also takes what
//! other OSDs say and ask about those PGs, since that must be in step with the maps.
//!
//! This is a task of its own, because placing many PGs takes too long for a handler.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use osd_net_msgr::log_limited;
use tokio::sync::mpsc;

use super::map_queue::{Input, MAX_QUEUED};
use super::mon_client::{MonClient, Purpose, request_osd_maps};
use super::state::View;
use crate::messages::mon::Extent;
use crate::messages::{EncodedMap, EncodedOsdMaps, OsdMap, PeeringMessage, PgQuery};
use crate::pgs::PgTracker;
use crate::{Connection, DecodeError};

pub(super) struct MapFollower {
    client: Arc<MonClient>,
    map: Arc<OsdMap>,
    /// The oldest and the newest epoch that the monitors are known to have.
    monitors_have: (u32, u32),
    /// The id of the session that brings each new map unasked.
    continuous_session: Option<u64>,
    /// The id of the session that was last asked for one message of maps, and the first epoch asked for.
    requested: Option<(u64, u32)>,
    /// This is `None` unless the client is an OSD's.
    tracker: Option<PgTracker>,
    /// The inputs that wait for the map of their epoch.
    early: Vec<Input>,
}

impl MapFollower {
    pub(super) fn new(client: Arc<MonClient>) -> Self {
        let tracker = match &client.purpose {
            Purpose::Osd(osd, support, _) => Some(PgTracker::new(osd.clone(), *support)),
            _ => None,
        };
        Self {
            client,
            map: Arc::default(),
            monitors_have: (0, 0),
            continuous_session: None,
            requested: None,
            tracker,
            early: Vec::new(),
        }
    }

    pub(super) async fn run(mut self, mut queue: mpsc::Receiver<Input>) {
        let mut inputs = Vec::new();
        while queue.recv_many(&mut inputs, MAX_QUEUED).await > 0 {
            for input in inputs.drain(..) {
                match input {
                    Input::Maps(session, maps) => {
                        if let Err(error) = self.apply(&session, &maps).await {
                            self.client.fail_session(&session, &error.into());
                        }
                    }
                    Input::PeerMaps(maps) => self.apply_from_peer(&maps).await,
                    Input::Peering(sender, _) if self.early.len() >= MAX_QUEUED => {
                        sender.mark_down()
                    }
                    other => self.early.push(other),
                }
            }
            // An OSD begins at the monitors' oldest map, and must not act on any but their newest.
            if self.map.epoch() >= self.monitors_have.1 {
                let queries = self.pass_on_news();
                self.publish().await;
                self.answer(queries);
            }
        }
    }

    /// Applies the maps that follow ours. Any that come out of turn are left, since the subscription
    /// brings each epoch in order.
    async fn apply(
        &mut self,
        session: &Connection,
        maps: &EncodedOsdMaps,
    ) -> Result<(), DecodeError> {
        self.monitors_have = (maps.oldest, maps.newest);
        loop {
            let (next, encoded) = match maps.map_after(&self.map) {
                Ok(Some(next)) => next,
                Ok(None) => break,
                Err(error) if maps.has_incremental_after(&self.map) => {
                    let epoch = self.map.epoch();
                    log_limited!(
                        WARN,
                        "fetching the whole OSD map, since the change after epoch {epoch} is of no use: {error}"
                    );
                    self.continuous_session = None;
                    request_osd_maps(session, 0, Extent::OneMessage);
                    return Ok(());
                }
                Err(error) => return Err(error),
            };
            self.advance(next, &encoded).await;
        }
        // A monitor would send a continuous subscriber its whole history at once, so that waits until
        // we have caught up.
        let (epoch, is_continuous) =
            (self.map.epoch(), self.continuous_session == Some(session.id()));
        if !is_continuous && epoch >= maps.newest {
            self.continuous_session = Some(session.id());
            request_osd_maps(session, epoch.saturating_add(1), Extent::Continuous);
        } else if !is_continuous && self.requested != Some((session.id(), epoch + 1)) {
            self.requested = Some((session.id(), epoch + 1));
            request_osd_maps(session, epoch + 1, Extent::OneMessage);
        }
        Ok(())
    }

    /// Applies those of a peer's maps that follow ours. The first ones must come from the monitors.
    async fn apply_from_peer(&mut self, maps: &EncodedOsdMaps) {
        while self.map.epoch() > 0
            && let Ok(Some((next, encoded))) = maps.map_after(&self.map)
        {
            self.advance(next, &encoded).await;
        }
    }

    async fn advance(&mut self, next: OsdMap, encoded: &EncodedMap) {
        if let Some(tracker) = &mut self.tracker {
            tracker.advance(&self.map, &next).await;
        }
        self.client.next_epoch.store(next.epoch().saturating_add(1), Ordering::Relaxed);
        self.map = Arc::new(next);
        if let Purpose::Osd(.., hooks) = &self.client.purpose {
            hooks.announce(&self.map, encoded);
        }
        tokio::task::yield_now().await;
    }

    /// Gives the tracker the inputs whose epoch has come. Returns the queries among them.
    fn pass_on_news(&mut self) -> Vec<(Connection, PgQuery)> {
        let (map, mut queries) = (&self.map, Vec::new());
        let Some(tracker) = self.tracker.as_mut().filter(|it| !it.osd().has_own_peering) else {
            self.early.clear();
            return queries;
        };
        for input in std::mem::take(&mut self.early) {
            match input {
                Input::News(epoch, news) if epoch <= map.epoch() => tracker.handle_news(news, map),
                Input::Peering(sender, message) if message.epoch() <= map.epoch() => {
                    match (message, sender.peer_name()) {
                        (PeeringMessage::Query(query), _) => queries.push((sender, query)),
                        (PeeringMessage::Notify(notify), Some(name)) => {
                            tracker.handle_notify(name.id() as u32, &notify)
                        }
                        _ => {}
                    }
                }
                later => self.early.push(later),
            }
        }
        queries
    }

    /// A PG that was placed here cannot become active elsewhere until we have said that we have no copy.
    /// This comes after the new view, so that no write is admitted behind the answer's back.
    fn answer(&self, queries: Vec<(Connection, PgQuery)>) {
        let Some(tracker) = &self.tracker else { return };
        for (primary, query) in queries.iter().filter(|(_, query)| tracker.has_no_copy(query.pg)) {
            let _ = primary.reply(query.answer_no_copy(self.map.epoch()));
        }
    }

    async fn publish(&self) {
        let old = self.client.state.borrow().view.clone();
        let (by_id, duties) = match &self.tracker {
            Some(tracker) => tracker.assess(&self.map).await,
            None => Default::default(),
        };
        self.client.state.send_modify(|state| {
            old.is_replaced.store(true, Ordering::SeqCst);
            let is_same = by_id == old.pgs.by_id;
            let pgs = if is_same { old.pgs.clone() } else { Arc::new(old.pgs.change_to(by_id)) };
            state.view = Arc::new(View { map: self.map.clone(), pgs, duties, ..View::default() });
            state.oldest_epoch = self.monitors_have.0;
        });
    }
}
