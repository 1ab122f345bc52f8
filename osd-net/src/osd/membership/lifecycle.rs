//! Decides an OSD's state from the newest OSD map. The first row that holds gives the state.
//!
//! | State | Holds when |
//! | --- | --- |
//! | Stopping | The cluster has no place for this process, or the embedder has panicked. This state is final. |
//! | Misplaced | A stock OSD would wait in vain to peer with this one. It then has itself marked down. |
//! | Active | The map shows the OSD up at this process's addresses. |
//! | Held by `noup` | That flag is set for the cluster, the OSD, or a group that it is in. |
//! | Waiting for healthy | Too few peers answer heartbeats. |
//! | Booting | Otherwise. An OSD that is wrongly marked down therefore boots again. |

use std::collections::VecDeque;

use tokio::time::Instant;

use super::metadata::NEWEST_RELEASE;
use crate::osd::pgs::View;
use crate::process::config::Config;
use crate::rados::osd_state::{BootHistory, OsdIdentity};
use crate::rados::{OsdInfo, OsdMap};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum OsdState {
    Booting,
    WaitingForHealthy,
    HeldByNoup,
    Active,
    /// The text names a PG that the OSD would block.
    Misplaced(String),
    /// The text says why.
    Stopping(String),
}

impl OsdState {
    /// Returns the name that Ceph's `status` command has for this state.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Booting => "booting",
            Self::WaitingForHealthy => "waiting_for_healthy",
            Self::HeldByNoup | Self::Misplaced(_) => "preboot",
            Self::Active => "active",
            Self::Stopping(_) => "stopping",
        }
    }

    /// Returns why the OSD is not active, and what to do about that.
    pub(crate) fn reason(&self) -> Option<&str> {
        Some(match self {
            Self::Booting => {
                "the monitors have not marked this OSD up: check that its key has the mon caps `allow profile osd`, and see `ceph log last`"
            }
            Self::WaitingForHealthy => {
                "this OSD stays down until its store is healthy and a third of its peers answer heartbeats: see `peers`, and check this host's network"
            }
            Self::HeldByNoup => {
                "this OSD stays down until the flag noup is unset: see `ceph health detail`"
            }
            Self::Active => return None,
            Self::Misplaced(why) | Self::Stopping(why) => why,
        })
    }
}

pub(super) struct Lifecycle {
    pub(super) osd: OsdIdentity,
    pub(super) history: BootHistory,
    was_up: bool,
    /// Whether the OSD has asked to be marked down, which then does not count against it.
    is_withdrawing: bool,
    /// When the OSD was marked down, within `osd_max_markdown_period`.
    mark_downs: VecDeque<Instant>,
}

impl Lifecycle {
    pub(super) fn new(osd: OsdIdentity) -> Self {
        Self {
            osd,
            history: BootHistory::default(),
            was_up: false,
            is_withdrawing: false,
            mark_downs: VecDeque::new(),
        }
    }

    pub(super) fn advance(
        &mut self,
        View { map, pgs, .. }: &View,
        config: &Config,
        is_healthy: bool,
    ) -> OsdState {
        let outcome = self.check(map, config);
        if let Some((pg, role)) = pgs.misplaced().filter(|_| outcome.is_ok()) {
            self.is_withdrawing = self.was_up;
            return OsdState::Misplaced(format!("this OSD stays down while PG {pg} is {role}"));
        }
        match outcome {
            Err(why) => OsdState::Stopping(why),
            Ok(()) if self.was_up => OsdState::Active,
            Ok(()) if map.has_noup(self.osd.id) => OsdState::HeldByNoup,
            Ok(()) if !is_healthy => OsdState::WaitingForHealthy,
            Ok(()) => OsdState::Booting,
        }
    }

    /// Records whether the OSD is up. Fails if it must stop.
    fn check(&mut self, map: &OsdMap, config: &Config) -> Result<(), String> {
        let (id, info) = (self.osd.id, self.own_entry(map)?);
        let has_been_up = self.history.boot_epoch > 0;
        let was_up = std::mem::replace(&mut self.was_up, self.osd.is_up_in(map));
        if self.was_up {
            let boot_epoch = if has_been_up { self.history.boot_epoch } else { info.up_from };
            self.history = BootHistory { boot_epoch, last_up_epoch: map.epoch() };
        } else if has_been_up && info.is_stopped() {
            return Err(format!("osd.{id} has been stopped with `ceph osd stop`"));
        } else if has_been_up && info.up {
            return Err(format!(
                "another process has booted as osd.{id}, at {}",
                info.public_addr_vec()
            ));
        } else if was_up && !std::mem::take(&mut self.is_withdrawing) {
            self.count_mark_down(config)?;
        }
        Ok(())
    }

    /// Returns the OSD's entry, unless the map is one in which this process cannot serve.
    fn own_entry<'a>(&self, map: &'a OsdMap) -> Result<&'a OsdInfo, String> {
        let OsdIdentity { id, uuid, .. } = &self.osd;
        let (release, (newest, _)) = (map.require_osd_release, NEWEST_RELEASE);
        if release > newest {
            return Err(format!(
                "the cluster requires OSDs of Ceph {release}, and this osd-net speaks up to Ceph {newest}: upgrade it"
            ));
        }
        map.crush().map_err(|why| format!("{why}: upgrade osd-net"))?;
        match map.osd(*id) {
            None => {
                Err(format!("the cluster has no osd.{id}: make it with `ceph osd new {uuid} {id}`"))
            }
            Some(info) if info.is_destroyed() => Err(format!(
                "osd.{id} has been destroyed: make it again with `ceph osd new {uuid} {id}`"
            )),
            Some(info) if info.uuid != *uuid => Err(format!(
                "osd.{id} belongs to {}, not to {uuid}: make an id with `ceph osd new {uuid}`",
                info.uuid
            )),
            Some(info) => Ok(info),
        }
    }

    /// Each boot and each mark-down costs the whole cluster an epoch, so a flapping OSD gives up.
    fn count_mark_down(&mut self, config: &Config) -> Result<(), String> {
        let (limit, period) =
            (config.options.osd_max_markdown_count.0, config.options.osd_max_markdown_period);
        self.mark_downs.retain(|time| time.elapsed() < period);
        self.mark_downs.push_back(Instant::now());
        let (id, count) = (self.osd.id, self.mark_downs.len() as u64);
        if count > limit {
            return Err(format!(
                "osd.{id} has been marked down {count} times within {period:?}, which is more than osd_max_markdown_count: check its network"
            ));
        }
        Ok(())
    }
}
