//! The peer table's section of the perf counters.

use super::peer::Peer;
use super::table::PeerTable;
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
}
