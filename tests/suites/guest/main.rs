//! The RDMA stack on real verbs. Run on the host, this boots the lab's guest and runs itself there.
//!
//! The guest has three Soft-RoCE devices: `rxe0` alone, and `rxe1` and `rxe2` at the two ends of
//! a link.

mod daemons;
mod doctor;
mod faults;
mod heartbeats;
mod transfers;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use osd_net_rdma::Settings;
use osd_net_rdma::verbs::Libibverbs;
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::block_on;
use osd_net_tests::{conformance, lab};

const RXE0: &str = "192.0.2.1";
const RXE1: &str = "198.51.100.1";
const RXE2: &str = "198.51.100.2";

fn rig(ip: &str) -> Rig {
    Rig::rdma(ip, Libibverbs, Settings::default())
}

/// While it lives, RDMA from `rxe1` to `rxe2` goes to nobody. The ports stay up, and TCP between
/// two local addresses goes over loopback.
struct BlockedRdma;

impl BlockedRdma {
    fn new() -> Self {
        lab::shell(&format!("ip neigh replace {RXE2} lladdr 02:00:00:00:00:01 dev va"));
        Self
    }
}

impl Drop for BlockedRdma {
    fn drop(&mut self) {
        lab::shell(&format!("ip neigh del {RXE2} dev va"));
    }
}

macro_rules! trials {
    ($($module:ident::$case:ident,)+) => {
        [$(Trial::test(concat!(stringify!($module), "::", stringify!($case)), || {
            block_on($module::$case());
            Ok(())
        })),+]
    };
}

fn main() -> ExitCode {
    // One at a time: the tests change the guest's links, and count its threads.
    let args = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    if !args.list && std::env::var_os("IN_LAB_GUEST").is_none() {
        if !lab::is_installed() {
            return ExitCode::SUCCESS;
        }
        let mut guest = lab::script("rxe-vm");
        guest
            .env("LIMIT_S", "2400")
            .arg(std::env::current_exe().unwrap())
            .args(std::env::args().skip(1));
        return if guest.status().unwrap().success() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        };
    }
    let mut all = conformance::trials("soft_roce", || (rig(RXE0), || ()));
    all.extend(trials!(
        daemons::bench_osd_verifies_and_the_device_counts_the_packets,
        daemons::ceph_s_tool_shows_one_poller_beside_the_workers,
        daemons::one_port_serves_ceph_over_rdma_and_both_stacks_of_ours_at_once,
        daemons::bench_osd_finds_out_that_ceph_s_server_is_on_rdma,
        daemons::secure_mode_verifies_over_rdma_with_bulk_transfers,
        daemons::bench_osd_verifies_an_osd_of_a_cluster_on_rdma,
        daemons::three_hundred_connections_fit_the_default_budget,
        daemons::an_unprivileged_daemon_works_with_8_mib_of_memlock,
        daemons::too_little_memlock_names_the_fix,
        transfers::payloads_from_the_pool_are_never_copied,
        transfers::small_messages_share_doorbells_and_completions,
        transfers::a_read_with_a_revoked_key_fails,
        transfers::a_flood_on_one_device_does_not_starve_another,
        transfers::a_worker_that_starts_the_poller_does_not_lend_it_its_name,
        transfers::running_children_does_not_disturb_transfers,
        heartbeats::acknowledged_writes_are_on_every_replica_after_link_cuts,
        heartbeats::lost_datagrams_degrade_the_fabric_and_a_frozen_peer_is_down,
        heartbeats::two_hundred_peers_take_no_more_queue_pairs_or_memory_than_two,
        doctor::a_sound_host_and_path_pass,
        doctor::a_port_that_is_down_low_memlock_and_blocked_rdma_are_named,
        daemons::the_port_s_counters_share_the_reset_and_a_sweep_has_both_transports,
        faults::twenty_thousand_messages_cross_fifty_queue_pair_errors,
        faults::a_lossless_session_leaves_a_cut_path_and_returns_with_it,
        faults::deleting_a_device_neither_crashes_nor_hangs_the_daemon,
    ));
    libtest_mimic::run(&args, all).exit_code()
}
