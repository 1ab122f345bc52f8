//! The daemon's log: it blocks no worker, unauthenticated peers cannot flood it, and a filter
//! follows one connection.

use std::io::Write;
use std::net::TcpStream;
use std::time::Instant;

use osd_net_tests::daemon::Daemon;
use osd_net_tests::raw_peer::{RawPeer, expect_disconnect};
use osd_net_tests::wait::until;

/// Sends HTTP requests to the msgr2 port, as a load balancer might. Each causes a warning.
fn send_health_checks(daemon: &Daemon, count: u64) {
    for _ in 0..count {
        let mut stream = TcpStream::connect(daemon.addr.socket()).unwrap();
        stream.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
        expect_disconnect(&mut stream);
    }
}

#[test]
fn a_daemon_whose_log_is_not_read_serves_and_stops() {
    // Standard error is a pipe that is full from the start.
    let full_pipe = "mkfifo $FOLDER/pipe; exec 3<>$FOLDER/pipe; \
        dd if=/dev/zero of=$FOLDER/pipe oflag=nonblock 2>/dev/null; exec 2>$FOLDER/pipe";
    let daemon = Daemon::start_under(full_pipe, "--debug-ms 5");
    send_health_checks(&daemon, 500);
    daemon.bench("--ops 1000 --connections 6");
    assert!(daemon.admin("log stats")["queued_lines"].as_u64() >= Some(99));
    daemon.stop();
}

#[test]
fn lines_that_a_peer_causes_are_rate_limited_and_the_rest_are_counted() {
    let (start, daemon) = (Instant::now(), Daemon::start(""));
    send_health_checks(&daemon, 1000);
    let lines = || daemon.log().lines().count() as u64;
    until("each warning is logged or counted", || {
        lines() + daemon.count("msgr_suppressed_log_lines") == 1000
    });
    assert!((100..=110 + 10 * start.elapsed().as_secs()).contains(&lines()), "{}", lines());
}

#[test]
fn the_log_filter_is_set_shown_and_cleared() {
    let (daemon, filter) = (Daemon::start(""), "[connection{id=7}]=debug");
    assert_eq!(daemon.admin("log filter")["filter"], "off");
    assert!(daemon.ctl(&format!("log filter {filter}")).contains(filter));
    let refusal = daemon.admin("log filter id=8");
    assert!(refusal["error"].as_str().unwrap().contains("expected a filter such as"), "{refusal}");
    assert_eq!(daemon.admin("log filter")["filter"], filter);
    assert_eq!(daemon.admin("log filter off")["filter"], "off");
}

/// An operator learns the id from `messenger dump`, so the connection began while debug was off.
#[test]
fn a_filter_follows_a_connection_that_was_already_open() {
    let daemon = Daemon::start("");
    let connections =
        || daemon.admin("messenger dump public")["messengers"][0]["connections"].take();
    let followed = RawPeer::client(daemon.addr);
    until("the connection is listed", || connections()[0]["id"].is_u64());
    let id = connections()[0]["id"].take();
    daemon.admin(&format!("log filter [connection{{id={id}}}]=debug"));

    let other = RawPeer::client(daemon.addr);
    until("the other connection is listed", || connections()[1].is_object());
    drop(other);
    until("the other connection has ended", || connections()[1].is_null());
    drop(followed);
    until("the connection's end is logged", || daemon.log().ends_with('\n'));
    let (log, span) = (daemon.log(), format!("connection{{id={id} peer="));
    assert!(
        log.lines().all(|line| line.contains(&span) && line.contains("transport=tcp")),
        "{log}"
    );
}
