//! No request of a fenced client runs, and none that has waited while its PG was another OSD's.

use osd_net::Message;
use osd_net::osd::{Errno, OsdOp, Request, Service};
use osd_net::testing::{Host, Simulation};

use crate::raw_client::{RawClient, placed};
use crate::store::{Store, append, read, refusals, start_queued};

/// This is `CEPH_OSD_FLAG_BALANCE_READS`.
const BALANCE_READS: u32 = 0x100;

#[test]
fn a_fenced_client_is_refused_until_it_is_admitted_again() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let osd = store.start(sim.osd(0)).await;
        let (fenced, other) = (sim.client(1).await, sim.client(2).await);
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        sim.settle().await;
        for request in [append(pool, "log", "a"), read(pool, "log")] {
            assert_eq!(fenced.submit(request).await.result(), Err(Errno::BLOCKLISTED));
        }
        other.submit(append(pool, "log", "b")).await.result().unwrap();

        sim.change_map(|map| map.unblocklist(Host::Client(1)));
        sim.settle().await;
        fenced.submit(append(pool, "log", "c")).await.result().unwrap();
        assert_eq!((&store.text("log")[..], refusals(&osd, "blocklisted")), ("bc", 2));
    });
}

#[test]
fn a_queued_request_does_not_run_once_its_client_is_fenced_however_it_is_ended() {
    let endings: [fn(&Store, Request); 3] =
        [Store::request, |_, it| it.fail(Errno::NO_ENTRY), |_, it| it.discard()];
    for end in endings {
        Simulation::run(1, async |sim| {
            let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
            let (_osd, mut queue) = start_queued(sim.osd(0)).await;
            let reply = sim.client(1).await.submit(append(pool, "log", "a"));
            let request = queue.recv().await.unwrap();
            sim.change_map(|map| map.blocklist(Host::Client(2)));
            sim.settle().await;
            assert!(!request.is_void());

            sim.change_map(|map| map.blocklist(Host::Client(1)));
            sim.settle().await;
            end(&store, request);
            assert_eq!(
                (reply.await.result(), &store.text("log")[..]),
                (Err(Errno::BLOCKLISTED), "")
            );
        });
    }
}

#[test]
fn a_queued_request_shows_no_operations_and_passes_none_on_once_its_client_is_fenced() {
    Simulation::run(1, async |sim| {
        let (pool, replica) = (sim.create_pool("data", 1, &[0]), Store::default());
        let ((_osd, mut queue), client) = (start_queued(sim.osd(0)).await, sim.client(1).await);
        let replies = ["a", "b"].map(|text| client.submit(append(pool, "log", text)));
        let (passed_on, looked_at) = (queue.recv().await.unwrap(), queue.recv().await.unwrap());
        let copy_to_replica =
            |it: &Request| replica.run(&OsdOp::decode(it.op().clone().encode()).unwrap());
        copy_to_replica(&passed_on);
        assert_eq!(looked_at.op().operations().count(), 1);

        sim.change_map(|map| map.blocklist(Host::Client(1)));
        sim.settle().await;
        assert_eq!(looked_at.op().operations().count(), 0);
        copy_to_replica(&looked_at);
        let primary = Store::default();
        [passed_on, looked_at].into_iter().for_each(|it| primary.request(it));
        for (reply, result) in replies.into_iter().zip([Ok(()), Err(Errno::BLOCKLISTED)]) {
            assert_eq!(reply.await.result(), result);
        }
        assert_eq!([primary.text("log"), replica.text("log")], ["a", "a"]);
    });
}

/// This is how rbd and CephFS take over a lock: the new holder's map has the fence.
#[test]
fn no_write_of_a_fenced_client_follows_its_successors_although_the_osd_has_no_monitor() {
    for seed in 0..20 {
        Simulation::run(seed, async |sim| {
            let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
            let _osd = store.start(sim.osd(0)).await;
            let (old, new) = (sim.client(1).await, sim.client(2).await);
            sim.cut(Host::Osd(0), Host::Monitor);
            sim.cut(Host::Client(1), Host::Monitor);
            sim.change_map(|map| map.blocklist(Host::Client(1)));
            sim.settle().await;

            let takeover = new.submit(append(pool, "log", "new"));
            sim.settle().await;
            old.submit(append(pool, "log", "old ")).await.result().unwrap();
            sim.heal();
            takeover.await.result().unwrap();
            assert_eq!(
                old.submit(append(pool, "log", "late")).await.result(),
                Err(Errno::BLOCKLISTED)
            );
            assert_eq!(store.text("log"), "old new");
        });
    }
}

#[test]
fn a_fenced_clients_other_messages_do_not_reach_the_service() {
    Simulation::run(1, async |sim| {
        let store = Store::default();
        let osd = store.start(sim.osd(0)).await;
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        sim.settle().await;
        let clients = [1, 2].map(|number| RawClient::new(sim, number, &osd));
        for (client, kind) in clients.iter().zip([0x7001, 0x7002]) {
            client.connection.send(Message::new(kind)).await.unwrap();
        }
        sim.settle().await;
        assert_eq!(store.content().other_messages, [0x7002]);
    });
}

#[test]
fn a_queued_request_is_void_once_its_pg_has_had_another_primary() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (osd, mut queue) = start_queued(sim.osd(0).with_own_peering()).await;
        let _other = start_queued(sim.osd(1).with_own_peering()).await;
        let client = RawClient::new(sim, 1, &osd);
        for tid in [1, 2] {
            client.send(placed(sim, tid, append(pool, "log", "a"))).await;
        }
        let (moved, returned) = (queue.recv().await.unwrap(), queue.recv().await.unwrap());

        // This OSD stays a member, but is no longer the primary.
        let pg = moved.pg();
        sim.change_map(|map| map.set_pg_temp(pg, &[1, 0]));
        sim.settle().await;
        assert!(moved.is_void());
        store.request(moved);
        let from_replica = placed(sim, 3, read(pool, "log")).with_flags(BALANCE_READS);
        assert_eq!(client.run(from_replica).await.unwrap().result(), Err(Errno::TRY_AGAIN));

        sim.change_map(|map| map.set_pg_temp(pg, &[]));
        sim.settle().await;
        assert_eq!(osd.handle().osd_map().pg_mapping(pg).unwrap().acting_primary, Some(0));
        assert!(returned.is_void());
        store.request(returned);
        assert_eq!((client.reply().await, &store.text("log")[..]), (None, ""));
    });
}

#[test]
fn an_osd_without_a_monitor_stops_serving_once_a_peer_has_seen_it_down() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let osd = store.start(sim.osd(0)).await;
        let _peer = Store::default().start(sim.osd(1)).await;
        sim.settle().await;
        let (client, late) =
            (RawClient::new(sim, 1, &osd), placed(sim, 1, append(pool, "log", "a")));
        sim.cut(Host::Osd(0), Host::Monitor);
        sim.change_map(|map| map.mark_down(0));
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        assert_eq!((client.run(late).await, &store.text("log")[..]), (None, ""));
    });
}
