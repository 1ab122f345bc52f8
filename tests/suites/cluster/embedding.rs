//! OSDs that an embedder writes on the public API.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use osd_net::cluster::{EncodedMap, MonRequest, PgId};
use osd_net::osd::{
    Backoff, BackoffAction, Errno, Operation, OsdOpReply, Output, Request, Requests, Service,
    WatchEvent,
};
use osd_net::pg::{PgStat, PgState};
use osd_net::{AskError, Connection, Event, Inbox, Message, Network, Received};
use osd_net_msgr::wire::codec::Encoder;
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::lab::{Process, finish, program, succeed};
use osd_net_tests::wait::{WAIT_TIMEOUT, until, with_timeout};
use parking_lot::Mutex;
use serde_json::json;

use crate::client::Client;
use crate::error_of;

pub(crate) fn cluster_and_network(release: &'static str, lines: &[&str]) -> (Cluster, Network) {
    let cluster = Cluster::start(release, lines);
    cluster.create_osd_1();
    let config = cluster.config("osd.1").with("keyring", cluster.file("osd.1").to_str().unwrap());
    (cluster, Network::new(&config.unwrap()).unwrap())
}

/// Starts the example as `osd.1`, with its store in the cluster's folder `objects`.
pub(crate) fn start_file_osd(cluster: &Cluster) -> Process {
    start_example("file_osd", cluster)
}

fn start_example(name: &str, cluster: &Cluster) -> Process {
    let mut command = Command::new(program("examples").join(name));
    command.args(["1", UUID]).args(name.ends_with("file_osd").then(|| cluster.file("objects")));
    command.env("CEPH_CONF", cluster.file("ceph.conf")).env("CEPH_KEYRING", cluster.file("osd.1"));
    let mut osd = Process::spawn(command.stdout(Stdio::piped()));
    let first_line = BufReader::new(osd.0.stdout.take().unwrap()).lines().next();
    assert!(first_line.unwrap().unwrap().starts_with("ready"));
    osd
}

pub(crate) async fn the_shortest_osd_serves_rados_and_keeps_the_rules(release: &'static str) {
    let (cluster, _) = cluster_and_network(release, &[]);
    let _osd = start_example("osd", &cluster);
    succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    let expected = std::fs::read_to_string("/etc/passwd").unwrap();
    assert_eq!(succeed(&mut cluster.rados("-p ours get object -")), expected);

    let keyring = cluster.add_key("client.reader", "allow r", "allow r");
    let as_reader =
        format!("-n client.reader -k {} -p ours put object /etc/group", keyring.display());
    assert!(error_of(cluster.rados(&as_reader)).contains("Operation not permitted"));

    let client = Client::new(&cluster, "ours").await;
    cluster.ceph("osd blocklist add 127.0.0.1");
    let epoch = cluster.ceph_json("osd stat")["epoch"].as_u64().unwrap() as u32;
    let write = client.request(1, [Operation::write_full("fenced")]);
    let write = write.placed(client.place.group, client.place.hash, epoch);
    assert_eq!(client.run(write).await.result(), Err(Errno::BLOCKLISTED));
}

pub(crate) async fn the_file_osd_keeps_its_objects_across_a_restart(release: &'static str) {
    objects_outlast("file_osd", release).await;
}

pub(crate) async fn the_released_file_osd_works_and_its_folder_opens(release: &'static str) {
    objects_outlast("released_file_osd", release).await;
}

/// Writes with this example, kills it, and reads with the present `file_osd`.
async fn objects_outlast(example: &str, release: &'static str) {
    let (cluster, _) = cluster_and_network(release, &[]);
    let rados = |args: &str| succeed(&mut cluster.rados(&format!("-p ours {args}")));
    let osd = start_example(example, &cluster);
    rados("bench 5 write -b 4096 --max-objects 100 --no-cleanup");
    rados("-N space put kept /etc/passwd");
    rados("-N space setxattr kept name value");
    assert!(error_of(cluster.rados("-p ours setomapval kept key value")).contains("not supported"));
    let mut client = Client::new(&cluster, "ours").await;
    let append = [Operation::Append { data: "once".into() }];
    let version = client.run(client.request(1, append.clone())).await.version();

    drop(osd);
    let _osd = start_file_osd(&cluster);
    client.follow_the_map().await;
    assert_eq!(client.run(client.request(1, append).with_attempt(1)).await.version(), version);
    assert_eq!([rados("get object -"), rados("-N space getxattr kept name")], ["once", "value"]);
    rados("bench 5 seq");
    assert_eq!([rados("ls").lines().count(), rados("--all ls").lines().count()], [102, 103]);
}

pub(crate) async fn an_osd_that_peers_gets_maps_sessions_and_a_say_in_heartbeats(
    release: &'static str,
) {
    const ACTIVE_AND_CLEAN: u32 = 6;
    const COMMAND: u16 = 97;
    const PG_CREATE: u16 = 120;
    let lines = [
        "osd heartbeat interval = 1",
        "osd heartbeat grace = 5",
        "mon osd min down reporters = 1",
        "mon tick interval = 1",
    ];
    let (cluster, network) = cluster_and_network(release, &lines);
    let (epochs, (monitor_handler, from_monitor), (manager_handler, from_manager)) =
        (Arc::new(Mutex::new(Vec::new())), Inbox::new(), Inbox::new());
    let seen = epochs.clone();
    let builder = network
        .osd(1)
        .join(UUID.parse().unwrap())
        .with_own_peering()
        .on_monitor(monitor_handler)
        .on_manager(manager_handler);
    let builder = builder.on_osd_map(move |map, encoded| {
        seen.lock().push((map.epoch(), matches!(encoded, EncodedMap::Incremental(_))))
    });
    let osd = builder.handle();
    let clients = Requests::new(&osd, |request: Request| request.fail(Errno::NO_DATA));
    let running = builder.start(clients, ()).await.unwrap();
    let (epoch, seen) = (osd.osd_map().epoch(), epochs.lock().clone());
    assert!(
        seen.len() >= epoch as usize
            && seen.into_iter().zip(1..).all(|(seen, epoch)| seen == (epoch, true))
    );

    // The monitors ask for the pool's PGs, and the embedder answers for them.
    let tell_monitor = |request: MonRequest| {
        osd.monitor_session().unwrap().try_send(request.encode(osd.osd_map().epoch())).unwrap()
    };
    assert!(matches!(from_monitor.recv().await, Some(Received::Event(_, Event::Connected))));
    tell_monitor(MonRequest::Subscribe("osd_pg_creates".into(), 0));
    while !matches!(with_timeout("a PG to create", from_monitor.recv()).await, Some(Received::Message(_, it)) if it.kind == PG_CREATE)
    {
    }
    for pg in (0..4).map(|seed| PgId::new(2, seed)) {
        tell_monitor(MonRequest::PgCreated(pg));
        osd.report_pg(pg, ACTIVE_AND_CLEAN, epoch);
    }
    tell_monitor(MonRequest::Alive(epoch));
    until("the map has our up_thru", || osd.osd_map().osd(1).unwrap().up_thru >= epoch);
    cluster.until_pgs_are(&[("active+clean", 12)]);
    assert!(matches!(from_manager.recv().await, Some(Received::Event(_, Event::Connected))));
    cluster.ceph("osd pool set ours size 2");
    assert!(error_of(cluster.rados("-p ours stat object")).contains("No data"));
    tell_monitor(MonRequest::PgTemp(PgId::new(2, 0), vec![Some(1), Some(0)]));
    until("the PG has a pg_temp", || {
        osd.osd_map().pg_mapping(PgId::new(2, 0)).unwrap().acting == [Some(1), Some(0)]
    });

    // The manager must not approve stopping the last good copy of a degraded PG.
    const DEGRADED: u32 = 1 << 10;
    let may_stop = || finish(&mut cluster.program("ceph", "osd ok-to-stop 1")).status.success();
    for pg in (0..4).map(|seed| PgId::new(2, seed)) {
        osd.report_pg(pg, ACTIVE_AND_CLEAN | DEGRADED, epoch);
    }
    cluster.ceph("osd pool set ours min_size 1");
    until("the PGs are degraded", || {
        cluster.ceph("pg ls-by-pool ours").matches("degraded").count() == 4
    });
    assert!(!may_stop());
    (0..4).for_each(|seed| osd.report_complete_copies(PgId::new(2, seed), vec![0, 1]));
    until("another OSD has good copies", may_stop);
    let state = PgState::ACTIVE | PgState::RECOVERING | PgState::LAGGY;
    let mut stat = PgStat { state, log_size: 77, ..PgStat::default() };
    stat.stats.sum.num_objects = 5;
    osd.report_pg_stat(PgId::new(2, 1), stat);
    until("the manager has the whole statistics", || {
        let pg = cluster.ceph_json("pg ls-by-pool ours")["pg_stats"][1].take();
        pg["state"] == state.to_string()
            && pg["log_size"] == 77
            && pg["stat_sum"]["num_objects"] == 5
    });

    // An async admin command asks the stock OSD something.
    let (asker, peer) = (osd.clone(), osd.peer(0).unwrap().connection().unwrap());
    let unanswered = osd.ask(&peer, Message::new(2), Duration::from_millis(50)).await.unwrap();
    assert!(matches!(unanswered.await, Err(AskError::TimedOut)));
    running.admin_socket().unwrap().register_async("ask", "ask osd.0 for its version", move |_| {
        let osd = asker.clone();
        async move {
            let command =
                Encoder::default().put([0; 16]).put(vec![r#"{"prefix": "version"}"#]).finish();
            let answer = osd
                .ask(
                    &osd.peer(0).unwrap().connection().unwrap(),
                    Message::new(COMMAND).with_front(command),
                    WAIT_TIMEOUT,
                )
                .await;
            Ok(json!({ "kind": answer.unwrap().await.unwrap().kind }))
        }
    });
    assert_eq!(cluster.ceph_json("tell osd.1 ask"), json!({ "kind": COMMAND + 1 }));
    let unanswered = osd.ask(&peer, Message::new(2), WAIT_TIMEOUT).await.unwrap();
    peer.mark_down();
    assert!(matches!(unanswered.await, Err(AskError::Closed(_))));

    // The stock OSD has started first, so its clock is ahead.
    until("the clocks are compared", || osd.peer_clock_at(0, osd.clock()).is_some());
    let (now, bounds) = (osd.clock(), osd.peer_clock_at(0, Duration::ZERO).unwrap());
    assert!(
        bounds.start() <= bounds.end() && *bounds.end() - *bounds.start() < WAIT_TIMEOUT,
        "{bounds:?} {now:?}"
    );
    osd.set_healthy(false);
    until("osd.0 has us marked down", || !cluster.is_up(1));
    osd.set_healthy(true);
    until("we boot again", || cluster.is_up(1));
}

/// Backs its first request off, and passes each notification to the one watcher.
#[derive(Default)]
struct Notifier {
    has_backed_off: Mutex<bool>,
    watcher: Mutex<Option<(Connection, u64)>>,
    notifier: Mutex<Option<(Connection, u64)>>,
}

impl Service for Notifier {
    fn request(&self, request: Request) {
        let (client, global_id) = (request.connection(), request.id().client.id() as u64);
        if !std::mem::replace(&mut self.has_backed_off.lock(), true) {
            let (map, pg) = (request.osd_map().unwrap(), request.pg());
            client
                .reply(
                    Backoff::block(
                        1,
                        pg,
                        map.pool(pg.pool).unwrap().objects_of(pg.seed),
                        map.epoch(),
                    )
                    .encode(),
                )
                .unwrap();
            return request.discard();
        }
        let send = |to: &Mutex<Option<(Connection, u64)>>, event: &dyn Fn(u64) -> WatchEvent| {
            let (connection, cookie) = to.lock().clone().unwrap();
            connection.reply(event(cookie).encode()).unwrap();
        };
        let reply = OsdOpReply::performing(request.op(), |operation| {
            match operation {
                Operation::Watch { cookie, .. } => {
                    *self.watcher.lock() = Some((client.clone(), cookie))
                }
                Operation::Notify { cookie, payload, .. } => {
                    *self.notifier.lock() = Some((client.clone(), cookie));
                    send(&self.watcher, &|cookie| WatchEvent::Notify {
                        cookie,
                        notify_id: 5,
                        notifier: global_id,
                        payload: payload.clone(),
                    });
                    return Ok(Output::notify_id(5));
                }
                Operation::NotifyAck { notify_id, cookie: watch, .. } => {
                    let replies = vec![((global_id, watch), "heard".into())];
                    send(&self.notifier, &|cookie| WatchEvent::Complete {
                        cookie,
                        notify_id,
                        replies: replies.clone(),
                        missed: Vec::new(),
                    });
                }
                _ => return Err(Errno::NOT_SUPPORTED),
            }
            Ok(Output::default())
        });
        request.reply(reply);
    }

    fn message(&self, connection: &Connection, message: Message) {
        if let Ok(mut backoff) = Backoff::decode(&message) {
            assert_eq!(
                std::mem::replace(&mut backoff.action, BackoffAction::Unblock),
                BackoffAction::AckBlock
            );
            connection.reply(backoff.encode()).unwrap();
        }
    }
}

pub(crate) async fn a_stock_client_takes_our_backoffs_and_watch_events(release: &'static str) {
    let (cluster, network) = cluster_and_network(release, &[]);
    let builder = network.osd(1).join(UUID.parse().unwrap());
    let clients = Requests::new(&builder.handle(), Notifier::default());
    let _osd = builder.start(clients, ()).await.unwrap();

    // `rados watch` ends at the end of its input, so it gets a pipe that stays open.
    let mut watch = cluster.rados("-p ours watch object");
    let mut watch = Process(watch.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(watch.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().contains("press enter"));
    assert!(succeed(&mut cluster.rados("-p ours notify object hello")).contains("heard"));
    assert!(lines.next().unwrap().contains("notify_id 5"));
}
