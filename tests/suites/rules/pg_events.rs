//! What an embedder that peers hears about its PGs, and when it gets its peers' messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use osd_net::cluster::{ClusterErrorKind, EncodedMap, OsdMap, PgId};
use osd_net::codec::SERVER_TENTACLE;
use osd_net::osd::{ObjectId, Requests};
use osd_net::pg::{
    Change, Create, Lease, NotSent, PgEvent, PgMessage, PgMeta, Remove, RepOp, Transaction,
};
use osd_net::testing::{Host, Simulation};
use osd_net::{Message, OsdBuilder, OsdHandle, OsdNetwork, StartError};
use parking_lot::Mutex;
use tokio::time::sleep;

/// An OSD that records what it hears.
struct Listener {
    network: OsdNetwork,
    osd: OsdHandle,
    events: Arc<Mutex<Vec<PgEvent>>>,
}

impl Listener {
    async fn start(builder: OsdBuilder) -> Self {
        let (events, clients) =
            (Arc::<Mutex<Vec<_>>>::default(), Requests::none(&builder.handle()));
        let heard = events.clone();
        let network =
            builder.on_pg_event(move |it| heard.lock().push(it)).start(clients, ()).await.unwrap();
        Self { osd: network.handle(), network, events }
    }

    /// Returns what has happened to PGs since the last call.
    fn changes(&self) -> Vec<String> {
        let list = |pgs: &[PgId]| Vec::from_iter(pgs.iter().map(PgId::to_string)).join(",");
        let describe = |event| match event {
            PgEvent::Interval(it) => Some(format!(
                "{} {:?}",
                it.pg,
                Vec::from_iter(it.mapping.acting.into_iter().flatten())
            )),
            PgEvent::Split { parent, children, .. } => {
                Some(format!("{parent} splits {}", list(&children)))
            }
            PgEvent::Merge { target, sources, .. } => {
                Some(format!("{target} takes {}", list(&sources)))
            }
            PgEvent::Left(pg) => Some(format!("{pg} left")),
            PgEvent::Deleted(pg) => Some(format!("{pg} deleted")),
            _ => None,
        };
        std::mem::take(&mut *self.events.lock()).into_iter().filter_map(describe).collect()
    }

    /// Returns the tids of the writes that have come since the last call. Each must follow the activation of its map.
    fn writes(&self) -> Vec<u64> {
        let (mut tids, mut active) = (Vec::new(), None);
        for event in std::mem::take(&mut *self.events.lock()) {
            match event {
                PgEvent::MapActive(map) => active = Some(map.epoch()),
                PgEvent::Message { message: PgMessage::RepOp(write), .. } => {
                    assert!(active.is_none_or(|epoch| epoch >= write.map_epoch));
                    tids.push(write.tid);
                }
                _ => {}
            }
        }
        tids
    }

    /// Sends a message with none of the library's checks, and no map before it.
    fn send_raw(&self, to: u32, message: Message) {
        self.osd.peer(to).unwrap().connection().unwrap().reply(message).unwrap();
    }
}

const PG: PgId = PgId::new(1, 0);

fn write(tid: u64, map_epoch: u32) -> RepOp {
    RepOp { pgid: PG.into(), map_epoch, min_epoch: map_epoch, tid, ..RepOp::default() }
}

fn encoded(message: impl Into<PgMessage>) -> Message {
    message.into().encode(u64::MAX)
}

/// Starts two OSDs that share the only PG of a pool.
async fn pair(sim: &Simulation) -> [Listener; 2] {
    sim.create_pool("data", 2, &[0, 1, 2]);
    sim.change_map(|map| {
        map.set_pg_num(1, 1);
        map.place_pg(PG, &[0, 1]);
    });
    let pair = [Listener::start(sim.osd(0)).await, Listener::start(sim.osd(1)).await];
    sim.settle().await;
    pair.iter().for_each(|it| _ = it.changes());
    pair
}

#[test]
fn a_pg_is_followed_until_its_primary_has_it_removed() {
    Simulation::run(1, async |sim| {
        let [primary, ours] = pair(sim).await;
        let _third = Listener::start(sim.osd(2)).await;
        let after = async |change: &dyn Fn(&mut osd_net::testing::MapDraft)| {
            sim.change_map(change);
            sim.settle().await;
            ours.changes()
        };
        let child = PgId::new(1, 1);
        assert_eq!(after(&|map| map.blocklist(Host::Client(1))).await, [""; 0]);
        assert_eq!(after(&|map| map.place_pg(PG, &[1, 0])).await, ["1.0 [1, 0]"]);
        let split = |map: &mut osd_net::testing::MapDraft| {
            map.set_pg_num(1, 2);
            map.place_pg(child, &[0, 2]);
        };
        assert_eq!(after(&split).await, ["1.0 [1, 0]", "1.0 splits 1.1", "1.1 [0, 2]", "1.1 left"]);
        assert_eq!(after(&|map| map.place_pg(child, &[2, 0])).await, ["1.1 [2, 0]"]);

        let remove = Remove { map_epoch: sim.osd_map().epoch(), pgs: vec![child.into()] };
        primary.osd.send_to(1, remove).await.unwrap();
        sim.settle().await;
        assert_eq!(after(&|map| map.place_pg(child, &[0, 2])).await, [""; 0]);
        assert_eq!(after(&|map| map.set_pg_num(1, 1)).await, ["1.0 takes 1.1", "1.0 [1, 0]"]);
        assert_eq!(after(&|map| map.set_size(1, 3)).await, ["1.0 [1, 0]"]);
        assert_eq!(after(&|map| map.delete_pool(1)).await, ["1.0 deleted"]);
    });
}

#[test]
fn a_message_waits_for_its_map_and_later_ones_wait_behind_it() {
    Simulation::run(1, async |sim| {
        let [primary, replica] = pair(sim).await;
        let epoch = sim.osd_map().epoch();
        [write(1, epoch), write(2, epoch + 1), write(3, epoch)]
            .into_iter()
            .for_each(|it| primary.send_raw(1, encoded(it)));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(replica.writes(), [1]);
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        sim.settle().await;
        assert_eq!(replica.writes(), [2, 3]);
    });
}

#[test]
fn a_backlog_pauses_its_sender_and_loses_nothing() {
    Simulation::run(1, async |sim| {
        let [primary, replica] = pair(sim).await;
        let (session, epoch) =
            (primary.osd.peer(1).unwrap().connection().unwrap(), sim.osd_map().epoch() + 1);
        let changes = vec![(
            ObjectId::new(1, 0, "name"),
            Change::Write { offset: 0, data: vec![0; 4 << 20].into() },
        )];
        let transaction = Transaction { pg: PG, changes, fadvise_flags: 0 };
        let sender = tokio::spawn(async move {
            for tid in 0..60 {
                session
                    .send(encoded(RepOp { transaction: transaction.clone(), ..write(tid, epoch) }))
                    .await
                    .unwrap();
            }
        });
        sleep(Duration::from_secs(3)).await;
        assert!(!sender.is_finished());
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        sender.await.unwrap();
        sim.settle().await;
        assert_eq!(replica.writes(), Vec::from_iter(0..60));
    });
}

#[test]
fn a_peer_that_is_behind_gets_the_map_before_the_message() {
    Simulation::run(1, async |sim| {
        let [primary, replica] = pair(sim).await;
        sim.cut(Host::Osd(1), Host::Monitor);
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        let epoch = primary.osd.wait_for_epoch(sim.osd_map().epoch()).await.unwrap().epoch();
        primary.osd.send_to(1, write(1, epoch)).await.unwrap();
        // This is far less than a heartbeat would take to bring the map.
        sleep(Duration::from_millis(50)).await;
        assert_eq!(replica.writes(), [1]);
    });
}

#[test]
fn stale_false_and_misdirected_messages_are_dropped() {
    Simulation::run(1, async |sim| {
        let [primary, replica] = pair(sim).await;
        let before = sim.osd_map().epoch();
        sim.change_map(|map| map.set_size(1, 3));
        sim.settle().await;
        let now = sim.osd_map().epoch();
        for message in [
            encoded(write(1, before)),
            encoded(Lease { pgid: PG.into(), map_epoch: before, ..Lease::default() }),
            encoded(RepOp { pgid: PgId::new(1, 7).into(), ..write(2, now) }),
            encoded(Create::default()),
            encoded(write(3, now + 1000)),
            encoded(write(4, now)),
        ] {
            primary.send_raw(1, message);
        }
        sleep(Duration::from_secs(30)).await;
        assert_eq!(replica.writes(), [4]);
        assert_eq!(
            ["stale", "wrong_sender", "false_epoch"].map(|it| replica.osd.refusals(it).unwrap()),
            [3, 1, 1]
        );
    });
}

#[test]
fn an_osd_that_was_marked_down_has_a_new_cluster_address_and_its_old_messages_are_stale() {
    Simulation::run(1, async |sim| {
        let [primary, replica] = pair(sim).await;
        let _third = Listener::start(sim.osd(2)).await;
        // The sender is no member, so its absence begins no interval.
        sim.change_map(|map| map.place_pg(PG, &[2, 1]));
        sim.settle().await;
        let (before, old) = (sim.osd_map().epoch(), primary.network.addrs());
        sim.change_map(|map| map.mark_down(0));
        sim.settle().await;
        let (map, new) = (sim.osd_map(), primary.network.addrs());
        assert!(new.cluster != old.cluster && new.public == old.public);
        let info = map.osd(0).unwrap();
        assert_eq!((info.up, info.down_at, info.addrs), (true, before + 1, Some(new)));

        assert_eq!(primary.osd.reply_to(1, write(1, before)), Err(NotSent::Stale));
        primary.send_raw(1, encoded(write(2, before)));
        primary.osd.send_to(1, write(3, map.epoch())).await.unwrap();
        sim.settle().await;
        assert_eq!(replica.writes(), [3]);
    });
}

#[test]
fn a_pg_is_not_spoken_of_in_the_epoch_in_which_it_has_split_off() {
    Simulation::run(1, async |sim| {
        let [_primary, replica] = pair(sim).await;
        let mut splits = Vec::new();
        for pg_num in [2, 3] {
            sim.change_map(|map| map.set_pg_num(1, pg_num));
            splits.push(sim.osd_map().epoch());
        }
        sim.settle().await;
        let notify =
            |seed, epoch| replica.osd.reply_to(0, PgMeta::new(PgId::new(1, seed)).notify(epoch));
        assert_eq!([notify(0, splits[0]), notify(1, splits[1])], [Ok(()), Ok(())]);
        assert_eq!(
            [notify(1, splits[0]), notify(2, splits[1])],
            [Err(NotSent::JustSplit), Err(NotSent::JustSplit)]
        );
    });
}

#[test]
fn an_osd_goes_on_from_its_stored_map() {
    Simulation::run(1, async |sim| {
        let [_primary, first] = pair(sim).await;
        drop(first);
        let maps = Arc::new(Mutex::new(BTreeMap::<u32, EncodedMap>::new()));
        let recording = || {
            let maps = maps.clone();
            sim.osd(1).on_osd_map(move |map, encoded| {
                assert!(maps.lock().insert(map.epoch(), encoded.clone()).is_none())
            })
        };
        let restore =
            || maps.lock().values().fold(OsdMap::default(), |map, next| map.apply(next).unwrap());
        let second = Listener::start(recording()).await;
        sim.change_map(|map| map.place_pool(1, &[0]));
        sim.change_map(|map| map.place_pg(PG, &[]));
        sim.settle().await;
        second.network.shutdown().await.unwrap();
        drop(second);

        // The stored map is the newest at first. The pool is out of the OSD's reach, so only the store knows of its PG.
        assert_eq!(restore().epoch(), sim.osd_map().epoch());
        let third = Listener::start(recording().resume_from(restore(), [PG])).await;
        assert_eq!(third.changes(), [""; 0]);
        sim.change_map(|map| map.set_size(1, 1));
        sim.settle().await;
        assert_eq!(third.changes(), ["1.0 [0]"]);
        assert_eq!(restore().epoch(), sim.osd_map().epoch());
    });
}

#[test]
fn a_stored_map_of_another_cluster_is_refused() {
    let stored =
        OsdMap::decode(&include_bytes!("../../fuzz/seeds/osd_maps/ceph-20.bin")[..].into())
            .unwrap();
    Simulation::run(1, async |sim| {
        let builder = sim.osd(0).resume_from(stored, []);
        let clients = Requests::none(&builder.handle());
        let Err(StartError::Join(error)) = builder.start(clients, ()).await else {
            panic!("it has started")
        };
        assert!(
            error.kind() == ClusterErrorKind::Config
                && error.to_string().contains("stored OSD map"),
            "{error}"
        );
    });
}

#[test]
fn a_write_is_encoded_for_its_receivers_features() {
    Simulation::run(1, async |sim| {
        sim.create_pool("data", 2, &[0, 1, 2]);
        let (primary, middles) =
            (Listener::start(sim.osd(0)).await, Arc::new(Mutex::new(Vec::new())));
        let changes =
            vec![(ObjectId::new(1, 0, "name"), Change::Write { offset: 0, data: "data".into() })];
        for (id, lacks) in [(1, 0), (2, SERVER_TENTACLE)] {
            let middles = middles.clone();
            let record = move |_: &osd_net::Connection, it: Message| {
                middles.lock().extend((it.kind == RepOp::KIND).then_some(!it.middle.is_empty()))
            };
            let builder = sim.osd(id).with_own_peering().without_features(lacks);
            let _replica = osd_net_tests::osd::start_without_store(builder, record).await;
            sim.settle().await;
            assert_eq!(
                sim.osd_map().osd(id).unwrap().features & SERVER_TENTACLE,
                SERVER_TENTACLE ^ lacks
            );
            let transaction = Transaction { pg: PG, changes: changes.clone(), fadvise_flags: 0 };
            primary
                .osd
                .send_to(id, RepOp { transaction, ..write(1, sim.osd_map().epoch()) })
                .await
                .unwrap();
            sim.settle().await;
        }
        assert_eq!(*middles.lock(), [true, false]);
    });
}
