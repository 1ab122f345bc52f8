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
use crate::messages::mon::Extent;
use crate::messages::osd_state::OsdIdentity;
use crate::messages::{EncodedOsdMaps, OsdMap, PeeringMessage, PgQuery};
use crate::pgs::{OwnPgs, PgTracker};
use crate::{Connection, DecodeError};

pub(super) struct MapFollower {
    client: Arc<MonClient>,
    map: Arc<OsdMap>,
    /// The oldest and the newest epoch that the monitors are known to have.
    monitors_have: (u32, u32),
    /// The id of the session that brings each new map unasked.
    continuous_session: Option<u64>,
    /// This is `None` unless the client is an OSD's.
    osd: Option<(OsdIdentity, PgTracker)>,
    /// The queries that wait for the map of their epoch.
    queries: Vec<(Connection, PgQuery)>,
}

impl MapFollower {
    pub(super) fn new(client: Arc<MonClient>) -> Self {
        let osd = match &client.purpose {
            Purpose::Osd(osd, _) => Some((osd.clone(), PgTracker::new(osd))),
            _ => None,
        };
        Self {
            client,
            map: Arc::default(),
            monitors_have: (0, 0),
            continuous_session: None,
            osd,
            queries: Vec::new(),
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
                    Input::Peering(sender, message) => self.handle_peering(sender, message),
                }
            }
            // An OSD begins at the monitors' oldest map, and must not act on any but their newest.
            if self.map.epoch() >= self.monitors_have.1 {
                self.publish();
                self.answer_queries();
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
        let first_epoch = self.map.epoch();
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
            if let Some((_, tracker)) = &mut self.osd {
                tracker.advance(&self.map, &next).await;
            }
            self.client.next_epoch.store(next.epoch().saturating_add(1), Ordering::Relaxed);
            self.map = Arc::new(next);
            if let Purpose::Osd(_, hooks) = &self.client.purpose {
                hooks.announce(&self.map, &encoded);
            }
            tokio::task::yield_now().await;
        }
        // A monitor would send a continuous subscriber its whole history at once, so that waits until
        // we have caught up.
        let (epoch, is_continuous) =
            (self.map.epoch(), self.continuous_session == Some(session.id()));
        if !is_continuous && epoch >= maps.newest {
            self.continuous_session = Some(session.id());
            request_osd_maps(session, epoch.saturating_add(1), Extent::Continuous);
        } else if !is_continuous && epoch > first_epoch {
            request_osd_maps(session, epoch + 1, Extent::OneMessage);
        }
        Ok(())
    }

    fn handle_peering(&mut self, sender: Connection, message: PeeringMessage) {
        let (Some((OsdIdentity { has_own_peering: false, .. }, tracker)), Some(name)) =
            (&mut self.osd, sender.peer_name())
        else {
            return;
        };
        match message {
            PeeringMessage::Notify(notify) => tracker.handle_notify(name.id() as u32, notify),
            PeeringMessage::Query(query) if self.queries.len() < MAX_QUEUED => {
                self.queries.push((sender, query))
            }
            PeeringMessage::Query(_) => sender.mark_down(),
        }
    }

    /// A PG that was placed here by mistake cannot become active again until we have said that we have
    /// no copy. If we may have one, saying that would lose its objects, so the PG stays blocked.
    fn answer_queries(&mut self) {
        let (Some((_, tracker)), epoch) = (&self.osd, self.map.epoch()) else { return };
        for (primary, query) in self.queries.extract_if(.., |(_, query)| query.epoch <= epoch) {
            if tracker.has_part_in(query.pg) {
                log_limited!(
                    WARN,
                    "PG {} cannot peer while it is placed here, or has objects only here",
                    query.pg
                );
            } else {
                let _ = primary.reply(query.answer_no_copy(epoch));
            }
        }
    }

    fn publish(&self) {
        let up_osd = self.osd.as_ref().filter(|(osd, _)| osd.is_up_in(&self.map));
        let new = up_osd.map(|(_, tracker)| tracker.own_pgs(&self.map)).unwrap_or_default();
        let old = self.client.state.borrow().pgs.clone();
        let pgs = if new.by_id == old.by_id { old.clone() } else { Arc::new(new) };
        warn_of_unserved(&old, &pgs);
        self.client.state.send_modify(|state| {
            (state.osd_map, state.pgs) = (self.map.clone(), pgs);
            state.oldest_epoch = self.monitors_have.0;
        });
    }
}

fn warn_of_unserved(old: &OwnPgs, new: &OwnPgs) {
    let mut changed =
        new.by_id.iter().filter(|(id, pg)| !pg.role.is_served() && old.by_id.get(id) != Some(pg));
    if let Some((id, pg)) = changed.next() {
        let others = changed.count();
        tracing::warn!(
            "PG {id} is {} ({others} more PGs have just become unserved: see `pgs`)",
            pg.role
        );
    }
}
