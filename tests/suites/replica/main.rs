//! The messages between OSDs, and the example `replica_osd`, against stock OSDs of Ceph 18 and 20.

mod capture;
mod copies;
mod intervals;
mod rig;
mod settings;
mod traffic;

macro_rules! cases {
    ($release:literal: $($module:ident::$case:ident),+ $(,)?) => {$(
        #[test]
        #[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
        fn $case() {
            crate::$module::$case($release);
        }
    )+};
}

mod ceph_18 {
    cases!("18":
        traffic::every_captured_message_is_encoded_again_byte_for_byte,
        copies::the_model_checker_passes_while_the_replica_is_killed,
        copies::a_changed_byte_is_found_and_repaired,
        copies::a_pg_goes_on_when_the_map_makes_the_replica_its_primary,
        copies::a_primary_that_takes_the_replicas_log_reports_its_pg_truly,
    );
}

mod ceph_20 {
    cases!("20":
        traffic::every_captured_message_is_encoded_again_byte_for_byte,
        copies::the_model_checker_passes_while_the_replica_is_killed,
        copies::a_restarted_replica_does_not_vouch_for_writes_that_it_has_lost,
        copies::a_primary_recovers_from_the_replica_and_overrules_its_log,
        settings::the_map_has_a_pools_options_and_each_osds_place,
        intervals::our_intervals_are_cephs_through_splits_and_merges,
    );
}
