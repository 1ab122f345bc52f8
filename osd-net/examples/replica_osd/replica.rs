//! What the OSD does about each event of its PGs, and each message of their primaries.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, ensure};
use osd_net::OsdHandle;
use osd_net::cluster::{OsdMap, PgId, PgMapping};
use osd_net::osd::ObjectId;
use osd_net::pg::{
    BackfillOp, BackfillReserveOp, Interval, NotSent, PgEvent, PgMessage, PgMeta, Query,
    RecoveryReserveOp, Replier, ScanOp, ScrubMap, ScrubReserveOp, StoredObject,
};
use osd_net::serde_json::{Value, json};
use tokio::sync::watch;

use crate::forgotten::Forgotten;
use crate::hand_over::Unwanted;
use crate::store::Store;

/// These are the defaults of Ceph's `osd_backfill_scan_max` and `osd_recovery_max_chunk`.
const SCAN_MAX: usize = 512;
const PUSH_MAX_BYTES: u64 = 8 << 20;

pub(crate) struct Replica {
    osd: OsdHandle,
    /// The last active map. There is none while the maps from before the boot come.
    map: Option<Arc<OsdMap>>,
    store: Store,
    pgs: BTreeMap<PgId, Pg>,
    forgotten: Forgotten,
    /// The queries of this interval that cannot be answered yet, each with its sender.
    held_queries: BTreeMap<PgId, (u32, Box<Query>)>,
    to_hand_over: watch::Sender<Vec<Unwanted>>,
}

#[derive(Default)]
struct Pg {
    meta: PgMeta,
    mapping: PgMapping,
    /// Whether the PG has been handed over, and has not been active here since.
    was_handed_over: bool,
    objects: Range<ObjectId>,
    temporary_objects: Range<ObjectId>,
}

impl Replica {
    pub(crate) fn new(
        osd: OsdHandle,
        store: Store,
        to_hand_over: watch::Sender<Vec<Unwanted>>,
    ) -> Self {
        let (pgs, forgotten, held_queries) = Default::default();
        Self { osd, map: None, store, pgs, forgotten, held_queries, to_hand_over }
    }

    fn epoch(&self) -> u32 {
        self.map.as_ref().map_or(0, |map| map.epoch())
    }

    pub(crate) fn handle(&mut self, event: PgEvent) -> anyhow::Result<()> {
        match event {
            PgEvent::Interval(interval) => self.begin_interval(&interval)?,
            PgEvent::Split { parent, children, map } => {
                let pool = map.pool(parent.pool).context("a PG has no pool")?;
                let mut unknown = PgMeta::new(parent);
                let whole = self.pgs.get_mut(&parent).map_or(&mut unknown, |pg| &mut pg.meta);
                for meta in whole.split(&children, pool, map.epoch()) {
                    self.forgotten.split(parent, meta.info.pg);
                    self.pgs.insert(meta.info.pg, Pg { meta, ..Pg::default() });
                }
            }
            PgEvent::Merge { target, sources, map } => {
                let pool = map.pool(target.pool).context("a PG has no pool")?;
                let mut metas = Vec::from_iter(
                    [target].iter().chain(&sources).map(|pg| self.pgs.remove(pg).map(|it| it.meta)),
                );
                let first = metas.remove(0);
                let merged = first.and_then(|first| {
                    metas
                        .into_iter()
                        .try_fold(first, |mut all, source| all.merge(source?, pool).then_some(all))
                });
                match merged {
                    Some(meta) => _ = self.pgs.insert(target, Pg { meta, ..Pg::default() }),
                    None => self.store.remove_all(pool.objects_of(target.seed)),
                }
            }
            PgEvent::Deleted(pg) => self.remove(pg),
            PgEvent::MapActive(map) => self.activate_map(map)?,
            PgEvent::Message { message: PgMessage::Remove(it), .. } => {
                it.pgs.iter().for_each(|it| self.remove(it.pg))
            }
            PgEvent::Message { from, message: PgMessage::Query(query) } => {
                self.answer_query(from.id() as u32, query)?
            }
            PgEvent::Message { from, message } => {
                if let Some(answer) =
                    message.pg().map(|pg| self.answer(pg, message)).transpose()?.flatten()
                {
                    self.send(from.id() as u32, answer)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn begin_interval(
        &mut self,
        interval @ Interval { pg, map, mapping, .. }: &Interval,
    ) -> anyhow::Result<()> {
        let (pool, whoami) = (map.pool(pg.pool).context("a PG has no pool")?, self.osd.id());
        if self.map.is_none() {
            self.forgotten.record(interval, whoami);
        }
        self.held_queries.remove(pg);
        let Pg { mut meta, mapping: last, was_handed_over, .. } =
            self.pgs.remove(pg).unwrap_or(Pg { meta: PgMeta::new(*pg), ..Pg::default() });
        let is_primary = mapping.acting_primary == Some(whoami);
        let was_handed_over = !meta.is_active
            && (was_handed_over || (last.acting_primary == Some(whoami) && !is_primary));
        meta.begin_interval(interval);
        // A stock primary gives the PG back to a whole copy that the map prefers, or that is better than its own.
        let would_come_back = mapping.up_primary == Some(whoami) || (is_primary && was_handed_over);
        if would_come_back
            && mapping.up.iter().chain(&mapping.acting).any(|osd| *osd != Some(whoami))
        {
            meta.restart_backfill();
        }
        let (objects, temporary_objects) =
            (pool.objects_of(pg.seed), pool.temporary_objects_of(pg.seed));
        self.store.remove_all(temporary_objects.clone());
        self.pgs.insert(
            *pg,
            Pg { meta, mapping: mapping.clone(), was_handed_over, objects, temporary_objects },
        );
        Ok(())
    }

    fn activate_map(&mut self, map: Arc<OsdMap>) -> anyhow::Result<()> {
        let mut unwanted = Vec::new();
        for (id, Pg { meta, mapping, .. }) in self.pgs.iter().filter(|(_, pg)| !pg.meta.is_active) {
            let pool = map.pool(id.pool).context("a PG has no pool")?;
            ensure!(
                !pool.is_erasure_coded || !mapping.has(self.osd.id()),
                "pool {} is erasure-coded: keep its CRUSH rule off this OSD",
                pool.name
            );
            let has_copy = meta.info.exists();
            match mapping.acting_primary {
                Some(primary) if primary == self.osd.id() => {
                    unwanted.push(Unwanted { pg: *id, mapping: mapping.clone(), has_copy })
                }
                Some(primary) if has_copy => self.send(primary, meta.notify(map.epoch()).into())?,
                _ => {}
            }
        }
        self.to_hand_over.send_replace(unwanted);
        self.map = Some(map);
        std::mem::take(&mut self.held_queries)
            .into_values()
            .try_for_each(|(from, query)| self.answer_query(from, query))
    }

    fn answer_query(&mut self, from: u32, query: Box<Query>) -> anyhow::Result<()> {
        let (id, epoch, started) =
            (query.pgid.pg, self.epoch(), query.query.history.last_epoch_started);
        let mut unknown = PgMeta::new(id);
        let meta = self.pgs.get_mut(&id).map_or(&mut unknown, |pg| &mut pg.meta);
        if !meta.info.exists()
            && self.map.iter().any(|map| self.forgotten.hides_writes(id, started, map))
        {
            self.held_queries.insert(id, (from, query));
            return Ok(());
        }
        let answer = meta.answer(&query, epoch);
        self.send(from, answer)
    }

    fn remove(&mut self, pg: PgId) {
        self.held_queries.remove(&pg);
        let ranges = self.pgs.remove(&pg).map(|it| [it.objects, it.temporary_objects]);
        ranges.into_iter().flatten().for_each(|range| self.store.remove_all(range));
    }

    /// A message that is refused for its epoch is no loss, since a later map has the PG peer again.
    fn send(&self, osd: u32, message: PgMessage) -> anyhow::Result<()> {
        ensure!(self.osd.reply_to(osd, message) != Err(NotSent::TooLarge), NotSent::TooLarge);
        Ok(())
    }

    /// Does what a primary asks, and only then returns the answer.
    fn answer(&mut self, id: PgId, message: PgMessage) -> anyhow::Result<Option<PgMessage>> {
        let (by, store) = (Replier { osd: self.osd.id(), epoch: self.epoch() }, &mut self.store);
        let Some(Pg { meta, mapping, objects, .. }) = self.pgs.get_mut(&id) else {
            return Ok(None);
        };
        let (is_acting, is_preferred) =
            (mapping.acting.contains(&Some(by.osd)), mapping.up_primary == Some(by.osd));
        let within = |from: &ObjectId, to: &ObjectId| {
            from.max(&objects.start).clone()..to.min(&objects.end).clone()
        };
        Ok(match message {
            // The other members notify us while the map makes us the primary.
            _ if mapping.acting_primary == Some(by.osd) => None,
            PgMessage::Log(log) => {
                let started = log.info.last_epoch_started;
                meta.take_log(*log)?.iter().for_each(|divergent| store.remove(divergent));
                meta.activate(started, is_acting, by.epoch).map(Into::into)
            }
            PgMessage::Info(info) => {
                let started = info.info.last_epoch_started;
                meta.take_info(*info)?.iter().for_each(|divergent| store.remove(divergent));
                meta.activate(started, is_acting, by.epoch).map(Into::into)
            }
            // A primary may pull from a stray too. All that follows is only for a copy that it has activated.
            PgMessage::Pull(pull) => {
                let pushes =
                    pull.pulls.iter().map(|it| it.answer(store.get(&it.object), PUSH_MAX_BYTES));
                Some(pull.reply(by, pushes.collect()).into())
            }
            _ if !meta.is_active => None,
            PgMessage::Lease(lease) => Some(meta.take_lease(&lease, by.epoch).into()),
            PgMessage::Trim(trim) => {
                meta.trim(trim.trim_to);
                None
            }
            PgMessage::RepOp(mut write) => {
                meta.take_write(&write)?;
                store.apply(std::mem::take(&mut write.transaction.changes))?;
                store.remove(&write.discard_temp_object);
                Some(write.reply(by, meta.info.last_complete).into())
            }
            PgMessage::UpdateLogMissing(update) => {
                meta.take_entries(&update)?;
                Some(update.reply(meta.info.last_complete).into())
            }
            PgMessage::Push(push) => {
                for part in &push.pushes {
                    store.apply(part.changes()?)?;
                    if part.is_last() {
                        meta.recovered(&part.object, part.recovery_info.version);
                    }
                }
                Some(push.reply(by).into())
            }
            PgMessage::RecoveryDelete(delete) => {
                for (object, version) in &delete.objects {
                    store.remove(object);
                    meta.recovered(object, *version);
                }
                Some(delete.reply(by).into())
            }
            PgMessage::Scan(scan) if scan.op == ScanOp::GetDigest => {
                // An object whose version cannot be read gets the version 0, and so is pushed again.
                let version = |(id, it): (&ObjectId, StoredObject)| {
                    (id.clone(), it.info().unwrap_or_default().version)
                };
                let mut rest = store.list(within(&scan.begin, &ObjectId::MAX)).map(version);
                let versions = rest.by_ref().take(SCAN_MAX).collect();
                Some(
                    scan.reply(by, versions, rest.next().map_or(ObjectId::MAX, |(id, _)| id))
                        .into(),
                )
            }
            PgMessage::BackfillRemove(remove) => {
                remove.objects.iter().for_each(|(object, _)| store.remove(object));
                None
            }
            PgMessage::Backfill(backfill) => {
                (meta.info.last_backfill, meta.info.stats) =
                    (backfill.last_backfill.clone(), backfill.stats.clone());
                (backfill.op == BackfillOp::Finish).then(|| backfill.reply(by).into())
            }
            PgMessage::RepScrub(scrub) => {
                let entries = store
                    .list(within(&scrub.start, &scrub.end))
                    .map(|(id, it)| (id.clone(), it.scrub(scrub.deep)));
                let map = ScrubMap {
                    objects: entries.collect(),
                    valid_through: meta.info.last_update,
                    ..Default::default()
                };
                Some(scrub.reply(by, map).into())
            }
            // Memory is fast enough for any number of turns at once. But a backfill must not end in our being the primary.
            PgMessage::BackfillReserve(it) if it.op == BackfillReserveOp::Request => Some(
                it.reply(
                    by,
                    if is_preferred {
                        BackfillReserveOp::RejectTooFull
                    } else {
                        BackfillReserveOp::Grant
                    },
                )
                .into(),
            ),
            PgMessage::RecoveryReserve(it) if it.op == RecoveryReserveOp::Request => {
                Some(it.reply(by, RecoveryReserveOp::Grant).into())
            }
            PgMessage::ScrubReserve(it) if it.op == ScrubReserveOp::Request => {
                Some(it.reply(by, ScrubReserveOp::Grant).into())
            }
            _ => None,
        })
    }

    pub(crate) fn dump_held_queries(&self) -> Value {
        self.held_queries.keys().map(PgId::to_string).collect()
    }

    /// Describes each copy, with the names that `ceph pg query` has.
    pub(crate) fn dump(&self) -> Value {
        let copies = self.pgs.iter().filter(|(_, pg)| pg.meta.info.exists()).map(
            |(id, Pg { meta, objects, .. })| {
                let past = meta.past_intervals.maybe_went_rw().iter().map(|it| [it.first, it.last]);
                let copy = json!({
                    "active": meta.is_active,
                    "last_update": meta.info.last_update.to_string(),
                    "same_interval_since": meta.info.history.same_interval_since,
                    "past_intervals": Vec::from_iter(past),
                    "num_objects": self.store.list(objects.clone()).count(),
                    "num_missing": meta.missing.objects.len(),
                });
                (id.to_string(), copy)
            },
        );
        Value::Object(copies.collect())
    }
}
