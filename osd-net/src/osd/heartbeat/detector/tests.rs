//! Tests the failure detector against a scripted peer.

use super::*;

const MS: Duration = Duration::from_millis(1);

/// Runs a detector on virtual time, with an interval of 100 ms and a grace of 500 ms.
struct Harness {
    detector: FailureDetector,
    now: Instant,
    session_pings: usize,
}

impl Harness {
    /// Starts with a peer that is up. The seed also shifts the phase of the pings.
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut harness = Self {
            detector: FailureDetector::new(100 * MS, 500 * MS, seed, now),
            now,
            session_pings: 0,
        };
        assert_eq!(harness.run(1000 + seed as u32, |_, _| true), [PeerEvent::Up]);
        harness
    }

    /// Lets `millis` pass, answers the pings that `answers` selects, and returns the events.
    fn run(
        &mut self,
        millis: u32,
        answers: impl Fn(Interface, PingTransport) -> bool,
    ) -> Vec<PeerEvent> {
        let (end, mut events) = (self.now + millis * MS, Vec::new());
        while self.now < end {
            while let Some(action) = self.detector.poll(self.now) {
                match action {
                    Action::Notify(event) => events.push(event),
                    Action::Ping(interface, transport) if answers(interface, transport) => {
                        self.session_pings += usize::from(transport == PingTransport::Session);
                        self.detector.handle_reply(interface, transport);
                    }
                    Action::Ping(..) => {}
                }
            }
            assert!(self.detector.deadline() > self.now, "the task would spin");
            self.now = self.detector.deadline().min(end);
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
        let mut harness = Harness::new(seed);
        assert_eq!(harness.run(499, |_, _| false), []);
        assert_eq!(harness.run(112, |_, _| false), [silent(Networks::Both)]);
        assert_eq!(harness.run(5000, |_, _| false), []);
        assert_eq!(harness.run(101, |_, _| true), [PeerEvent::Up]);
    }
}

#[test]
fn the_failing_network_is_named_as_it_changes() {
    let mut harness = Harness::new(1);
    assert_eq!(
        harness.run(2000, |interface, _| interface == Interface::Front),
        [silent(Networks::Cluster)]
    );
    assert_eq!(harness.run(2000, |_, _| false), [silent(Networks::Both)]);
    assert_eq!(
        harness.run(2000, |interface, _| interface == Interface::Back),
        [silent(Networks::Public)]
    );
}

#[test]
fn a_peer_that_stops_or_returns_between_its_two_replies_causes_one_event() {
    let mut harness = Harness::new(2);
    assert_eq!(harness.run(100, |interface, _| interface == Interface::Front), []);
    assert_eq!(harness.run(2000, |_, _| false), [silent(Networks::Both)]);
    assert_eq!(harness.run(200, |interface, _| interface == Interface::Front), []);
    assert_eq!(harness.run(200, |_, _| true), [PeerEvent::Up]);
}

#[test]
fn a_local_stall_does_not_fail_the_peer() {
    let mut harness = Harness::new(3);
    assert_eq!(harness.run(150, |_, _| false), []);
    harness.now += 60_000 * MS;
    assert_eq!(harness.run(50, |_, _| false), []);
    assert_eq!(harness.run(1000, |_, _| true), []);
}

#[test]
fn lost_datagrams_degrade_the_network_and_leave_the_peer_up() {
    let mut harness = Harness::new(4);
    Interface::BOTH
        .into_iter()
        .for_each(|interface| harness.detector.handle_datagrams_ready(interface));
    harness.session_pings = 0;
    assert_eq!((harness.run(2000, |_, _| true), harness.session_pings), (vec![], 0));

    let back_loses_datagrams =
        |interface, transport| (interface, transport) != (Interface::Back, PingTransport::Datagram);
    assert_eq!(harness.run(300, back_loses_datagrams), []);
    assert_eq!(harness.run(500, |_, _| true), []);
    assert_eq!(
        harness.run(2000, back_loses_datagrams),
        [PeerEvent::Degraded { networks: Networks::Cluster }]
    );
    assert_eq!(harness.run(200, |_, _| true), [PeerEvent::Restored]);

    assert_eq!(harness.run(2000, |_, _| false), [silent(Networks::Both)]);
    assert_eq!(
        harness.run(150, |_, transport| transport == PingTransport::Session),
        [PeerEvent::Up]
    );
}
