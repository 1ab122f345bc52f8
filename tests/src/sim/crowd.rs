//! Runs the real memory policy on virtual time: thousands of clients behind one link, with stallers among them, and
//! a few fast clients on a link of their own.
//!
//! The link is a fluid that its flows share equally. Where a share is too small for TCP, a flow loses packets and
//! falls silent for as long as TCP's backoff would make it.

use std::time::{Duration, Instant};

use fastrand::Rng;
use osd_net_msgr::fairness::{
    CHECK_INTERVAL, Congestion, Holding, Observation, Pool, Progress, StallWatch,
};

const TICKS_PER_CHECK: u32 = 5;

/// The rates of the shared link, in bits per second.
pub const RATES: [u64; 5] =
    [10_000_000, 100_000_000, 1_000_000_000, 10_000_000_000, 100_000_000_000];

/// Below this many bytes per second, a flow's window is too small to recover from a loss without a timeout.
const TIMEOUT_RATE: f64 = 100_000.0;

/// The crowd has been granted all that it can get by then.
const FAST_CLIENTS_ARRIVE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Healthy,
    /// It stops for good after this many bytes.
    Staller(usize),
    Fast,
}

struct Client {
    kind: Kind,
    size: usize,
    requests_left: usize,
    /// The bytes that the current request has yet to move, once it has been granted.
    left: Option<usize>,
    asked_at: Option<Instant>,
    /// The client neither asks nor moves bytes before this time.
    silent_until: Instant,
    moved: usize,
    moved_at_check: usize,
    losses: u64,
    watch: StallWatch,
}

impl Client {
    fn is_stalled(&self) -> bool {
        matches!(self.kind, Kind::Staller(after) if self.moved >= after)
    }

    fn progress(&self) -> Progress {
        let finished = self.moved / self.size * self.size;
        Progress { held: self.left.map_or(0, |_| self.size), finished }
    }
}

/// What a run has exercised.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub stallers_dropped: u64,
    /// The healthy clients that were silent for over 10 s, and were kept.
    pub long_silences: u64,
    /// The requests of fast clients that were served while the crowd waited.
    pub overtakes: u64,
}

struct Crowd {
    rng: Rng,
    holding: Holding,
    bytes_per_second: f64,
    limit: usize,
    pool: Pool,
    congestion: Congestion,
    clients: Vec<Client>,
    now: Instant,
    outcome: Outcome,
}

/// Runs one seed until every healthy client has all its data.
///
/// # Panics
/// Panics if the pool is overfilled, a healthy client is dropped or starved, or a fast one waits for the crowd.
pub fn run(seed: u64, bits_per_second: u64) -> Outcome {
    let mut crowd = Crowd::new(seed, bits_per_second);
    let (start, tick) = (crowd.now, CHECK_INTERVAL / TICKS_PER_CHECK);
    let healthy = crowd.clients.iter().filter(|it| it.kind == Kind::Healthy);
    let bytes: usize = healthy.map(|it| it.size * it.requests_left).sum();
    // The last flows may be in TCP's longest pause, and stallers may be kept as long again.
    let deadline =
        start + Duration::from_secs_f64(1.5 * bytes as f64 / crowd.bytes_per_second + 250.0);
    for ticks in 1.. {
        crowd.now += tick;
        crowd.move_bytes(tick);
        crowd.ask(ticks % TICKS_PER_CHECK == 0);
        if ticks % TICKS_PER_CHECK == 0 {
            crowd.check();
        }
        assert!(crowd.pool.held() <= crowd.limit, "the pool is overfilled");
        assert!(crowd.now < deadline, "a healthy client starves");
        if crowd
            .clients
            .iter()
            .all(|it| it.requests_left == 0 || matches!(it.kind, Kind::Staller(_)))
        {
            break;
        }
    }
    crowd.outcome
}

impl Crowd {
    fn new(seed: u64, bits_per_second: u64) -> Self {
        let (mut rng, now, rate) =
            (Rng::with_seed(seed), Instant::now(), bits_per_second as usize / 8);
        // The pool takes the link from 3 to 30 s, and the crowd wants about a minute of it.
        let (limit, count) = (rate * rng.usize(3..30), rng.usize(1000..4000));
        let size = (limit / rng.usize(100..800)).min(150 * rate / count);
        let mut client = |n: usize| {
            let size = rng.usize(size / 2..=size);
            let kind = match n {
                ..3 => Kind::Fast,
                _ if rng.usize(..50) == 0 => Kind::Staller(rng.usize(..size)),
                _ => Kind::Healthy,
            };
            let (requests_left, arrival) = match kind {
                Kind::Fast => (100, FAST_CLIENTS_ARRIVE),
                _ => ((60 * rate / count / size).max(1), Duration::from_millis(rng.u64(..1000))),
            };
            let (left, asked_at, moved, moved_at_check, losses, watch) = Default::default();
            let silent_until = now + arrival;
            Client {
                kind,
                size,
                requests_left,
                left,
                asked_at,
                silent_until,
                moved,
                moved_at_check,
                losses,
                watch,
            }
        };
        let clients = (0..count).map(&mut client).collect();
        let holding = if rng.bool() { Holding::Messages } else { Holding::Frames };
        let (pool, congestion, outcome) =
            (Pool::new(limit, holding), Default::default(), Default::default());
        Self {
            rng,
            holding,
            bytes_per_second: rate as f64,
            limit,
            pool,
            congestion,
            clients,
            now,
            outcome,
        }
    }

    fn move_bytes(&mut self, tick: Duration) {
        let now = self.now;
        let is_moving =
            |it: &Client| it.left.is_some() && it.silent_until <= now && !it.is_stalled();
        let flows = self.clients.iter().filter(|it| is_moving(it) && it.kind != Kind::Fast).count();
        let share = self.bytes_per_second / flows.max(1) as f64;
        for (client, id) in self.clients.iter_mut().zip(0..).filter(|(it, _)| is_moving(it)) {
            let left = client.left.unwrap_or(0);
            let bytes = match client.kind {
                Kind::Fast => left,
                Kind::Healthy => left.min((share * tick.as_secs_f64()) as usize + 1),
                Kind::Staller(after) => {
                    (after - client.moved).min((share * tick.as_secs_f64()) as usize + 1)
                }
            };
            client.moved += bytes;
            client.left = Some(left - bytes).filter(|left| *left > 0);
            if client.left.is_none() {
                client.requests_left -= 1;
                self.pool.report(id, client.progress(), now);
            } else if client.kind != Kind::Fast && share < TIMEOUT_RATE && self.rng.u8(..10) == 0 {
                client.losses += 2;
                // A flow gets a few packets through between two timeouts. A third of its retries are lost too.
                if client.moved - client.moved_at_check >= 4 << 10 || self.rng.u8(..20) == 0 {
                    let backoffs = (0..7).take_while(|_| self.rng.u8(..3) == 0).count();
                    client.silent_until = now + Duration::from_millis(200 << backoffs);
                    self.outcome.long_silences += u64::from(backoffs > 5);
                }
            }
        }
    }

    /// A client asks for its next request at once, and again when it is granted or checked.
    fn ask(&mut self, is_check: bool) {
        let (now, granted) = (self.now, Vec::from_iter(self.pool.take_granted()));
        let is_crowded =
            self.clients.iter().any(|it| it.asked_at.is_some() && it.kind == Kind::Healthy);
        for (client, id) in self.clients.iter_mut().zip(0..) {
            let wants =
                client.requests_left > 0 && client.left.is_none() && client.silent_until <= now;
            if !wants || client.asked_at.is_some() && !is_check && !granted.contains(&id) {
                continue;
            }
            let waited = now - *client.asked_at.get_or_insert(now);
            // Its first request may come behind two failed trials. Later ones wait for other fast clients at most.
            let patience = Duration::from_secs(if client.moved == 0 { 3 } else { 1 });
            assert!(
                client.kind != Kind::Fast || waited <= patience,
                "a fast client waits for the crowd, after {} of its requests of {} bytes",
                client.moved / client.size,
                client.size
            );
            if self.pool.ask(id, client.size, now) {
                (client.left, client.asked_at) = (Some(client.size), None);
                self.outcome.overtakes += u64::from(client.kind == Kind::Fast && is_crowded);
            }
        }
    }

    fn check(&mut self) {
        for (client, id) in self.clients.iter_mut().zip(0..).filter(|(it, _)| it.left.is_some()) {
            self.pool.report(id, client.progress(), self.now);
            let bytes = client.moved - std::mem::replace(&mut client.moved_at_check, client.moved);
            self.congestion.record(bytes as u64, std::mem::take(&mut client.losses), self.now);
            // A reader that has stopped shuts its window. A writer that has stopped is only silent.
            let is_window_shut = client.is_stalled() && self.holding == Holding::Messages;
            let seen = Observation {
                is_due: true,
                moved: client.moved as u64,
                is_excused: self.congestion.is_congested(self.now) && !is_window_shut,
                round_trip: Duration::from_millis(50),
            };
            if client.watch.has_stopped(seen) && self.pool.holds_up_others(id) {
                assert!(client.is_stalled(), "a healthy client is dropped");
                (client.left, client.requests_left) = (None, 0);
                self.pool.remove(id, self.now);
                self.outcome.stallers_dropped += 1;
            }
        }
        self.pool.audit();
    }
}
