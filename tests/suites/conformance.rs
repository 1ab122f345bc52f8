//! Runs the conformance cases on the TCP stack, and on the RDMA stack over the fake device. The
//! `guest` suite runs them on real verbs.

use libtest_mimic::Arguments;
use osd_net_rdma::Settings;
use osd_net_tests::conformance::trials;
use osd_net_tests::fake::{Card, FakeFabric};
use osd_net_tests::keys;
use osd_net_tests::rig::Rig;

fn main() {
    let on_fake = |card: Card, settings: Settings| {
        move || {
            let fabric = FakeFabric::new(1);
            let rig = Rig::rdma("127.0.0.1", fabric.host([card]), settings.clone());
            (rig, move || fabric.expect_no_violation())
        }
    };
    // A minimal device: no memory windows, the shallowest send queue and the smallest buffer pool.
    let minimal_card = Card { windows: false, ..Card::default() };
    let minimal = Settings { send_queue_depth: 4, pinned_bytes: 4 << 20, ..Settings::default() };
    let all = [
        trials("ipv4", || (Rig::posix("127.0.0.1"), || ())),
        trials("ipv6", || (Rig::posix("::1"), || ())),
        trials("secure", || (Rig::posix("127.0.0.1").with_auth(keys::secure), || ())),
        trials("fake_device", on_fake(Card::default(), Settings::default())),
        trials("minimal_fake_device", on_fake(minimal_card, minimal)),
    ];
    libtest_mimic::run(&Arguments::from_args(), all.into_iter().flatten().collect()).exit();
}
