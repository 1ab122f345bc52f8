//! A write runs once, and in its order, however often its client has to send it.

use std::time::Duration;

use osd_net::osd::{Errno, Service};
use osd_net::testing::{Host, Simulation};
use tokio::time::sleep;

use crate::raw_client::{RawClient, placed};
use crate::store::{Store, append, delete, refusals, start_queued};

#[test]
fn a_write_whose_reply_is_lost_does_not_run_again() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let _osd = store.start(sim.osd(0)).await;
        let (client, busy) = (sim.client(1).await, sim.client(2).await);
        client.submit(append(pool, "log", "a")).await.result().unwrap();
        sim.cut_one_way(Host::Osd(0), Host::Client(1));
        let reply = client.submit(append(pool, "log", "b"));
        for write in Vec::from_iter((0..5000).map(|_| busy.submit(append(pool, "other", "")))) {
            write.await.result().unwrap();
        }
        assert_eq!(store.text("log"), "ab");
        sim.reset(Host::Osd(0), Host::Client(1));
        sim.heal();
        assert_eq!((reply.await.result(), &store.text("log")[..]), (Ok(()), "ab"));
    });
}

#[test]
fn a_later_attempt_gets_the_first_result_even_if_that_is_an_error() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let osd = store.start(sim.osd(0)).await;
        let mut client = RawClient::new(sim, 1, &osd);
        let requests = [
            append(pool, "log", "a"),
            delete(pool, "log"),
            delete(pool, "log"),
            append(pool, "log", "b"),
        ];
        let mut outcomes = [Vec::new(), Vec::new()];
        for (attempt, outcomes) in (0..).zip(&mut outcomes) {
            for (tid, request) in (1..).zip(requests.clone()) {
                let reply =
                    client.run(placed(sim, tid, request).with_attempt(attempt)).await.unwrap();
                outcomes.push((reply.result(), reply.version()));
            }
            client.reconnect();
        }
        assert_eq!(outcomes[0], [(Ok(()), 1), (Ok(()), 2), (Err(Errno::NO_ENTRY), 2), (Ok(()), 3)]);
        assert_eq!((&outcomes[1], &store.text("log")[..]), (&outcomes[0], "b"));
    });
}

#[test]
fn an_attempt_that_comes_while_the_first_runs_waits_for_its_result() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (_osd, mut queue) = start_queued(sim.osd(0)).await;
        let reply = sim.client(1).await.submit(append(pool, "log", "a"));
        let request = queue.recv().await.unwrap();
        let result = store.run(request.op());
        sim.reset(Host::Osd(0), Host::Client(1));
        sim.settle().await;
        assert!(queue.is_empty());
        request.reply(result);
        assert_eq!((reply.await.result(), &store.text("log")[..]), (Ok(()), "a"));
    });
}

#[test]
fn a_request_that_the_service_drops_comes_again_before_those_that_followed_it() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (osd, mut queue) = start_queued(sim.osd(0)).await;
        let client = sim.client(1).await;
        let replies = ["a", "b"].map(|text| client.submit(append(pool, "log", text)));
        sim.settle().await;
        drop(queue.recv().await);
        for _ in 0..3 {
            store.request(queue.recv().await.unwrap());
        }
        for reply in replies {
            reply.await.result().unwrap();
        }
        assert_eq!((&store.text("log")[..], refusals(&osd, "unanswered")), ("ab", 1));
    });
}

#[test]
fn a_client_gets_through_a_long_queue_that_still_has_its_void_attempts() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (osd, mut queue) = start_queued(sim.osd(0)).await;
        let client = sim.client(1).await;
        let replies = ["a", "b", "c"].map(|text| client.submit(append(pool, "log", text)));
        sim.settle().await;
        sim.reset(Host::Osd(0), Host::Client(1));
        for _ in 0..6 {
            sim.settle().await;
            store.request(queue.recv().await.unwrap());
        }
        assert_eq!((&store.text("log")[..], refusals(&osd, "abandoned")), ("abc", 0));
        for reply in replies {
            reply.await.result().unwrap();
        }
    });
}

/// Does one random thing to the cluster, which has the OSDs 0 and 1 and the clients 0 to 2.
fn disturb(sim: &Simulation, pool: i64) {
    let (osd, client) = (Host::Osd(fastrand::u32(..2)), Host::Client(fastrand::u32(..3)));
    let fault = fastrand::u8(..12);
    tracing::info!("fault {fault} with {osd:?} and {client:?}, at epoch {}", sim.osd_map().epoch());
    match fault {
        0 | 1 => sim.reset(osd, client),
        2 => sim.cut_one_way(osd, client),
        3 => sim.cut_one_way(client, osd),
        4 => sim.cut(if fastrand::bool() { osd } else { client }, Host::Monitor),
        5 => sim.change_map(|map| map.set_full(pool, fastrand::bool())),
        6 => sim.change_map(|map| map.set_paused(fastrand::bool())),
        7 => sim.change_map(|map| map.mark_down(fastrand::u32(..2))),
        8 => {
            let pg_num = sim.osd_map().pool(pool).unwrap().pg_num;
            sim.change_map(|map| map.set_pg_num(pool, pg_num + 1));
        }
        _ => sim.heal(),
    }
}

/// Has three clients append to their objects while the cluster is disturbed. Returns the objects, and the
/// time at which the last reply came.
pub(crate) fn append_through_faults(seed: u64) -> (Vec<String>, Duration) {
    Simulation::run(seed, async |sim| {
        sim.set_option("osd_max_markdown_count", "1000");
        let (pool, stores) =
            (sim.create_pool("data", 1, &[0, 1]), [Store::default(), Store::default()]);
        let (started, mut osds) = (tokio::time::Instant::now(), Vec::new());
        for (id, store) in (0..).zip(stores.clone()) {
            let (osd, mut queue) = start_queued(sim.osd(id)).await;
            osds.push(osd);
            tokio::spawn(async move {
                while let Some(request) = queue.recv().await {
                    sleep(Duration::from_millis(fastrand::u64(..5))).await;
                    store.request(request);
                }
            });
        }
        let clients = [sim.client(0).await, sim.client(1).await, sim.client(2).await];
        let (mut expected, mut replies) = (vec![String::new(); 9], Vec::new());
        for count in 0..300 {
            let (object, text) = (fastrand::usize(..expected.len()), format!("{count} "));
            replies.push(clients[object % 3].submit(append(pool, &object.to_string(), &text)));
            expected[object] += &text;
            if fastrand::u8(..8) == 0 {
                disturb(sim, pool);
            }
            sleep(Duration::from_millis(fastrand::u64(..10))).await;
        }
        sim.heal();
        sim.change_map(|map| (map.set_full(pool, false), map.set_paused(false)));
        for reply in replies {
            reply.await.result().unwrap();
        }
        let text = |object: usize| {
            stores.iter().map(|it| it.text(&object.to_string())).collect::<String>()
        };
        assert_eq!(Vec::from_iter((0..expected.len()).map(text)), expected);
        (expected, started.elapsed())
    })
}

#[test]
fn appends_run_once_and_in_order_through_random_faults() {
    crate::seeds().for_each(|seed| _ = append_through_faults(seed));
}
