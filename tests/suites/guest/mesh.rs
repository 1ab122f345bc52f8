//! `bench-osd mesh` on real verbs.

use osd_net_tests::mesh::{Member, expect_suspects, paths};
use serde_json::json;

use crate::support::{BlockedRdma, RXE1, RXE2};

fn start() -> [Member; 2] {
    let flags = format!("--hosts {RXE1},{RXE2} --auth-service-required none --json");
    [RXE1, RXE2].map(|ip| Member::start("exec", &format!("{flags} --public-addr {ip}")))
}

pub(crate) async fn both_transports_are_measured_and_blocked_rdma_is_named() {
    let report = expect_suspects(&mut start(), &json!([]));
    let over_rdma: Vec<_> = paths(&report).filter(|path| path["transport"] == "rdma").collect();
    assert_eq!((paths(&report).count(), over_rdma.len()), (4, 2), "{report}");
    assert!(
        over_rdma.iter().all(|it| it["bytes_per_sec"] != 0.0 && it["retransmits"].is_u64()),
        "{report}"
    );

    // A reliable queue pair needs both directions, so both fall back.
    let _blocked = BlockedRdma::new();
    let suspect = |from, to| json!({ "from": from, "to": to, "verdict": "fallback" });
    let report = expect_suspects(&mut start(), &json!([suspect(RXE1, RXE2), suspect(RXE2, RXE1)]));
    assert!(
        paths(&report).all(|it| (it["transport"] == "tcp") == (it["verdict"] == "ok")),
        "{report}"
    );
}
