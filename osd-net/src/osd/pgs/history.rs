//! Which OSDs may have the objects of one placement group.
//!
//! The monitors keep every map since each PG was last clean, so those maps show every such OSD. Ceph
//! calls the same knowledge a PG's *past intervals*. An OSD counts from when it is in the acting set,
//! until it says that its copy is empty. If its store is gone before that, the PG is lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::rados::osd_state::{OsdIdentity, StoreKind};
use crate::rados::{OsdMap, PgMapping, Pool};

#[derive(Clone, Default)]
pub(super) struct History {
    /// The other OSDs that may have objects.
    pub(super) holders: BTreeMap<u32, Holder>,
    /// The PG's present OSDs, unless it cannot be placed.
    pub(super) mapping: Option<PgMapping>,
    /// The OSD that was last the primary, apart from this one.
    pub(super) other_primary: Option<u32>,
    /// This is [`OwnPg::resend_epoch`](super::OwnPg::resend_epoch).
    pub(super) resend_epoch: u32,
    /// The latest epoch at which objects may have been lost, and the OSD whose store had them.
    pub(super) lost: Option<(u32, u32)>,
    /// The latest epoch at which an operator has given such objects up.
    pub(super) given_up_at: Option<u32>,
    /// Whether this process has admitted a write to the PG, or has found its objects in the store. A PG that
    /// splits shares the flag with its children.
    pub(super) is_written: Arc<AtomicBool>,
    earlier: EarlierProcess,
    /// Whether the previous map had the PG on an earlier process of this OSD, whose store is gone.
    is_in_lost_store: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Holder {
    /// The latest epoch that is known to have had the OSD in the acting set.
    epoch: u32,
    /// Whether the OSD has said that it has objects.
    pub(super) has_objects: bool,
}

/// Whether an earlier process of this OSD has served the PG, as far as the maps show. If so, its objects
/// are in our store.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum EarlierProcess {
    /// It has not served the PG.
    #[default]
    Absent,
    /// It was the primary after another OSD, which may or may not have said that its copy was empty.
    Successor,
    /// It was the PG's only OSD, and so has served it.
    Sole,
}

impl History {
    /// Returns whether our store has objects of the PG, or is likely to.
    pub(super) fn is_ours(&self) -> bool {
        self.is_written.load(Ordering::SeqCst) || self.earlier == EarlierProcess::Sole
    }

    /// Returns whether our store is certain to have no object of the PG.
    pub(super) fn is_empty_here(&self) -> bool {
        !self.is_written.load(Ordering::SeqCst) && self.earlier == EarlierProcess::Absent
    }

    pub(super) fn primary(&self) -> Option<u32> {
        self.mapping.as_ref()?.acting_primary
    }

    pub(super) fn is_acting(&self, osd: u32) -> bool {
        self.mapping.as_ref().is_some_and(|mapping| mapping.acting_members().any(|it| it == osd))
    }

    /// Takes in the PG's OSDs in `map`.
    pub(super) fn place(
        &mut self,
        mapping: Option<PgMapping>,
        (map, pool): (&OsdMap, &Pool),
        osd: &OsdIdentity,
    ) {
        let was_primary = self.primary() == Some(osd.id);
        let others = mapping.iter().flat_map(PgMapping::acting_members).filter(|it| *it != osd.id);
        let others: Vec<_> = others.collect();
        self.add_holders(others.iter().copied(), map.epoch());
        self.mapping = mapping;
        // The OSD's earlier process, whose store is gone, may have taken writes up to this epoch. Those are
        // lost too, even if an operator has given up older objects with `force-create-pg`.
        if std::mem::take(&mut self.is_in_lost_store) {
            self.lost = Some((map.epoch(), osd.id));
        }
        if self.primary() != Some(osd.id) {
            self.other_primary = self.primary().or(self.other_primary);
            return;
        }
        if !was_primary {
            self.resend_epoch = map.epoch();
        }
        if others.is_empty() && !osd.is_up_in(map) {
            self.note_earlier_process(osd, pool, map.epoch());
        }
    }

    fn note_earlier_process(&mut self, osd: &OsdIdentity, pool: &Pool, epoch: u32) {
        match osd.store {
            StoreKind::Null => {}
            // This holds for a pool of any size, since it may have had the size 1, and so have been served, in
            // maps that the monitors have trimmed.
            StoreKind::New => (self.lost, self.is_in_lost_store) = (Some((epoch, osd.id)), true),
            StoreKind::Kept if pool.size > 1 => {}
            StoreKind::Kept if self.holders.is_empty() => self.earlier = EarlierProcess::Sole,
            StoreKind::Kept => self.earlier = self.earlier.max(EarlierProcess::Successor),
        }
    }

    pub(super) fn add_holders(&mut self, osds: impl Iterator<Item = u32>, epoch: u32) {
        osds.for_each(|osd| self.holders.entry(osd).or_default().epoch = epoch);
    }

    /// Takes in that an OSD's store is gone at `epoch`. If that was an earlier store of our own, the present
    /// one has none of its objects.
    pub(super) fn lose_store_of(&mut self, osd: u32, is_own: bool, epoch: u32) {
        let had_objects = match is_own {
            true => std::mem::take(&mut self.earlier) != EarlierProcess::Absent,
            false => self.holders.remove(&osd).is_some(),
        };
        if had_objects {
            self.lost = Some((epoch, osd));
        }
    }

    /// Takes in what another OSD says about its copy at `epoch`. Our map must be as new.
    pub(super) fn handle_notify(&mut self, osd: u32, epoch: u32, is_empty: bool) {
        if !is_empty {
            self.holders.entry(osd).or_default().has_objects = true;
        } else if !self.is_acting(osd)
            && self.holders.get(&osd).is_some_and(|holder| holder.epoch < epoch)
        {
            self.holders.remove(&osd);
            // No other OSD has objects, so any that the PG has are ours.
            if self.holders.is_empty() && self.earlier == EarlierProcess::Successor {
                self.earlier = EarlierProcess::Sole;
            }
        }
    }

    /// Takes in that the monitors have had the PG created at `epoch`, as `force-create-pg` does. That
    /// gives up what is lost, and what is on OSDs that are down. One that is up is still asked.
    pub(super) fn handle_create(&mut self, epoch: u32, map: &OsdMap) {
        let holders = self.holders.len();
        self.holders.retain(|osd, holder| holder.epoch > epoch || map.is_up(*osd));
        if self.lost.take_if(|(lost_at, _)| *lost_at <= epoch).is_some()
            || self.holders.len() < holders
        {
            self.given_up_at = self.given_up_at.max(Some(epoch));
        }
    }

    /// Takes in whether our store has objects of the PG. If it has, then the PG was not lost with another.
    pub(super) fn handle_count(&mut self, has_objects: bool) {
        self.earlier = EarlierProcess::Absent;
        if has_objects {
            self.is_written.store(true, Ordering::SeqCst);
            self.lost = None;
        }
    }

    /// Takes in the history of a PG that merges into this one.
    pub(super) fn merge(&mut self, source: Self) {
        self.is_written.fetch_or(source.is_written.load(Ordering::SeqCst), Ordering::SeqCst);
        self.earlier = self.earlier.max(source.earlier);
        self.lost = self.lost.max(source.lost);
        for (osd, Holder { epoch, has_objects }) in source.holders {
            let holder = self.holders.entry(osd).or_default();
            holder.epoch = holder.epoch.max(epoch);
            holder.has_objects |= has_objects;
        }
    }
}
