use super::*;

const MS: Duration = Duration::from_millis(1);

/// A watch with an interval of 100 ms and a grace of 500, on a peer that is up.
struct Trial {
    watch: Watch,
    now: Instant,
    session_pings: usize,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut trial =
            Self { watch: Watch::new(100 * MS, 500 * MS, seed, now), now, session_pings: 0 };
        assert_eq!(trial.run(1000 + seed as u32, |_, _| true), [PeerEvent::Up]);
        trial
    }

    fn run(&mut self, millis: u32, answers: impl Fn(Side, Via) -> bool) -> Vec<PeerEvent> {
        let (end, mut events) = (self.now + millis * MS, Vec::new());
        while self.now < end {
            while let Some(action) = self.watch.poll(self.now) {
                match action {
                    Action::Tell(event) => events.push(event),
                    Action::Ping(side, via) if answers(side, via) => {
                        self.session_pings += usize::from(via == Via::Session);
                        self.watch.replied(side, via);
                    }
                    Action::Ping(..) => {}
                }
            }
            assert!(self.watch.deadline() > self.now, "it would spin");
            self.now = self.watch.deadline().min(end);
        }
        events
    }
}

fn silent(networks: Networks) -> PeerEvent {
    PeerEvent::Down { networks, cause: Cause::Silent }
}

#[test]
fn a_silent_peer_is_down_after_the_grace_and_within_one_more_interval() {
    for seed in 0..100 {
        let mut trial = Trial::new(seed);
        assert_eq!(trial.run(499, |_, _| false), []);
        assert_eq!(trial.run(112, |_, _| false), [silent(Networks::Both)]);
        assert_eq!(trial.run(5000, |_, _| false), []);
        assert_eq!(trial.run(101, |_, _| true), [PeerEvent::Up]);
    }
}

#[test]
fn the_failing_network_is_named_as_it_changes() {
    let mut trial = Trial::new(1);
    assert_eq!(trial.run(2000, |side, _| side == Side::Front), [silent(Networks::Cluster)]);
    assert_eq!(trial.run(2000, |_, _| false), [silent(Networks::Both)]);
    assert_eq!(trial.run(2000, |side, _| side == Side::Back), [silent(Networks::Public)]);
}

#[test]
fn a_peer_that_stops_or_returns_between_its_two_replies_gets_one_verdict() {
    let mut trial = Trial::new(2);
    assert_eq!(trial.run(100, |side, _| side == Side::Front), []);
    assert_eq!(trial.run(2000, |_, _| false), [silent(Networks::Both)]);
    assert_eq!(trial.run(200, |side, _| side == Side::Front), []);
    assert_eq!(trial.run(200, |_, _| true), [PeerEvent::Up]);
}

#[test]
fn a_stall_of_our_own_accuses_nobody() {
    let mut trial = Trial::new(3);
    assert_eq!(trial.run(150, |_, _| false), []);
    trial.now += 60_000 * MS;
    assert_eq!(trial.run(50, |_, _| false), []);
    assert_eq!(trial.run(1000, |_, _| true), []);
}

#[test]
fn lost_datagrams_degrade_the_fabric_and_leave_the_peer_up() {
    let mut trial = Trial::new(4);
    Side::BOTH.into_iter().for_each(|side| trial.watch.use_datagrams(side));
    trial.session_pings = 0;
    assert_eq!((trial.run(2000, |_, _| true), trial.session_pings), (vec![], 0));

    let back_loses = |side, via| (side, via) != (Side::Back, Via::Datagram);
    assert_eq!(trial.run(300, back_loses), []);
    assert_eq!(trial.run(500, |_, _| true), []);
    assert_eq!(trial.run(2000, back_loses), [PeerEvent::Degraded { networks: Networks::Cluster }]);
    assert_eq!(trial.run(200, |_, _| true), [PeerEvent::Restored]);

    assert_eq!(trial.run(2000, |_, _| false), [silent(Networks::Both)]);
    assert_eq!(trial.run(150, |_, via| via == Via::Session), [PeerEvent::Up]);
}
