//! The cores of `msgr/src/fairness`, on virtual time.

use std::collections::VecDeque;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use osd_net::Bandwidth;
use osd_net_msgr::fairness::{
    CHECK_INTERVAL, Candidate, Congestion, Crowd, Holding, Observation, Pool, Progress, Sent,
    StallWatch, TimeUsed, Turn, Turns,
};
use osd_net_tests::sim::crowd::{self, RATES};

const MIB: usize = 1 << 20;

/// `CROWD_SEEDS` makes the run longer.
#[test]
fn thousands_of_clients_with_stallers_among_them_are_served_on_any_link() {
    let seeds = std::env::var("CROWD_SEEDS").map_or(4, |it| it.parse().unwrap());
    let mut totals = [0; 3];
    for (seed, rate) in (0..seeds).flat_map(|seed| RATES.map(|rate| (seed, rate))) {
        let outcome = catch_unwind(|| crowd::run(seed ^ rate, rate));
        let outcome = outcome.unwrap_or_else(|_| panic!("seed {seed} failed at {rate} bit/s"));
        let counts = [outcome.stallers_dropped, outcome.long_silences, outcome.overtakes];
        totals = std::array::from_fn(|n| totals[n] + counts[n]);
    }
    assert!(totals.iter().all(|count| *count >= 100), "too little was exercised: {totals:?}");
}

#[test]
fn a_connection_gets_at_most_half_of_what_the_others_leave() {
    let (mut pool, now) = (Pool::new(100 * MIB, Holding::Messages), Instant::now());
    let mut take_all = |id| (0..).take_while(|_| pool.ask(id, MIB, now)).count();
    assert_eq!([take_all(1), take_all(2)], [50, 25]);
}

#[test]
fn the_largest_request_is_not_starved_by_a_stream_of_small_ones() {
    let (mut pool, now) = (Pool::new(100 * MIB, Holding::Messages), Instant::now());
    let mut holders = VecDeque::from_iter((1..=80).inspect(|id| assert!(pool.ask(*id, MIB, now))));
    let mut waiters = Vec::new();
    let served_after = (100..100_000).position(|newcomer| {
        waiters.push(newcomer);
        holders.extend(waiters.extract_if(.., |id| pool.ask(*id, MIB, now)));
        if let Some(oldest) = holders.pop_front() {
            pool.report(oldest, Progress { held: 0, finished: MIB }, now);
        }
        pool.audit();
        pool.ask(0, 100 * MIB, now)
    });
    assert!(served_after.is_some_and(|count| count < 1000), "{served_after:?}");
}

#[test]
fn holders_that_give_nothing_back_stop_neither_a_large_request_nor_a_client_that_was_slow_once() {
    let (start, done) = (Instant::now(), |finished| Progress { held: 0, finished });
    let at = |seconds| start + Duration::from_secs(seconds);
    for (tenants, size) in [(1, 40 * MIB), (3, 4 * MIB)] {
        let mut pool = Pool::new(100 * MIB, Holding::Messages);
        assert!(pool.ask(0, MIB, at(0)));
        pool.report(0, done(MIB), at(2));
        for id in 1..=tenants {
            let held = MIB * (0..).take_while(|_| pool.ask(id, MIB, at(2))).count();
            [2, 4]
                .into_iter()
                .for_each(|it| pool.report(id, Progress { held, finished: 0 }, at(it)));
        }
        assert_eq!([4, 8].map(|seconds| pool.ask(0, size, at(seconds))), [false, true]);
        pool.audit();
    }
}

#[test]
fn frames_that_all_wait_for_more_do_not_deadlock() {
    let (mut pool, now) = (Pool::new(100 * MIB, Holding::Frames), Instant::now());
    (1..=3).for_each(|id| pool.report(id, Progress { held: 30 * MIB, finished: 0 }, now));
    assert_eq!([1, 2, 3].map(|id| pool.ask(id, 20 * MIB, now)), [false; 3]);
    assert_eq!(Vec::from_iter(pool.take_granted()), [1]);
}

fn turn(length: Duration, on_cpu: Duration, bytes: u64) -> Turn {
    Turn { length, on_cpu, in_handlers: length, bytes }
}

/// Runs a worker for ten seconds. Connection 0 is light, and asks 200 times a second. Each of the others always has
/// work, in turns of this many microseconds. Returns the light one's longest wait, and each one's time.
fn run_worker(turn_lengths: &[u64]) -> (Duration, Vec<Duration>) {
    let (mut turns, mut now) = (Turns::default(), Duration::ZERO);
    let mut used = Vec::from_iter((0..=turn_lengths.len()).map(|_| TimeUsed::default()));
    let (mut had, mut longest_wait) = (vec![Duration::ZERO; used.len()], Duration::ZERO);
    let (mut ready, mut light_asks_at) =
        (Vec::from_iter(1..used.len()), Some(Duration::from_secs(1)));
    let mut light_asked_at = Duration::ZERO;
    while now < Duration::from_secs(10) {
        if let Some(at) = light_asks_at.take_if(|at| *at <= now) {
            (light_asked_at, _) = (at, ready.push(0));
        }
        let mut running = std::mem::take(&mut ready);
        running.retain(|id| turns.ask(*id as u64, &mut used[*id], || *id));
        turns.next_slice(&mut running);
        for id in running {
            let (micros, bytes) =
                if id == 0 { (20, 4096) } else { (turn_lengths[id - 1], 128 << 10) };
            if id == 0 {
                longest_wait = longest_wait.max(now - light_asked_at);
                light_asks_at = Some(light_asked_at + Duration::from_millis(5));
            } else {
                ready.push(id);
            }
            let time = Duration::from_micros(micros);
            turns.end(id as u64, &mut used[id], turn(time, time, bytes));
            (now, had[id]) = (now + time, had[id] + time);
        }
    }
    (longest_wait, had)
}

#[test]
fn a_light_connection_goes_before_a_thousand_busy_ones() {
    let (longest_wait, _) = run_worker(&[80; 1000]);
    assert!(longest_wait < Duration::from_millis(2), "{longest_wait:?}");
}

#[test]
fn busy_connections_get_equal_time_whatever_their_requests_cost() {
    let (_, had) = run_worker(&[60, 300, 2000, 20_000]);
    assert!(had[1..].iter().all(|time| (2.3..2.7).contains(&time.as_secs_f64())), "{had:?}");
}

#[test]
fn a_connection_with_long_turns_is_not_left_waiting_by_a_crowd() {
    let (_, had) = run_worker(&[&[200_000], &[80; 400][..]].concat());
    assert!((1.6..4.0).contains(&had[1].as_secs_f64()), "{:?}", had[1]);
}

#[test]
fn a_light_connection_does_not_pay_for_the_reader_that_its_write_wakes() {
    let (mut turns, mut used) = (Turns::default(), [(); 2].map(|()| TimeUsed::default()));
    let [length, in_handlers] = [190, 5].map(Duration::from_micros);
    for _ in 0..100 {
        turns.end(
            1,
            &mut used[1],
            Turn { length, on_cpu: Duration::ZERO, in_handlers, bytes: 4096 },
        );
    }
    turns.end(0, &mut used[0], turn(length, length, 128 << 10));
    turns.end(2, &mut TimeUsed::default(), turn(length, length, 0));
    assert!(!turns.ask(0, &mut used[0], || 0) && !turns.ask(1, &mut used[1], || 1));
    let mut due = Vec::new();
    turns.next_slice(&mut due);
    assert_eq!(due[0], 1);
}

#[test]
fn a_rare_heavy_turn_is_charged_unless_the_worker_was_preempted() {
    let first_to_go = |on_cpu| {
        let (mut turns, mut used) = (Turns::default(), [(); 2].map(|()| TimeUsed::default()));
        let [usual, heavy] = [2, 100].map(Duration::from_millis);
        turns.end(1, &mut used[1], turn(usual, usual, 1 << 20));
        turns.end(0, &mut used[0], turn(heavy, on_cpu, 100));
        assert!(!turns.ask(1, &mut used[1], || 1) && !turns.ask(0, &mut used[0], || 0));
        let mut due = Vec::new();
        turns.next_slice(&mut due);
        due
    };
    assert_eq!([100, 0].map(Duration::from_millis).map(first_to_go), [[1], [0]]);
}

#[tokio::test(start_paused = true)]
async fn classes_share_their_bandwidth_by_weight_however_many_senders_they_have() {
    let (bandwidth, start) = (Bandwidth::new(100 * MIB as u64), tokio::time::Instant::now());
    let senders = |weight, count| {
        let class = bandwidth.class(weight);
        let send = move |_| {
            let class = class.clone();
            tokio::spawn(async move {
                let mut sent = 0;
                while start.elapsed() < Duration::from_secs(10) {
                    class.admit(64 << 10).await;
                    sent += 64 << 10;
                }
                sent
            })
        };
        Vec::from_iter((0..count).map(send))
    };
    for (tasks, expected_mib) in [(senders(4, 1), 800), (senders(1, 30), 200)] {
        let mut sent = 0;
        for task in tasks {
            sent += task.await.unwrap();
        }
        assert!((sent / MIB).abs_diff(expected_mib) < 10, "{} MiB", sent / MIB);
    }
}

#[test]
fn silence_is_excused_once_several_peers_have_come_back_from_it() {
    let is_congested_with = |peers: usize, bytes_after_pause: u64| {
        let (mut congestion, start) = (Congestion::default(), Instant::now());
        let mut watches: Vec<_> = (0..peers).map(|_| StallWatch::default()).collect();
        (0..40).any(|check| {
            let (now, moved) = (start + CHECK_INTERVAL * check, u64::from(check / 3));
            let seen = Observation {
                is_due: true,
                moved: moved * bytes_after_pause,
                ..Default::default()
            };
            for watch in &mut watches {
                if watch.has_resumed(seen) {
                    congestion.record_resumption(now);
                }
                watch.has_stopped(seen);
            }
            congestion.is_congested(now)
        })
    };
    assert!(is_congested_with(10, 5000));
    assert!(!is_congested_with(1, 5000), "one peer that pauses says nothing of the network");
    assert!(!is_congested_with(1000, 1), "nor does a trickle");
}

#[test]
fn a_crowds_shares_follow_the_rate_of_its_link() {
    let (mut crowd, mut now) = (Crowd::default(), Instant::now());
    let mut share = None;
    for (link, members) in [(12e6, 1000), (125e6, 1000), (12e6, 100), (1.2e6, 40)] {
        let mut carried = 0.0;
        for check in 0..400 {
            // A socket that is not paced offers far more than its share.
            let offered = share.map_or(4.0 * link, |share| (share * members) as f64);
            let bytes = |rate: f64| (rate * CHECK_INTERVAL.as_secs_f64()) as u64 / members;
            let losses = bytes((offered - link).max(0.0)) / 1000;
            let sent = Sent { bytes: bytes(offered.min(link)), losses };
            (0..members).for_each(|_| share = crowd.share(members as usize, sent, now));
            now += CHECK_INTERVAL;
            if check >= 200 {
                assert!(offered < 1.5 * link, "{offered} for {link}");
                carried += offered.min(link) / 200.0;
            }
        }
        assert!(carried > 0.85 * link, "{carried} of {link}");
    }
    // A few members that go on for an hour without loss say nothing of a faster link.
    for members in
        [10, 40].map(|members| std::iter::repeat_n(members, 14_400)).into_iter().flatten()
    {
        now += CHECK_INTERVAL;
        let share = crowd.share(members, Sent { bytes: 250_000, losses: 0 }, now);
        assert!(share.is_none_or(|share| members == 40 && share < 60_000), "{share:?}");
    }
}

#[test]
fn only_a_backlogged_socket_that_loses_much_joins_the_crowd() {
    let (mut candidate, now) = (Candidate::default(), Instant::now());
    let mut is_member = |bytes, losses, is_backlogged| {
        candidate.is_member(Sent { bytes, losses }, is_backlogged, now)
    };
    assert!(!is_member(15_000_000, 100, true), "1% is ordinary loss");
    assert!(!is_member(15_000_000, 100, false));
    assert!(is_member(15_030_000, 110, true));
    assert!(is_member(16_000_000, 110, true), "pacing ends the losses, and must go on");
    assert!(!is_member(16_000_000, 110, false));
}
