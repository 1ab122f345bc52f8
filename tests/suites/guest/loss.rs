//! Paths that lose, delay and reorder packets.

use std::time::Duration;

use osd_net::{Counter, Transport};
use osd_net_rdma::{Settings, Stat};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::Qdisc;
use osd_net_tests::numbered::stream;

use crate::support::{BlockedRdma, RXE1, daemon_flags, device_status, rigs_across_the_link};

fn message_len(n: u64) -> usize {
    if n.is_multiple_of(20) { 200_000 } else { n as usize * 37 % 9000 }
}

pub(crate) async fn a_lossless_session_delivers_everything_under_loss_delay_and_reordering() {
    // The card's usual timeout would make each lost packet cost a second.
    let [from, to] = rigs_across_the_link(&Settings { ack_timeout: 15, ..Settings::default() });
    for qdisc in [
        "netem loss 1%",
        "netem delay 5ms 2ms",
        "netem delay 2ms reorder 5%",
        "tbf rate 32mbit burst 16k limit 32k",
    ] {
        let (_client, connection, server) = from.lossless_pair(&to).await;
        let _impaired = Qdisc::new(&["va", "vb"], qdisc);
        stream(&connection, &server, 0..300, message_len).await;
    }
    let status = device_status(&Daemon::start(&daemon_flags(RXE1)));
    let counters = status["port_counters"]["1"]["retransmissions"].as_object().unwrap();
    assert!(counters.values().any(|count| count != 0), "{status}");
}

/// Soft-RoCE never runs out of its seven retries, so only our own deadline ends this.
pub(crate) async fn a_path_that_drops_everything_is_given_up_by_the_deadline() {
    let [from, to] = rigs_across_the_link(&Settings {
        stall_timeout: Duration::from_secs(4),
        ..Settings::default()
    });
    let (client, connection, server) = from.lossless_pair(&to).await;
    let _blocked = BlockedRdma::new();
    stream(&connection, &server, 0..100, message_len).await;
    assert_eq!((connection.transport(), client.count(Counter::Reconnects)), (Transport::Tcp, 1));
    assert!(from.device().stat(Stat::Stalls) + to.device().stat(Stat::Stalls) > 0);
}
