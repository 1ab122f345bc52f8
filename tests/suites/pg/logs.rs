//! A copy's log and its missing objects, against a model of what its store has.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use osd_net::cluster::PgId;
use osd_net::codec;
use osd_net::osd::ObjectId;
use osd_net::pg::{
    EVersion, Info, Lease, Log, LogEntries, LogEntry, LogOp, PgHistory, PgInfo, PgLease, PgLog,
    PgMessage, PgMeta, PgQuery, Query, QueryKind, RepOp,
};

const PG: PgId = PgId::new(1, 0);

/// A copy whose store has only each object's version.
#[derive(Clone)]
struct Copy {
    meta: PgMeta,
    store: BTreeMap<ObjectId, EVersion>,
}

fn activation(log: PgLog) -> Log {
    let history = PgHistory { epoch_created: 1, same_interval_since: 1, ..PgHistory::default() };
    Log {
        info: PgInfo { pg: PG, last_update: log.head, history, ..PgInfo::default() },
        log,
        ..Log::default()
    }
}

impl Copy {
    fn new() -> Self {
        let mut meta = PgMeta::new(PG);
        meta.take_log(activation(PgLog::default())).unwrap();
        Self { meta, store: BTreeMap::new() }
    }

    fn write(&mut self, rng: &mut Rng, epoch: u32) -> RepOp {
        let object = ObjectId::new(1, rng.u32(..6), "name");
        let version = EVersion { epoch, version: self.meta.log.head.version + 1 };
        let prior_version = self.store.get(&object).copied().unwrap_or_default();
        let op = match rng.u8(..6) {
            0 => LogOp::Error,
            1 if prior_version != EVersion::ZERO => LogOp::Delete,
            _ => LogOp::Modify,
        };
        match op {
            LogOp::Modify => _ = self.store.insert(object.clone(), version),
            LogOp::Delete => _ = self.store.remove(&object),
            _ => {}
        }
        let entry =
            LogEntry { op, object: object.clone(), version, prior_version, ..LogEntry::default() };
        let write = RepOp { object, entries: LogEntries(vec![entry]), ..RepOp::default() };
        self.meta.take_write(&write).unwrap();
        write
    }

    /// Peers with a primary, which sends a summary if the two logs have one head or ours is only ahead.
    fn peer(&mut self, primary: &Self) {
        let (ours, theirs) = (&self.meta.log, &primary.meta.log);
        let divergent = if ours.entries.iter().any(|it| it.version == theirs.head) {
            self.meta.take_info(Info { info: primary.meta.info.clone(), ..Info::default() })
        } else {
            let shared = ours
                .entries
                .iter()
                .rev()
                .map(|it| it.version)
                .find(|it| theirs.entries.iter().any(|e| e.version == *it));
            self.meta.take_log(activation(theirs.after(shared.unwrap_or_default())))
        };
        divergent.unwrap().iter().for_each(|object| _ = self.store.remove(object));
    }

    /// Recovers each missing object with this chance.
    fn recover(&mut self, primary: &Self, rng: &mut Rng, chance: f32) {
        for (object, item) in
            self.meta.missing.objects.clone().into_iter().filter(|_| rng.f32() < chance)
        {
            assert_eq!(primary.store.get(&object), Some(&item.need).filter(|_| !item.is_delete));
            // A partial push builds on the version that the copy claims to have.
            assert!(
                item.clean_regions.new_object || self.store.get(&object) == Some(&item.have),
                "{item:?}"
            );
            match item.is_delete {
                true => self.store.remove(&object),
                false => self.store.insert(object.clone(), item.need),
            };
            self.meta.recovered(&object, item.need);
        }
    }
}

#[test]
fn a_copy_recovers_to_the_primarys_objects_whatever_it_has_missed_or_has_alone() {
    for seed in 0..2000 {
        let (mut rng, mut primary, mut copy) = (Rng::with_seed(seed), Copy::new(), Copy::new());
        for round in 0..5 {
            // The copy follows a primary whose last writes are then given up, and may not get their objects.
            let mut deposed = primary.clone();
            (0..rng.u8(..4)).for_each(|_| _ = deposed.write(&mut rng, 2 * round + 1));
            copy.peer(&deposed);
            copy.recover(&deposed, &mut rng, 0.5);
            (0..rng.u8(..4)).for_each(|_| _ = primary.write(&mut rng, 2 * round + 2));
            copy.peer(&primary);
            assert_eq!(copy.meta.log.entries, primary.meta.log.entries, "seed {seed}");
            let info = &copy.meta.info;
            assert_eq!(
                info.last_complete == info.last_update,
                copy.meta.missing.objects.is_empty(),
                "seed {seed}"
            );
            copy.recover(&primary, &mut rng, if round == 4 { 1.0 } else { 0.5 });
        }
        assert_eq!(copy.store, primary.store, "seed {seed}");
    }
}

#[test]
fn entries_that_do_not_continue_the_log_are_refused_and_change_nothing() {
    let (mut rng, mut primary, mut copy) = (Rng::with_seed(1), Copy::new(), Copy::new());
    let writes = Vec::from_iter((0..5).map(|_| primary.write(&mut rng, 1)));
    copy.meta.take_write(&writes[0]).unwrap();
    let before = copy.meta.clone();
    let gap = copy
        .meta
        .take_log(activation(primary.meta.log.after(writes[2].entries.0[0].version)))
        .unwrap_err();
    assert!(
        gap.to_string().contains("(0'0, 1'1]") && gap.to_string().contains("(1'3, 1'5]"),
        "{gap}"
    );
    assert!(copy.meta.take_write(&writes[0]).is_err());
    assert!(copy.meta.take_info(Info { info: primary.meta.info, ..Info::default() }).is_err());
    assert_eq!(copy.meta, before);
}

#[test]
fn a_trimmed_write_keeps_its_result_and_the_books_survive_encoding() {
    let (mut rng, mut copy) = (Rng::with_seed(1), Copy::new());
    (0..3100).for_each(|_| _ = copy.write(&mut rng, 1));
    copy.meta.trim(EVersion { epoch: 1, version: 3090 });
    let PgLog { entries, dups, .. } = &copy.meta.log;
    assert_eq!((entries.len(), dups.len(), dups[0].version.version), (10, 3000, 91));
    let stored: PgMeta = codec::decode(&codec::encode(&copy.meta)).unwrap();
    assert_eq!((stored.info, stored.log), (copy.meta.info, copy.meta.log));
}

#[test]
fn an_osd_without_a_copy_says_so_whatever_history_it_is_told() {
    let history = PgHistory { epoch_created: 3, ..PgHistory::default() };
    let query = Query {
        pgid: PG.into(),
        query: PgQuery { kind: QueryKind::Info, history, epoch_sent: 7, ..PgQuery::default() },
    };
    let PgMessage::Notify(answer) = PgMeta::new(PG).answer(&query, 8) else { panic!("no notify") };
    assert_eq!(
        (answer.notify.info.exists(), answer.notify.query_epoch, answer.notify.epoch_sent),
        (false, 7, 8)
    );
}

#[test]
fn a_lease_is_acknowledged_on_the_primarys_clock_and_never_shortened() {
    let mut meta = Copy::new().meta;
    let mut take = |seconds| {
        let lease =
            PgLease { readable_until_ub: Duration::from_secs(seconds), ..PgLease::default() };
        meta.take_lease(&Lease { lease, ..Lease::default() }, 1)
            .lease_ack
            .readable_until_ub
            .as_secs()
    };
    assert_eq!([take(900), take(800), take(1000)], [900, 900, 1000]);
}
