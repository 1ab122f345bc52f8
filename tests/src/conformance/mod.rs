//! The conformance cases: what every stack must do. They are written against `dyn Messenger`, and
//! the `conformance` and `guest` suites run them on each stack.

mod budget;
mod delivery;
mod lifecycle;
mod lossless;
mod placement;
mod sharing;

use libtest_mimic::Trial;

use crate::rig::Rig;
use crate::wait::block_on;

macro_rules! cases {
    ($stack:ident, $rig:ident: $($module:ident::$case:ident,)+) => {
        vec![$({
            let rig = $rig.clone();
            Trial::test(format!("{}::{}", $stack, stringify!($case)), move || {
                let (rig, final_check) = rig();
                block_on($module::$case(&rig));
                rig.expect_all_returned();
                final_check();
                Ok(())
            })
        }),+]
    };
}

/// Returns a test for every case. Each calls `rig` for a new rig, and for a check to run after the
/// case.
pub fn trials<V: FnOnce()>(
    stack: &str,
    rig: impl Fn() -> (Rig, V) + Clone + Send + 'static,
) -> Vec<Trial> {
    cases!(stack, rig:
        delivery::payloads_from_nothing_to_64_mib_arrive_byte_for_byte,
        delivery::every_field_and_segment_of_an_unknown_type_passes_through,
        delivery::a_buffer_sends_nothing_of_an_earlier_message,
        delivery::each_of_many_senders_keeps_its_order,
        delivery::the_last_message_of_a_burst_always_arrives,
        delivery::an_inline_handler_runs_on_a_worker,
        delivery::a_plain_thread_can_drain_the_inbox,
        delivery::a_stalled_reader_pushes_back_and_loses_nothing,
        delivery::a_peer_that_does_not_read_its_replies_is_not_served_further,
        delivery::a_stalled_reader_does_not_hold_up_other_peers,
        delivery::an_urgent_message_overtakes_a_queue_of_large_ones,
        delivery::an_oversized_message_is_handed_back,
        budget::a_small_payload_keeps_no_read_buffer_alive,
        budget::stalled_readers_are_dropped_and_the_others_are_served,
        budget::past_the_budget_the_peer_that_holds_the_most_is_dropped,
        budget::stalled_writers_block_no_small_or_large_write,
        budget::stalled_lossless_writers_lose_their_links_but_no_message,
        budget::large_writers_take_turns_and_none_is_dropped,
        budget::queues_for_absent_peers_share_a_quarter_of_the_budget,
        budget::announced_replies_wait_for_room_and_no_client_is_dropped,
        sharing::holding_one_clients_messages_stops_no_other_client,
        sharing::a_paused_connection_delivers_nothing_and_loses_nothing,
        sharing::a_client_that_has_gone_is_noticed_while_it_is_throttled,
        sharing::a_queue_that_is_full_of_recovery_takes_more_urgent_messages,
        sharing::a_class_limits_the_requests_and_replies_of_all_its_connections,
        placement::long_payloads_arrive_aligned_with_their_block_checksums,
        placement::only_an_authenticated_peer_gets_lent_memory_and_all_of_it_returns,
        placement::the_throttle_counts_a_lent_buffer_that_is_far_too_long,
        placement::a_connection_moves_between_workers_and_loses_nothing,
        placement::a_handler_runs_a_future_that_stays_on_its_worker,
        lifecycle::both_sides_learn_of_the_session_and_of_each_other,
        lifecycle::one_address_has_one_connection_until_that_ends,
        lifecycle::mark_down_ends_both_sides,
        lifecycle::shutdown_delivers_what_was_queued_and_frees_the_port,
        lifecycle::both_sides_can_close_at_once,
        lifecycle::a_refused_connection_and_a_busy_port_name_the_fix,
        lifecycle::a_peer_with_the_wrong_type_or_nonce_is_refused,
        lifecycle::a_panicking_handler_closes_only_its_connection,
        lossless::a_connection_race_ends_with_one_session,
        lossless::injected_failures_lose_and_repeat_nothing,
        lossless::a_restarted_server_is_a_reset_and_is_served_again,
        lossless::a_restarted_peer_is_a_reset_even_with_nothing_to_send,
        lossless::messages_wait_for_a_peer_that_starts_later,
        lossless::peers_that_send_each_other_large_replies_do_not_deadlock,
        lossless::a_new_connection_waits_for_the_one_that_is_closing,
        lossless::large_replies_do_not_deadlock_on_their_acks,
    )
}
