//! Decides whether a request may run. Nothing here does I/O, or changes any state.
//!
//! The checks come in the order of Ceph's `do_op`, so a request with several faults gets the same error.

use std::net::IpAddr;

use super::caps::{Capabilities, Needs};
use super::grant::Context;
use crate::osd::pgs::{Need, OwnPg, PgRole, Support, View};
use crate::osd::refusal::Refusal;
use crate::process::config::Config;
use crate::rados::{Errno, OsdMap, OsdOp, Pool};
use crate::{EntityAddr, EntityName, EntityType};

/// What the rules know of the OSD that applies them.
pub(super) struct Osd {
    pub(super) id: u32,
    pub(super) config: Config,
    pub(super) support: Support,
}

/// What the rules know of the sender of a request.
pub(super) struct Client {
    pub(super) name: EntityName,
    /// The address that the client has given as its own, which is the one that a blocklist names.
    pub(super) addr: EntityAddr,
    /// The address that its socket has. A capability's network must go by this, since the other proves nothing.
    pub(super) ip: IpAddr,
    pub(super) features: u64,
    /// A client that was let in without a key has none to check, and may do anything.
    pub(super) capabilities: Option<Capabilities>,
    /// Whether the client was authenticated from the local keyring, and not by a monitor. That can happen in
    /// the moment before the monitor client starts.
    pub(super) has_local_ticket: bool,
}

pub(super) enum Decision<'a> {
    /// The request runs, in this PG if the OSD is in a cluster. A write that has run gets its first result.
    Run(Option<&'a OwnPg>),
    /// A write that has run gets its first result, and any other is refused.
    OnlyRepeat(Refusal),
    Refuse(Refusal),
}

/// Decides by the map and the PGs in `view`, which must be as new as the client's map. A standalone OSD has no
/// view. `needs` is `None` if the request calls a method that the service does not know.
#[inline]
pub(super) fn decide<'a>(
    osd: &Osd,
    view: Option<&'a View>,
    client: &Client,
    (request, needs): (&OsdOp, Option<&Needs>),
) -> Decision<'a> {
    let decision = || {
        let Some(view) = view else {
            return check_request(osd, None, client, (request, needs))
                .map(|()| Decision::Run(None));
        };
        debug_assert!(request.epoch() <= view.map.epoch(), "a request waits for its map first");
        check_pause(&view.map, client, request)?;
        let (pool, pg) = find_pg(osd.id, view, client, request)?;
        check_cephfs(osd.support, pool, client, request)?;
        check_request(osd, Some(pool), client, (request, needs))?;
        let space = check_space(osd.support, pool, client, request);
        Ok(space.map_or_else(Decision::OnlyRepeat, |()| Decision::Run(Some(pg))))
    };
    decision().unwrap_or_else(Decision::Refuse)
}

/// Checks that the cluster admits the client at all.
#[inline]
pub(super) fn check_client(map: &OsdMap, client: &Client) -> Result<(), Refusal> {
    if client.has_local_ticket {
        return Err(Refusal::LocalTicket);
    }
    if map.is_blocklisted(client.addr) {
        return Err(Refusal::Blocklisted);
    }
    Ok(())
}

/// Returns the request's pool and PG, if the OSD `whoami` serves them to this client. A request that has
/// waited in a queue is put to this test again.
#[inline]
pub(super) fn find_pg<'a>(
    whoami: u32,
    View { map, pgs, .. }: &'a View,
    client: &Client,
    request: &OsdOp,
) -> Result<(&'a Pool, &'a OwnPg), Refusal> {
    check_client(map, client)?;
    let pool = map.pool(request.pool()).ok_or(Refusal::NoPool)?;
    let pg = pgs.by_id.get(&pool.pg_of(request.hash())).ok_or(Refusal::NotPrimary)?;
    // The client sends such a request again by itself. If this attempt ran too, it could overtake an earlier one.
    if pg.has_changed_since(request.epoch()) || (1..pool.resend_epoch).contains(&request.epoch()) {
        return Err(Refusal::OldMap);
    }
    if pg.mapping.acting_primary != Some(whoami) {
        let may_ask_replica = !request.is_write() && request.allows_replica();
        return Err(if may_ask_replica { Refusal::ReplicaRead } else { Refusal::NotPrimary });
    }
    match pg.role {
        PgRole::Sole | PgRole::Peered => {}
        PgRole::Declined(Need::Snapshots) if !request.is_write() && !request.is_ordered() => {}
        _ => return Err(Refusal::PgNotServed),
    }
    if pool.has_eio() { Err(Refusal::PoolFails) } else { Ok((pool, pg)) }
}

/// Clients obey `ceph osd pause` by themselves. So one that cannot be sent the map which pauses them must be
/// made to fetch it.
#[inline]
fn check_pause(map: &OsdMap, client: &Client, request: &OsdOp) -> Result<(), Refusal> {
    let is_unaware = map.pauses(request.is_write())
        && (1..map.epoch()).contains(&request.epoch())
        && map.incrementals_after(request.epoch(), client.features).is_none();
    if is_unaware { Err(Refusal::MapUnknown) } else { Ok(()) }
}

/// CephFS does not survive `EOPNOTSUPP`, so it gets no answer from a service that lacks its operations.
#[inline]
fn check_cephfs(
    support: Support,
    pool: &Pool,
    client: &Client,
    request: &OsdOp,
) -> Result<(), Refusal> {
    let is_of_cephfs = || client.is_mds() || (request.is_file_io() && pool.belongs_to_cephfs());
    if !support.cephfs && is_of_cephfs() { Err(Refusal::NoCephFs) } else { Ok(()) }
}

/// Applies the rules that a standalone OSD has too.
#[inline]
fn check_request(
    Osd { config, support, .. }: &Osd,
    pool: Option<&Pool>,
    client: &Client,
    (request, needs): (&OsdOp, Option<&Needs>),
) -> Result<(), Refusal> {
    request.check_flags().map_err(|_| Refusal::Invalid)?;
    let (needs, context) =
        (needs.ok_or(Refusal::UnknownMethod)?, Context { pool, client_ip: client.ip, config });
    if client.capabilities.as_ref().is_some_and(|caps| !caps.allow(request, needs, context)) {
        return Err(Refusal::NotPermitted);
    }
    check_names(config, request)?;
    if request.has_too_many_keys() {
        return Err(Refusal::TooManyKeys);
    }
    let max_write = config.options.osd_max_write_size.0 << 20;
    if pool.is_some() && request.is_write() && (1..request.data_len() as u64).contains(&max_write) {
        return Err(Refusal::WriteTooLarge);
    }
    // A snapshot that a client manages belongs to one rbd image, and shows only in that image's requests.
    // Those fail, which rbd survives, and the rest of the pool goes on.
    let keeps_old_state = request.is_write() && !request.snap_context().snapshots.is_empty();
    if !support.snapshots && (keeps_old_state || request.snapshot().is_some()) {
        return Err(Refusal::NoSnapshots);
    }
    Ok(())
}

#[inline]
fn check_names(Config { options, .. }: &Config, request: &OsdOp) -> Result<(), Refusal> {
    let name_len = request.object().len().max(request.locator_key().len()) as u64;
    let is_too_long = name_len > options.osd_max_object_name_len.0
        || request.namespace().len() as u64 > options.osd_max_object_namespace_len.0;
    match (is_too_long, request.object().is_empty()) {
        (false, false) => Ok(()),
        _ if request.is_listing() => Ok(()),
        (true, _) => Err(Refusal::NameTooLong),
        (false, true) => Err(Refusal::Invalid),
    }
}

/// Holds back a write to a full pool. One from before the pool was last full is held back too, since its
/// client sends it again.
#[inline]
fn check_space(
    support: Support,
    pool: &Pool,
    client: &Client,
    request: &OsdOp,
) -> Result<(), Refusal> {
    if !request.is_write() || client.may_overfill(request) {
        return Ok(());
    }
    match (pool.fullness(), request.fails_when_full()) {
        // The service then fails the write itself, if it turns out to need room.
        (Some(_), true) if support.growth_check || !request.writes_data() => Ok(()),
        (Some(Errno::OVER_QUOTA), true) => Err(Refusal::OverQuota),
        (Some(_), true) => Err(Refusal::NoSpace),
        (None, true) => Ok(()),
        (None, false) if request.epoch() >= pool.full_epoch => Ok(()),
        (_, false) => Err(Refusal::Full),
    }
}

impl Client {
    #[inline]
    pub(super) fn is_mds(&self) -> bool {
        self.name.kind() == EntityType::MDS
    }

    /// Returns whether a write runs even in a full pool. An MDS must write to its journal to free space.
    #[inline]
    pub(super) fn may_overfill(&self, request: &OsdOp) -> bool {
        request.ignores_fullness() || self.is_mds()
    }

    /// Returns whether the client may send admin commands with `ceph tell`.
    pub(super) fn may_tell(&self) -> bool {
        !self.has_local_ticket
            && self.capabilities.as_ref().is_none_or(|caps| caps.allow_everything(self.ip))
    }
}
