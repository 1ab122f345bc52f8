//! The peer table's section of the perf counters.

use metrics::{describe_gauge, gauge};

use super::peer::Peer;
use super::table::PeerTable;
use crate::osd::heartbeat::Networks;
use crate::process::perf::{Reading, Section, SectionSource, Value};

impl SectionSource for PeerTable {
    fn read_section(&self) -> Section {
        let peers = self.all();
        let count = |name, help, matches: fn(&Peer) -> bool| {
            let count = peers.iter().filter(|peer| matches(peer)).count();
            Reading::new(name, help, Value::Gauge(count as u64))
        };
        let is_degraded = |peer: &Peer| peer.state().detector.degraded().is_some();
        Section {
            name: format!("Peers::osd.{}", self.whoami()),
            metric_prefix: "osd_net_peers",
            labels: vec![("osd", self.whoami().to_string())],
            readings: vec![
                count("up", "Peers that answer heartbeats on both networks.", Peer::is_up),
                count("down", "Peers that do not.", |peer| !peer.is_up()),
                count("degraded", "Peers whose RDMA datagrams are lost.", is_degraded),
            ],
        }
    }

    /// Says which peer fails on which network. A series cannot be removed, so that of a former peer is left at 0.
    fn export_metrics(&self) {
        describe_gauge!(
            "osd_net_peer_failing",
            "Whether a peer has stopped answering heartbeats on a network."
        );
        let mut exported = self.exported_peers.lock();
        exported.extend(self.all().iter().map(Peer::id));
        exported.retain(|id| {
            let peer = self.get(*id);
            let failing = peer.as_ref().and_then(Peer::failing_networks);
            for (network, name) in [(Networks::Public, "public"), (Networks::Cluster, "cluster")] {
                let labels = [
                    ("osd", self.whoami().to_string()),
                    ("peer", id.to_string()),
                    ("network", name.into()),
                ];
                let is_failing = failing.is_some_and(|it| it == network || it == Networks::Both);
                gauge!("osd_net_peer_failing", &labels).set(u8::from(is_failing));
            }
            peer.is_some()
        });
    }
}
