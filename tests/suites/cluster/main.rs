//! osd-net in stock Ceph clusters, which keep their defaults. `osd.0` is Ceph's, and `osd.1` is ours.

mod bench;
mod captures;
mod client;
mod conformance;
mod declined;
mod differential;
mod embedding;
mod failures;
mod finding;
mod harm;
mod lifecycle;
mod maps;
mod moves;
mod objecter;
mod operations;
mod pgs;
mod protocol;
mod random_requests;
mod rules;
mod setup;
mod space;
mod stores;
mod survey;
mod watch;

use std::process::Command;

use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::finish;

/// Defines a test for each case, which runs it against one Ceph release.
macro_rules! against {
    ($release:literal: $($(#[$more:meta])? $module:ident::$case:ident),+ $(,)?) => {$(
        #[test]
        #[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
        $(#[$more])?
        fn $case() {
            osd_net_tests::wait::block_on(crate::$module::$case($release));
        }
    )+};
}

macro_rules! common_cases {
    ($release:literal) => {
        against!($release:
            protocol::stock_rados_uses_osd_netd_in_both_modes,
            protocol::bench_osd_verifies_a_real_osd_and_leaves_it_as_it_was,
            protocol::a_real_osd_does_all_five_operations_with_or_without_keys,
            protocol::load_runs_through_key_rotations_and_a_monitor_restart,
            protocol::a_lossless_session_with_a_real_osd_survives_cuts,
            protocol::a_real_osd_and_ours_report_each_other_only_when_frozen,
            harm::our_osd_and_its_pool_leave_the_cluster_healthy,
            #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
            survey::a_healthy_a_lossy_and_a_blocked_osd_are_told_apart,
            pgs::a_pg_is_served_only_if_no_other_osd_may_have_its_objects,
            moves::a_misplaced_osd_stays_down_and_returns_with_its_store,
            moves::a_lost_store_is_reported_until_its_objects_are_given_up,
        );
    };
}

mod ceph_16 {
    common_cases!("16");
    against!("16":
        declined::an_mds_outlives_a_file_that_is_overwritten_in_our_pool,
        declined::an_images_snapshot_fails_only_that_images_writes,
        space::a_pool_is_counted_and_gives_its_room_back,
        stores::rbd_sizes_copies_and_shrinks_an_image_whose_data_we_hold,
    );
}

mod ceph_18 {
    common_cases!("18");
    against!("18":
        declined::a_tier_or_a_snapshot_makes_requests_wait_until_it_is_undone,
        declined::a_service_gets_the_pools_that_it_supports,
        bench::a_run_waits_out_a_pause_and_goes_on_through_a_split,
        bench::an_erasure_coded_pool_is_measured_while_its_primaries_move,
        bench::a_verified_run_outlives_kills_reweights_and_splits,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        finding::each_program_finds_the_cluster_and_the_key_where_rados_does,
        objecter::our_client_follows_a_cache_tier,
        operations::a_request_that_the_store_holds_raises_slow_ops,
        operations::a_cluster_without_data_checksums_is_joined_and_measured,
        operations::what_runbooks_send_to_every_osd_succeeds,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        operations::it_boots_after_a_power_cut,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        watch::a_lossy_member_of_a_bond_is_reported_and_cleared,
        maps::a_client_that_is_far_behind_or_older_still_learns_of_new_maps,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        maps::an_osd_without_monitors_learns_from_its_peers,
        moves::a_stock_osds_id_is_refused_until_it_is_destroyed,
        protocol::each_compression_is_exchanged_with_a_real_osd,
        setup::forced_compression_spares_a_stock_osds_public_address,
        captures::captured_requests_are_encoded_again_byte_for_byte,
        differential::random_requests_get_a_stock_osds_answers,
        conformance::the_librados_suites_pass,
        conformance::the_model_checker_passes_with_cut_links_and_changing_maps,
    );
}

mod ceph_20 {
    common_cases!("20");
    against!("20":
        protocol::aes256k_keys_work_both_ways,
        conformance::each_operation_gets_a_stock_osds_answer,
        conformance::capabilities_mean_what_they_mean_to_ceph,
        differential::random_requests_get_a_stock_osds_answers,
        stores::both_stores_keep_the_rules_for_odd_requests,
        rules::names_and_sizes_have_a_stock_osds_limits,
        space::a_write_that_does_not_fit_waits_for_room,
        space::a_write_that_does_not_fit_holds_back_only_its_own_object,
        space::the_file_osd_frees_a_pool_that_was_deleted_while_it_was_down,
        moves::a_pg_stays_with_its_objects_wherever_it_is_placed,
        maps::a_long_history_of_maps_is_read_past_the_time_limit,
        failures::the_osds_of_one_machine_have_one_vote,
        embedding::the_shortest_osd_serves_rados_and_keeps_the_rules,
        objecter::our_client_puts_objects_where_rados_finds_them,
        objecter::our_osd_is_a_client_of_a_stock_one,
        operations::the_manager_has_our_counters_latency_and_heartbeats,
        bench::an_erasure_coded_pool_is_measured_while_its_primaries_move,
        bench::a_job_that_would_fill_a_pool_is_refused_and_a_full_pool_is_left_clean,
        bench::cleanup_removes_what_a_killed_run_left_and_nothing_else,
        bench::several_hosts_load_one_pool_with_the_clusters_key,
        bench::a_verified_run_outlives_kills_reweights_and_splits,
        embedding::the_file_osd_keeps_its_objects_across_a_restart,
        embedding::the_released_file_osd_works_and_its_folder_opens,
        embedding::an_osd_that_peers_gets_maps_sessions_and_a_say_in_heartbeats,
        embedding::a_stock_client_takes_our_backoffs_and_watch_events,
        harm::blocklisted_addresses_and_ranges_are_refused,
        harm::an_epoch_of_a_thousand_osds_costs_only_its_change,
        harm::a_rolling_restart_of_the_monitors_fails_no_operation,
        pgs::a_client_with_an_old_map_gets_the_new_one_and_no_answer,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        failures::a_rejecting_firewall_gets_no_healthy_osd_marked_down,
        failures::a_killed_osd_is_reported_at_once_and_its_session_ends,
        lifecycle::the_daemon_obeys_noup_stop_and_destroy,
        lifecycle::a_flapping_or_replaced_daemon_gives_up,
        lifecycle::a_refused_boot_says_why_and_is_seldom_repeated,
        setup::the_monitors_options_are_fetched_and_followed,
        setup::an_embedder_gets_the_monitors_options_without_asking,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        setup::addresses_are_chosen_as_ceph_chooses_them,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        setup::the_cluster_is_found_through_variables_and_dns,
        setup::a_request_over_the_largest_message_gets_emsgsize,
        setup::a_named_cluster_is_joined_with_the_key_and_mode_in_ceph_args,
        setup::a_clock_that_is_hours_off_changes_nothing,
        survey::osds_that_never_answer_do_not_hold_up_the_rest,
        #[cfg_attr(all(feature = "lab", not(feature = "root")), ignore = "it needs root")]
        survey::the_cluster_network_is_seen_from_a_host_that_is_on_it,
        operations::a_request_that_the_store_holds_raises_slow_ops,
        operations::keys_rotate_and_a_hangup_ends_nothing,
        watch::a_healthy_cluster_under_load_raises_no_alert,
    );
}

/// Starts a cluster, and `osd-netd` in it as the only OSD of the pool `ours`.
fn joined(release: &'static str, lines: &[&str]) -> (Cluster, Daemon) {
    let cluster = Cluster::start(release, lines);
    cluster.create_osd_1();
    let daemon = cluster.join();
    (cluster, daemon)
}

/// Runs a command that must fail, and returns its standard error.
fn error_of(mut command: Command) -> String {
    let output = finish(&mut command);
    assert!(!output.status.success(), "{command:?}");
    String::from_utf8(output.stderr).unwrap()
}
