//! Runs the conformance cases on the TCP stack, and on the RDMA stack over each family of fake card. The
//! `guest` suite runs them on real verbs.

use libtest_mimic::Arguments;
use osd_net_rdma::Settings;
use osd_net_rdma::verbs::{DeviceCaps, PortKind};
use osd_net_tests::conformance::trials;
use osd_net_tests::fake::{Card, FakeFabric};
use osd_net_tests::keys;
use osd_net_tests::rig::Rig;

fn main() {
    let on_fake = |card: Card, settings: Settings| {
        move || {
            let fabric = FakeFabric::new(1);
            let rig = Rig::rdma("127.0.0.1", fabric.host([card]), settings.clone());
            let rig = if card.kind == PortKind::WithoutRc { rig.falling_back() } else { rig };
            (rig, move || fabric.expect_no_violation())
        }
    };
    // A minimal device: no memory windows, no SRQ, the shallowest send queue and the smallest buffer pool.
    let minimal_card = Card { caps: DeviceCaps { max_srq_wr: 0, ..Card::HNS.caps }, ..Card::HNS };
    let minimal = Settings { send_queue_depth: 4, pinned_bytes: 4 << 20, ..Settings::default() };
    let with_rail = Settings { rails: vec![Card::MLX5.ip.into()], ..Settings::default() };
    let all = [
        trials("ipv4", || (Rig::posix("127.0.0.1"), || ())),
        trials("ipv6", || (Rig::posix("::1"), || ())),
        trials("secure", || (Rig::posix("127.0.0.1").with_auth(keys::secure), || ())),
        trials("fake_mlx5", on_fake(Card::MLX5, Settings::default())),
        trials("fake_irdma", on_fake(Card::IRDMA, Settings::default())),
        trials("fake_bnxt_re", on_fake(Card::BNXT_RE, Settings::default())),
        trials("fake_hns", on_fake(Card::HNS, Settings::default())),
        trials("fake_hfi1", on_fake(Card::HFI1, Settings::default())),
        trials("fake_efa", on_fake(Card::EFA, Settings::default())),
        trials("fake_rail", on_fake(Card::MLX5, with_rail)),
        trials("minimal_fake_device", on_fake(minimal_card, minimal)),
    ];
    libtest_mimic::run(&Arguments::from_args(), all.into_iter().flatten().collect()).exit();
}
