//! How many workers there are, and which connections they get.

use std::sync::Arc;
use std::time::{Duration, Instant};

use osd_net::{Connection, Message};
use osd_net_msgr::fairness::balance::{FULL_LOAD, better_worker, worker_for_new};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::numbered::{expect, send};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::{block_on, with_timeout};
use parking_lot::Mutex;

#[test]
fn moves_end_with_even_loads() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (workers, heaviest) = (rng.usize(1..9), FULL_LOAD >> rng.u32(..8));
        let mut connections: Vec<_> =
            (0..rng.usize(1..100)).map(|_| (0, rng.u32(1..heaviest))).collect();
        let mut loads = vec![0; workers];
        loads[0] = connections.iter().map(|(_, load)| load).sum();
        for round in 0.. {
            let mut has_moved = false;
            for (worker, load) in &mut connections {
                if let Some(better) = better_worker(*load, loads[*worker], loads.iter().copied()) {
                    loads[*worker] -= *load;
                    loads[better] += *load;
                    (*worker, has_moved) = (better, true);
                }
            }
            assert!(round < 10, "seed {seed}: the moves do not end");
            if !has_moved {
                break;
            }
        }
        let (least, most) = (*loads.iter().min().unwrap(), *loads.iter().max().unwrap());
        assert!(most <= (FULL_LOAD / 2).max(least + heaviest + FULL_LOAD / 8), "seed {seed}");
    }
    assert_eq!(worker_for_new([(FULL_LOAD, 1), (0, 900), (100, 800)].into_iter()), 2);
}

#[test]
fn two_busy_connections_on_one_worker_part_unless_they_are_pinned() {
    block_on(async {
        let (rig, others) = (Rig::posix("127.0.0.1"), Rig::posix("127.0.0.1"));
        let accepted = Arc::new(Mutex::new(Vec::<Connection>::new()));
        let (list, first) = (accepted.clone(), rig.workers()[0].clone());
        let server = rig.osd(0).inline(move |connection: &Connection, request: Message| {
            if request.tid == 0 {
                connection.set_worker(Some(&first));
                list.lock().push(connection.clone());
            }
            let began = Instant::now();
            while began.elapsed() < Duration::from_millis(2) {}
            _ = connection.reply(request);
        });
        let (server, clients) = (server.listen().await, [(); 2].map(|()| others.client().start()));
        let connections =
            [rig.connect(&clients[0], &server).await, rig.connect(&clients[1], &server).await];
        let load = async |numbers: std::ops::Range<u64>| {
            for connection in &connections {
                send(connection, numbers.clone(), |_| 0).await;
            }
            for client in &clients {
                expect(client, numbers.clone(), |_| 0).await;
            }
            let accepted = accepted.lock();
            accepted[0].worker() != accepted[1].worker()
        };
        assert!(!load(0..300).await);
        accepted.lock().iter().for_each(|connection| connection.set_worker(None));
        with_timeout("one connection moves", async { while !load(1..100).await {} }).await;
    });
}

#[test]
fn the_number_of_workers_follows_the_cores_that_the_process_may_use() {
    let workers = |prefix: &str, flags| {
        let daemon = Daemon::start_under(prefix, flags);
        let names = daemon.check_threads(&daemon.admin("dump_threads"));
        let count = names.iter().filter(|name| name.starts_with("msgr-worker")).count();
        assert_eq!(daemon.admin("config show")["ms_async_op_threads"], count.to_string());
        count
    };
    let pinned = format!("exec taskset -c {}", rustix::thread::sched_getcpu());
    assert_eq!(workers(&pinned, ""), 1);
    assert_eq!(workers(&pinned, "--ms-async-op-threads 3"), 3);
    assert_eq!(workers("exec", ""), std::thread::available_parallelism().unwrap().get().min(8));
}
