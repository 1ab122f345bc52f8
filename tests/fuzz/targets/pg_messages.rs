#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    osd_net_tests::fuzz::pg_messages(bytes);
});
