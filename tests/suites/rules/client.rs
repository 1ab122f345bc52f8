//! The library's client: deadlines, cancelling, what it waits for, and an OSD that is a client itself.

use std::time::Duration;

use osd_net::client::Wait;
use osd_net::osd::{Errno, Operation, OsdOp};
use osd_net::testing::{Host, Simulation};
use tokio::time::Instant;

use crate::store::{Store, append, delete, read, start_queued};

#[test]
fn a_request_ends_at_its_own_deadline_or_at_that_of_the_option() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        sim.set_option("rados_osd_op_timeout", "7");
        let (client, started) = (sim.client(1).await, Instant::now());
        let later = client.submit(append(pool, "log", "a"));
        let sooner = client.with_timeout(Duration::from_secs(2)).submit(append(pool, "log", "b"));
        assert!(matches!(client.waits_for(later.tid()), Some(Wait::Primary(_))));
        assert_eq!(
            (sooner.await.result(), started.elapsed().as_secs()),
            (Err(Errno::TIMED_OUT), 2)
        );
        assert_eq!((later.await.result(), started.elapsed().as_secs()), (Err(Errno::TIMED_OUT), 7));

        let _osd = store.start(sim.osd(0)).await;
        client.submit(append(pool, "log", "c")).await.result().unwrap();
        assert_eq!(store.text("log"), "c");
    });
}

#[test]
fn a_cancelled_request_that_still_waits_for_its_connection_is_never_sent() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let _osd = store.start(sim.osd(0)).await;
        sim.set_option("ms_send_queue_bytes", "64K");
        let client = sim.client(1).await;
        sim.cut(Host::Client(1), Host::Osd(0));
        let text = "x".repeat(16 << 10);
        let tids = Vec::from_iter((0..100).map(|_| {
            client.submit_with(append(pool, "log", &text), |_| panic!("it was cancelled"))
        }));
        let sent = tids.into_iter().filter(|tid| client.cancel(*tid)).count();
        drop(client.submit(append(pool, "log", "dropped")));
        sim.heal();
        let found = client.submit(read(pool, "log")).await.into_data().unwrap();
        assert!((1..10).contains(&sent) && found.len() == sent * text.len(), "{sent} {found:?}");
    });
}

#[test]
fn a_queue_that_is_full_delays_requests_and_keeps_their_order() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let _osd = store.start(sim.osd(0)).await;
        sim.set_option("ms_send_queue_bytes", "64K");
        let client = sim.client(1).await;
        let texts =
            Vec::from_iter((0..200).map(|count| format!("{count} ").repeat(1 + count % 7 * 2000)));
        for reply in
            Vec::from_iter(texts.iter().map(|text| client.submit(append(pool, "log", text))))
        {
            reply.await.result().unwrap();
        }
        assert!(store.text("log") == texts.concat());
    });
}

#[test]
fn a_pause_holds_every_request_and_a_full_pool_only_the_writes_that_can_wait() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (_osd, client) = (store.start(sim.osd(0)).await, sim.client(1).await);
        client.submit(append(pool, "old", "a")).await.result().unwrap();
        sim.change_map(|map| (map.set_paused(true), map.set_full(pool, true)));
        sim.settle().await;
        let requests =
            [append(pool, "log", "b"), read(pool, "old"), delete(pool, "old").with_full_try()];
        let [write, read, removal] = requests.map(|request| client.submit(request));
        sim.settle().await;
        assert!(
            [&write, &read, &removal]
                .iter()
                .all(|it| matches!(client.waits_for(it.tid()), Some(Wait::Pause)))
        );

        sim.change_map(|map| map.set_paused(false));
        assert_eq!((read.await.result(), removal.await.result()), (Ok(()), Ok(())));
        assert!(
            matches!(client.waits_for(write.tid()), Some(Wait::Room))
                && store.text("log").is_empty()
        );
        sim.change_map(|map| map.set_full(pool, false));
        assert_eq!((write.await.result(), &store.text("log")[..]), (Ok(()), "b"));
    });
}

#[test]
fn a_write_that_has_run_is_answered_although_its_pool_has_become_full() {
    Simulation::run(1, async |sim| {
        let (pool, store) = (sim.create_pool("data", 1, &[0]), Store::default());
        let (_osd, mut queue) = start_queued(sim.osd(0)).await;
        let reply = sim.client(1).await.submit(append(pool, "log", "a"));
        let request = queue.recv().await.unwrap();
        let result = store.run(request.op());
        sim.change_map(|map| map.set_full(pool, true));
        sim.settle().await;
        request.reply(result);
        reply.await.result().unwrap();
    });
}

#[test]
fn a_pool_is_missing_only_if_the_monitors_newest_map_lacks_it() {
    Simulation::run(1, async |sim| {
        let (gone, store) = (sim.create_pool("gone", 1, &[0]), Store::default());
        let (_osd, client) = (store.start(sim.osd(0)).await, sim.client(1).await);
        let new = sim.create_pool("new", 1, &[0]);
        sim.change_map(|map| map.delete_pool(gone));
        assert!(client.osd_map().pool(new).is_none());
        let replies = [new, new + 1, -1].map(|pool| client.submit(append(pool, "log", "a")));
        let mut results = Vec::new();
        for reply in replies {
            results.push(reply.await.result());
        }
        results.push(client.submit(append(gone, "log", "a")).await.result());
        assert_eq!(
            results,
            [Ok(()), Err(Errno::NO_ENTRY), Err(Errno::NO_ENTRY), Err(Errno::NO_ENTRY)]
        );
    });
}

#[test]
fn a_request_says_why_its_osd_cannot_be_reached_and_a_fenced_one_fails() {
    Simulation::run(1, async |sim| {
        let pool = sim.create_pool("data", 1, &[0]);
        let (osd, client) = (Store::default().start(sim.osd(0)).await, sim.client(1).await);
        drop(osd);
        let reply = client.submit(read(pool, "log"));
        sim.settle().await;
        let wait = client.waits_for(reply.tid()).unwrap().to_string();
        assert!(wait.starts_with("osd.0 cannot be reached: connection refused"), "{wait}");
        sim.change_map(|map| map.blocklist(Host::Client(1)));
        let _osd = Store::default().start(sim.osd(0)).await;
        assert_eq!(reply.await.result(), Err(Errno::BLOCKLISTED));
    });
}

#[test]
fn an_osd_copies_from_another_pool_and_its_next_process_repeats_no_id() {
    Simulation::run(1, async |sim| {
        let (theirs, source) = (sim.create_pool("theirs", 1, &[0]), Store::default());
        let _other = source.start(sim.osd(0)).await;
        for text in ["a", "b"] {
            let builder = sim.osd(1);
            assert!(builder.handle().new_client().is_none());
            let (ours, store) = (sim.create_pool(text, 1, &[1]), Store::default());
            let osd = store.start(builder).await;
            let client = osd.handle().new_client().unwrap();
            client.submit(append(theirs, "log", text)).await.result().unwrap();
            let data = client.submit(read(theirs, "log")).await.into_data().unwrap();
            client
                .submit(OsdOp::with_operations(ours, "copy", [Operation::Append { data }]))
                .await
                .result()
                .unwrap();
            assert_eq!(store.text("copy"), source.text("log"));
        }
        assert_eq!(source.text("log"), "ab");
    });
}
