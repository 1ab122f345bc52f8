//! Runs the subscriber on spans like the messenger's, and reads the lines that it writes.

use std::io::{Read, Seek};
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, debug, debug_span, trace, warn};

use super::filter::{Filter, SpanFilter};
use super::{FilterHandle, subscriber};

/// Returns the lines that `test` logs, without their time, level and thread.
fn lines_logged(debug_ms: u8, test: impl FnOnce(&FilterHandle)) -> Vec<String> {
    // `tracing` has one maximum level for the whole process.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock();
    let mut file = Arc::new(tempfile::tempfile().unwrap());
    let (subscriber, handle) = subscriber(Filter::new(Level::WARN, debug_ms), file.clone());
    tracing::subscriber::with_default(subscriber, || test(&handle));
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    let thread = std::thread::current();
    let after_thread =
        |line: &str| line.split_once(thread.name().unwrap()).unwrap().1.trim().into();
    text.lines().map(after_thread).collect()
}

fn connection(id: u64, peer: &str) -> Span {
    debug_span!("connection", id, %peer, transport = "tcp")
}

fn set_filter(handle: &FilterHandle, text: &str) {
    handle.modify(|filter| filter.span = Some(text.parse().unwrap())).unwrap();
}

#[test]
fn a_line_has_the_current_fields_of_each_enclosing_span() {
    let lines = lines_logged(5, |_| {
        let _accept = debug_span!("accept", remote = %"127.0.0.1:2").entered();
        let span = connection(7, "v2:127.0.0.1:1/0").entered();
        debug!("one");
        span.record("transport", "rdma");
        warn!("two");
    });
    let spans = "accept{remote=127.0.0.1:2}:connection{id=7 peer=v2:127.0.0.1:1/0";
    assert_eq!(
        lines,
        [format!("{spans} transport=tcp}}: one"), format!("{spans} transport=rdma}}: two")]
    );
}

#[test]
fn control_characters_in_a_field_are_escaped() {
    let lines = lines_logged(5, |_| {
        let span = connection(7, "\x1b[2J\n\u{202e}").entered();
        span.record("transport", "\r");
        debug!("text");
    });
    assert_eq!(lines, [r"connection{id=7 peer=\u{1b}[2J\n\u{202e} transport=\r}: text"]);
}

#[test]
fn a_filter_logs_one_connection_and_every_warning() {
    for filter in ["[connection{id=7}]=debug", "[connection{peer=[::1]:1,transport=tcp}]=debug"] {
        let lines = lines_logged(0, |handle| {
            set_filter(handle, filter);
            let (chosen, other) = (connection(7, "[::1]:1"), connection(70, "[::1]:10"));
            debug!("outside any span");
            debug_span!("accept", id = 7).in_scope(|| debug!("in a span of another name"));
            other.in_scope(|| debug!("in another connection"));
            chosen.in_scope(|| trace!("too verbose"));
            chosen.in_scope(|| debug!("entered"));
            chosen.in_scope(|| debug_span!("inner").in_scope(|| debug!("nested")));
            debug!(parent: &chosen, "child");
            other.in_scope(|| warn!("warning"));
        });
        let messages: Vec<_> = lines.iter().map(|it| it.rsplit_once(": ").unwrap().1).collect();
        assert_eq!(messages, ["entered", "nested", "child", "warning"], "{filter}");
    }
}

#[test]
fn a_new_filter_matches_a_span_that_exists_by_its_current_fields() {
    let lines = lines_logged(0, |handle| {
        set_filter(handle, "[accept]=debug");
        let span = connection(7, "a").entered();
        set_filter(handle, "[connection{transport=rdma}]=debug");
        debug!("before the upgrade");
        span.record("transport", "rdma");
        debug!("after the upgrade");
    });
    assert_eq!(lines, ["connection{id=7 peer=a transport=rdma}: after the upgrade"]);
}

#[test]
fn debug_spans_and_events_are_disabled_while_debug_is_off() {
    fn must_not_run() -> u8 {
        panic!("the arguments of a disabled event were evaluated")
    }
    let assert_off = || {
        assert_eq!(LevelFilter::current(), LevelFilter::WARN);
        assert!(connection(7, "a").is_disabled());
        debug!("{}", must_not_run());
    };
    let lines = lines_logged(0, |handle| {
        assert_off();
        set_filter(handle, "[connection]=debug");
        assert!(!connection(7, "a").is_disabled());
        handle.modify(|filter| filter.span = None).unwrap();
        assert_off();
    });
    assert_eq!(lines, [""; 0]);
}

#[test]
fn a_filter_prints_as_it_was_given_and_a_malformed_one_is_refused() {
    for text in ["[accept]=debug", "[connection{id=7,peer=v2:[::1]:6800/3}]=debug"] {
        assert_eq!(text.parse::<SpanFilter>().unwrap().to_string(), text);
    }
    for text in [
        "",
        "debug",
        "[]=debug",
        "[connection]=trace",
        "[connection{id=7}]",
        "[connection{id=7]=debug",
        "[connection{id}]=debug",
        "[connection{id=}]=debug",
        "[accept]=debug,[connection]=debug",
        "[connection{id=7}]=debug,[connection{id=8}]=debug",
    ] {
        assert!(text.parse::<SpanFilter>().is_err(), "{text}");
    }
}
