//! The simulated monitor. It speaks Ceph's messages, and decides each at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{AddrVec, Decoder, Encoder};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::incremental::{self, FSID};
use super::map_draft::MapDraft;
use crate::rados::header::{PAXOS_HEADER_LEN, message, paxos_header};
use crate::rados::mon::*;
use crate::rados::osd_state::*;
use crate::rados::pg::{ClusterLog, ClusterLogLine};
use crate::rados::{CEPH_MSG_OSD_MAP, Errno, OsdMap, PgId, Uuid};
use crate::{Connection, DecodeError, EntityName, Event, Handler, Message};

/// This is the default of Ceph's `mon_osd_min_down_reporters`. A cluster of two OSDs needs only one here.
const MIN_DOWN_REPORTERS: usize = 2;

#[derive(Default)]
pub(super) struct SimulatedMonitor(pub(super) Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    draft: MapDraft,
    pub(super) map: Arc<OsdMap>,
    /// The change that makes each epoch, from the first on.
    incrementals: Vec<Bytes>,
    /// The subscriptions to the OSD map, by the id of the connection.
    subscriptions: BTreeMap<u64, Subscription>,
    /// The OSDs that have reported each OSD as failed.
    reporters: BTreeMap<u32, BTreeSet<u32>>,
    metadata: BTreeMap<u32, BTreeMap<String, String>>,
    config_keys: BTreeMap<String, String>,
    pub(super) log: Vec<String>,
}

struct Subscription {
    session: Connection,
    next_epoch: u32,
    is_for_one_message: bool,
}

impl State {
    /// Makes a new epoch of what `change` does, and sends that to the subscribers.
    pub(super) fn commit<T>(&mut self, change: impl FnOnce(&mut MapDraft) -> T) -> T {
        let (old, mut map) = (self.draft.clone(), OsdMap::clone(&self.map));
        let result = change(&mut self.draft);
        let bytes = incremental::encode(map.epoch() + 1, &old, &self.draft);
        map.apply_incremental(&bytes).expect("the kit encodes what `OsdMap` decodes");
        self.reporters.retain(|osd, _| map.is_up(*osd));
        self.map = map.into();
        self.incrementals.push(bytes);
        self.send_maps();
        result
    }

    /// Makes a new epoch only if `change` changes something, since OSDs repeat their requests.
    pub(super) fn propose(&mut self, change: impl FnOnce(&mut MapDraft)) {
        let mut changed = self.draft.clone();
        change(&mut changed);
        if changed != self.draft {
            self.commit(|draft| *draft = changed);
        }
    }

    fn send_maps(&mut self) {
        let newest = self.map.epoch();
        self.subscriptions.retain(|_, Subscription { session, next_epoch, is_for_one_message }| {
            if *next_epoch > newest {
                return true;
            }
            let maps: Vec<_> =
                (1..).zip(&self.incrementals).skip_while(|it| it.0 < *next_epoch).collect();
            let mut out = Encoder::default();
            out.put(FSID).put(maps).put(0u32).put(1u32).put(newest);
            let _ = session.reply(message(CEPH_MSG_OSD_MAP, (4, 3), &mut out));
            *next_epoch = newest + 1;
            !*is_for_one_message
        });
    }

    fn handle(&mut self, session: &Connection, request: &Message) -> Result<(), DecodeError> {
        let front = &mut Decoder::new(&request.front);
        if request.kind == CEPH_MSG_MON_SUBSCRIBE {
            return self.subscribe(session, front);
        }
        if request.kind == CEPH_MSG_MON_GET_VERSION {
            let (handle, mut out): (u64, _) = (front.get()?, Encoder::default());
            out.put(handle).put(u64::from(self.map.epoch())).put(1u64);
            let _ = session.reply(message(CEPH_MSG_MON_GET_VERSION_REPLY, (2, 1), &mut out));
            return Ok(());
        }
        let (epoch, _): (u32, [u8; PAXOS_HEADER_LEN - 4]) = front.get()?;
        let sender = session.peer_name().map_or(0, |name| name.id() as u32);
        let is_up_here =
            |addrs: &[AddrVec; 4]| addrs[0].msgr2().any(|it| it == session.peer_addr());
        let is_up =
            self.draft.osds.get(&sender).and_then(|it| it.addrs.as_ref()).is_some_and(is_up_here);
        match request.kind {
            MSG_MON_COMMAND => self.run_command(session, request.tid, front)?,
            ClusterLog::KIND => self.append_to_log(front)?,
            MSG_OSD_BOOT if !is_up && !self.draft.has_noup => self.boot(session, front)?,
            // Ceph ignores the rest from an OSD that is down.
            _ if !is_up => {}
            MSG_OSD_MARK_ME_DOWN => self.propose(|map| map.mark_down(sender)),
            MSG_OSD_FAILURE => self.take_failure_report(sender, front)?,
            MSG_OSD_ALIVE => self.propose(|map| raise_up_thru(map, sender, epoch)),
            MSG_OSD_FULL => {
                let (_epoch, bits): (u32, u32) = front.get()?;
                self.propose(|map| map.osds.entry(sender).or_default().fullness = bits);
            }
            MSG_OSD_PGTEMP => {
                let (_epoch, mut wanted): (u32, Vec<(PgId, Vec<u32>)>) = front.get()?;
                let is_forced: bool = front.get()?;
                let primary_of = |pg| self.map.pg_mapping(pg).map(|it| it.acting_primary);
                wanted.retain(|(pg, _)| {
                    primary_of(*pg).is_ok_and(|it| is_forced || it == Some(sender))
                });
                self.propose(|map| {
                    wanted.iter().for_each(|(pg, osds)| map.set_pg_temp(*pg, osds));
                    raise_up_thru(map, sender, epoch);
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn subscribe(
        &mut self,
        session: &Connection,
        front: &mut Decoder<'_>,
    ) -> Result<(), DecodeError> {
        for (series, (start, is_for_one_message)) in front.get::<Vec<(String, (u64, bool))>>()? {
            let out = &mut Encoder::default();
            match &series[..] {
                "monmap" => {
                    _ = session.reply(message(CEPH_MSG_MON_MAP, (1, 1), out.put(empty_mon_map())))
                }
                "config" => _ = session.reply(message(MSG_CONFIG, (1, 1), out.put(0u32))),
                "osdmap" => {
                    let (session, next_epoch) = (session.clone(), start as u32);
                    let subscription = Subscription { session, next_epoch, is_for_one_message };
                    self.subscriptions.insert(subscription.session.id(), subscription);
                    self.send_maps();
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn boot(&mut self, session: &Connection, front: &mut Decoder<'_>) -> Result<(), DecodeError> {
        let (_fsid, (id, stored_epoch)): (Uuid, (u32, u32)) =
            front.versioned("a superblock", 9)?.1.get()?;
        let ((back, cluster), (_boot_epoch, heartbeat)): (_, (u32, _)) = front.get()?;
        self.metadata.insert(id, front.get()?);
        let features = front.get()?;
        self.propose(|map| map.mark_down(id));
        let (epoch, has_been_up) =
            (self.map.epoch(), self.map.osd(id).is_some_and(|it| it.up_from > 0));
        self.commit(|map| {
            let osd = map.osds.entry(id).or_default();
            osd.addrs = Some([session.peer_addr().into(), cluster, heartbeat, back]);
            osd.features = features;
            if stored_epoch == 0 && has_been_up {
                osd.lost_at = epoch;
            }
        });
        Ok(())
    }

    fn take_failure_report(
        &mut self,
        reporter: u32,
        front: &mut Decoder<'_>,
    ) -> Result<(), DecodeError> {
        let ((_fsid, target), (addrs, (epoch, flags))): ((Uuid, u32), (AddrVec, (u32, u8))) =
            front.get()?;
        // A report may be of an earlier process, or from before this one has booted again.
        let osd = self.map.osd(target).filter(|osd| osd.up && osd.up_from <= epoch);
        if osd.is_none_or(|osd| *osd.public_addr_vec() != addrs) {
            return Ok(());
        }
        let reporters = self.reporters.entry(target).or_default();
        if flags & FLAG_FAILED == 0 {
            reporters.remove(&reporter);
            return Ok(());
        }
        reporters.insert(reporter);
        let needed = MIN_DOWN_REPORTERS.min(self.map.up_osds().count() - 1);
        if flags & FLAG_IMMEDIATE != 0 || reporters.len() >= needed {
            self.commit(|map| map.mark_down(target));
        }
        Ok(())
    }

    fn append_to_log(&mut self, front: &mut Decoder<'_>) -> Result<(), DecodeError> {
        let (_fsid, lines): (Uuid, Vec<ClusterLogLine>) = front.get()?;
        self.log.extend(lines.iter().map(|line| String::from_utf8_lossy(&line.text).into()));
        Ok(())
    }

    fn run_command(
        &mut self,
        session: &Connection,
        tid: u64,
        front: &mut Decoder<'_>,
    ) -> Result<(), DecodeError> {
        let (_fsid, parts): (Uuid, Vec<String>) = front.get()?;
        let (result, output) =
            match self.output_of(&serde_json::from_str(&parts.concat()).unwrap_or_default()) {
                Ok(output) => (0, output),
                Err(errno) => (errno.to_result(), String::new()),
            };
        let status =
            "the simulated monitor has only `osd metadata`, `config-key get` and `config-key set`";
        let ack = message(MSG_MON_COMMAND_ACK, (1, 1), paxos_header(0).put(result).put(status));
        let _ = session.reply(ack.with_tid(tid).with_data(output.into_bytes()));
        Ok(())
    }

    fn output_of(&mut self, command: &Value) -> Result<String, Errno> {
        let text = |key| command[key].as_str().map(String::from).ok_or(Errno::INVALID);
        match &text("prefix")?[..] {
            "osd metadata" => {
                let metadata =
                    command["id"].as_u64().and_then(|id| self.metadata.get(&(id as u32)));
                Ok(json!(metadata.ok_or(Errno::NO_ENTRY)?).to_string())
            }
            "config-key get" => self.config_keys.get(&text("key")?).cloned().ok_or(Errno::NO_ENTRY),
            "config-key set" => {
                self.config_keys.insert(text("key")?, text("val")?);
                Ok(String::new())
            }
            _ => Err(Errno::INVALID),
        }
    }
}

/// Builds a monitor on real sockets, whose OSDs are up at these addresses. A benchmark can so have a large map.
#[cfg(feature = "internals")]
pub(crate) fn with_osds(
    network: &crate::Network,
    osds: &[crate::EntityAddr],
) -> Arc<dyn crate::Messenger> {
    let monitor = SimulatedMonitor::default();
    monitor.0.lock().commit(|map| {
        for (addr, id) in osds.iter().zip(0..) {
            map.osds.entry(id).or_default().addrs = Some([*addr; 4].map(Into::into));
        }
    });
    let builder = network.messenger(EntityName::new(crate::EntityType::MON, 0));
    builder.default_policy(crate::Policy::stateless_server()).build(monitor)
}

fn raise_up_thru(map: &mut MapDraft, osd: u32, epoch: u32) {
    let osd = map.osds.entry(osd).or_default();
    osd.up_thru = osd.up_thru.max(epoch);
}

/// Encodes a `MonMap` without monitors, so that its reader stays with the address in `mon_host`.
fn empty_mon_map() -> Bytes {
    let fields = |out: &mut Encoder| {
        out.put(FSID).put([0; 20]).versioned(1, 1, |_| ()).versioned(1, 1, |_| ()).put(0u32);
    };
    Encoder::default().versioned(1, 1, fields).finish()
}

impl Handler for SimulatedMonitor {
    fn message(&self, session: &Connection, request: Message) {
        if let Err(error) = self.0.lock().handle(session, &request) {
            tracing::warn!(
                "the simulated monitor drops a message of type {}: {error}",
                request.kind
            );
        }
    }

    fn event(&self, session: &Connection, event: Event) {
        if event.is_final() {
            self.0.lock().subscriptions.remove(&session.id());
        }
    }
}
