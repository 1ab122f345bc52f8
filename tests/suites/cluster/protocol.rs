//! The protocol between osd-net and stock daemons and clients, in each release.

use std::sync::Arc;
use std::time::Duration;

use osd_net::cluster::Monitor;
use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Stat};
use osd_net::{
    Config, Connection, EntityName, EntityType, Inbox, Message, Messenger, Mode, Network, Payload,
    Policy, Received,
};
use osd_net_msgr::wire::codec::Encoder;
use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::daemon::{command, count, fails};
use osd_net_tests::keys::{AES_KEY, keyring};
use osd_net_tests::lab::{Process, succeed};
use osd_net_tests::numbered::random_bytes;
use osd_net_tests::osd::{locate, start_without_store};
use osd_net_tests::wait::{until, with_timeout};
use rustix::process::Signal;

use crate::error_of;

pub(crate) async fn stock_rados_uses_osd_netd_in_both_modes(release: &'static str) {
    let cluster = Cluster::start(release, &["osd heartbeat interval = 1"]);
    cluster.create_osd_1();
    let (flags, wrong_key) =
        (cluster.join_flags(&cluster.file("osd.1")), keyring(&[["osd.1", AES_KEY, ""]]));
    fails("osd-netd", &flags.replace("--volatile-ok", ""), 2, "--volatile-ok");
    fails(
        "osd-netd",
        &flags.replace(UUID, &UUID.replace('0', "1")),
        1,
        &format!("osd.1 belongs to {UUID}"),
    );
    fails("osd-netd", &cluster.join_flags(wrong_key.path()), 1, "refuses our key");
    let (crush, daemon) = (cluster.ceph_json("osd crush dump"), cluster.join());
    assert_eq!((cluster.is_up(1), cluster.ceph_json("osd crush dump")), (true, crush));

    let (file, copy) = (cluster.file("file"), cluster.file("copy"));
    let [file_name, copy_name] = [&file, &copy].map(|path| path.display());
    for (mode, seed) in [("crc", 1), ("secure", 2)] {
        let rados = |args: &str| {
            succeed(&mut cluster.rados(&format!("--ms-client-mode={mode} -p ours {args}")))
        };
        std::fs::write(&file, random_bytes(seed, 9_000_001)).unwrap();
        rados(&format!("put object {file_name}"));
        rados(&format!("get object {copy_name}"));
        assert!(std::fs::read(&copy).unwrap() == std::fs::read(&file).unwrap());
        assert!(rados("stat object").contains("size 9000001"));
        rados("rm object");
        assert!(error_of(cluster.rados("-p ours stat object")).contains("No such file"));
        // `seq` reads back what `write` wrote, and checks it.
        rados("bench 1 write -b 65536 --max-objects 300 --no-cleanup");
        rados("bench 1 seq");
        rados("bench 1 write -b 4096 --max-objects 300 --run-name other");
    }

    let reader = format!(
        "-p ours --id reader --keyring {}",
        cluster.add_key("client.reader", "allow r", "allow r pool=ours").display()
    );
    succeed(&mut cluster.rados(&format!("-p ours put kept {file_name}")));
    succeed(&mut cluster.rados(&format!("{reader} stat kept")));
    assert!(error_of(cluster.rados(&format!("{reader} rm kept"))).contains("not permitted"));
    assert!(error_of(cluster.rados("-p ours listwatchers kept")).contains("not supported"));
    assert_eq!(daemon.log(), "");
    cluster.ceph("osd pool set ours size 2");
    let mut removal = crate::declined::send(&daemon, cluster.rados("-p ours rm kept"));
    crate::declined::until_all_say(&cluster, &daemon, "calls for replicas");
    assert_eq!(removal.0.try_wait().unwrap(), None);
    cluster.ceph("osd pool set ours size 1 --yes-i-really-mean-it");
    assert!(removal.wait().success());

    daemon.stop();
    assert!(!cluster.is_up(1));
}

pub(crate) async fn bench_osd_verifies_a_real_osd_and_leaves_it_as_it_was(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    succeed(&mut cluster.rados("-p bench put theirs /etc/passwd"));
    let objects = || succeed(&mut cluster.rados("-p bench ls"));
    for mode in ["crc", "secure"] {
        let flags = format!(
            "--osd 0 --pool bench --verify --op mixed --size 64K --depth 4 --connections 2 --ops 300 --ms-client-mode {mode}"
        );
        assert_eq!(cluster.bench(&flags)["mode"], mode);
    }
    let mut run = command(
        "bench-osd",
        &format!("{} --osd 0 --pool bench --seconds 100 --rate 100", cluster.conf_flag()),
    );
    let mut run = Process::spawn(run.stdout(std::process::Stdio::null()));
    until("the benchmark writes", || objects().contains("bench."));
    run.signal(Signal::INT);
    assert!(run.wait().success());
    assert_eq!(objects(), "theirs\n");
    fails(
        "bench-osd",
        &format!("{} --osd 5 --pool bench", cluster.conf_flag()),
        1,
        "osd.5 is not up",
    );
    fails(
        "bench-osd",
        &format!("{} --osd 0 --pool none", cluster.conf_flag()),
        1,
        "no pool \"none\"",
    );
}

/// One object on the real OSD, and a connection to that OSD.
struct Object {
    _messenger: Arc<dyn Messenger>,
    connection: Connection,
    inbox: Inbox,
    template: Box<dyn Fn(Operation) -> OsdOp>,
    tid: u64,
}

impl Object {
    async fn new(monitor: &Monitor, (messenger, inbox): (Arc<dyn Messenger>, Inbox)) -> Self {
        let (map, place) = (monitor.osd_map(), locate(monitor, "bench", "", "object").await);
        let (pool, addrs) = (
            map.pools().iter().find(|it| it.name == "bench").unwrap().id,
            map.osd(0).unwrap().addrs,
        );
        let connection = messenger.connection(EntityType::OSD, addrs.unwrap().public);
        let template = Box::new(move |op| {
            OsdOp::with_operations(pool, "object", [op]).placed(
                place.group,
                place.hash,
                place.epoch,
            )
        });
        // An OSD remembers each client's transaction ids, and several `Object`s may use the same
        // client name. A random start keeps their ids apart.
        let tid = fastrand::u64(..1 << 60);
        Self { _messenger: messenger, connection, inbox, template, tid }
    }

    async fn run(&mut self, op: Operation) -> Result<Payload, Errno> {
        self.tid += 1;
        self.connection.send((self.template)(op).with_tid(self.tid).encode()).await.unwrap();
        let reply = next_of_kind(&self.inbox, &self.connection, OsdOpReply::KIND).await;
        assert_eq!(reply.tid, self.tid);
        OsdOpReply::decode(reply).unwrap().into_data()
    }
}

/// Returns the next message of this type. It skips others, such as the OSD map.
async fn next_of_kind(inbox: &Inbox, on: &Connection, kind: u16) -> Message {
    loop {
        match with_timeout("a reply", inbox.recv()).await.unwrap() {
            Received::Message(_, message) if message.kind == kind => return message,
            Received::Event(connection, event) if connection == *on => {
                assert!(!event.is_final(), "{event:?}")
            }
            _ => {}
        }
    }
}

fn messenger_with_inbox(
    network: &Network,
    name: EntityName,
    policy: Policy,
) -> (Arc<dyn Messenger>, Inbox) {
    let (handler, inbox) = Inbox::new();
    (network.messenger(name).default_policy(policy).build(handler), inbox)
}

pub(crate) async fn a_real_osd_does_all_five_operations_with_or_without_keys(
    release: &'static str,
) {
    let no_keys = [
        "auth cluster required = none",
        "auth service required = none",
        "auth client required = none",
    ];
    for lines in [&[][..], &no_keys] {
        let cluster = Cluster::start(release, lines);
        let (file, content) = (cluster.file("file"), random_bytes(1, 1 << 20));
        std::fs::write(&file, &content).unwrap();
        succeed(cluster.rados("-p bench put object").arg(&file));

        let network = Network::new(&cluster.config("client.admin")).unwrap();
        let monitor = Monitor::connect(&network).await.unwrap();
        let client = messenger_with_inbox(&network, monitor.client_name(), Policy::lossy_client());
        let mut object = Object::new(&monitor, client).await;
        assert_eq!(object.run(Operation::read(0, 0)).await, Ok(content.clone().into()));
        assert_eq!(object.run(Operation::read(5, 10)).await, Ok(content.slice(5..15).into()));

        object.run(Operation::write_full("replaced")).await.unwrap();
        object.run(Operation::write(10, "tail")).await.unwrap();
        succeed(cluster.rados("-p bench get object").arg(&file));
        assert_eq!(std::fs::read(&file).unwrap(), b"replaced\0\0tail");
        let stat = Stat::decode(object.run(Operation::Stat).await.unwrap()).unwrap();
        assert!(stat.size == 14 && stat.modified.elapsed().unwrap().as_secs() < 600, "{stat:?}");

        object.run(Operation::Delete).await.unwrap();
        assert_eq!(object.run(Operation::Stat).await, Err(Errno::NO_ENTRY));
    }
}

pub(crate) async fn load_runs_through_key_rotations_and_a_monitor_restart(release: &'static str) {
    const LIFETIME: Duration = Duration::from_secs(8);
    let cluster = Cluster::start(
        release,
        &[
            "auth service ticket ttl = 8",
            "auth mon ticket ttl = 30",
            "mon tick interval = 1",
            "debug auth = 10",
        ],
    );
    cluster.create_osd_1();
    let daemon = cluster.join();
    let rotations = || {
        let log = std::fs::read_to_string(cluster.file("log/mon.a.log")).unwrap();
        log.lines().filter(|line| line.contains("_rotate_secret adding osd")).count()
    };
    let network = Network::new(&cluster.config("client.admin")).unwrap();
    let monitor = Monitor::connect(&network).await.unwrap();
    let (name, first, start) = (monitor.client_name(), rotations(), std::time::Instant::now());

    let mut load = command(
        "bench-osd",
        &format!("{} --osd 1 --pool ours --verify --rate 500 --seconds 300", cluster.conf_flag()),
    );
    let mut load = Process::spawn(load.stdout(std::process::Stdio::null()));
    let mut restarted = false;
    while rotations() < first + 4 {
        assert!(start.elapsed() < 15 * LIFETIME, "the keys do not rotate");
        if rotations() > first && !std::mem::replace(&mut restarted, true) {
            cluster.restart_monitor("a");
        }
        // Keys are checked only when a connection is made. So make new ones: from our client to
        // Ceph's OSD, and from Ceph's client to our OSD.
        let client = messenger_with_inbox(&network, name, Policy::lossy_client());
        Object::new(&monitor, client).await.run(Operation::write_full("x")).await.unwrap();
        succeed(&mut cluster.rados("-p ours put object /etc/passwd"));
    }
    assert_eq!(monitor.client_name(), name, "the global id must be kept");
    load.signal(Signal::INT);
    assert!(load.wait().success());
    assert!(!daemon.log().contains("authentication failed"), "{}", daemon.log());
}

fn as_osd_1(cluster: &Cluster, options: &[(&str, &str)]) -> Network {
    let mut config: Config =
        cluster.config("osd.1").with("keyring", cluster.file("osd.1").to_str().unwrap()).unwrap();
    options.iter().for_each(|(name, value)| config.set(name, value).unwrap());
    Network::new(&config).unwrap()
}

pub(crate) async fn a_lossless_session_with_a_real_osd_survives_cuts(release: &'static str) {
    const COMMAND: u16 = 97;
    const COMMAND_REPLY: u16 = 98;
    let cluster = Cluster::start(release, &["ms initial backoff = 0.01", "ms max backoff = 0.1"]);
    cluster.create_osd_1();
    let options = [
        ("ms_inject_socket_failures", "100"),
        ("ms_initial_backoff", "0.01"),
        ("ms_max_backoff", "0.1"),
        ("ms_cluster_mode", "secure"),
    ];
    let network = as_osd_1(&cluster, &options);
    let (handler, inbox) = Inbox::new();
    let osd = start_without_store(network.osd(1).join(UUID.parse().unwrap()), handler).await;

    // Ceph's OSD drops object operations while their link is down, but it answers every MCommand.
    // So the test sends commands.
    let connection = osd.handle().peer(0).unwrap().connection().unwrap();
    let command =
        Encoder::default().put([0; 16]).put(1u32).blob(br#"{"prefix": "version"}"#).finish();
    let mut answered = 0;
    while count(&cluster.file("run/osd.1.asok"), "msgr_reconnects") < 50 {
        for tid in answered..answered + 20 {
            connection
                .send(Message::new(COMMAND).with_tid(tid).with_front(command.clone()))
                .await
                .unwrap();
        }
        for _ in 0..20 {
            assert_eq!(
                next_of_kind(&inbox, &connection, COMMAND_REPLY).await.tid,
                answered,
                "lost or repeated"
            );
            answered += 1;
        }
        assert!(answered < 1_000_000, "no failures were injected");
    }
    assert!(connection.is_lossless() && connection.mode() == Mode::Secure);

    // The map that marks us down must not bring a peer back.
    osd.shutdown().await.unwrap();
    assert!(osd.handle().peer(0).is_none() && osd.handle().peers().is_empty());
}

pub(crate) async fn a_real_osd_and_ours_report_each_other_only_when_frozen(release: &'static str) {
    let quiet_period = Duration::from_secs(if release == "18" { 120 } else { 10 });
    let cluster = Cluster::start(
        release,
        &[
            "osd heartbeat interval = 1",
            "osd heartbeat grace = 8",
            "mon osd min down reporters = 1",
            "mon osd reporter subtree level = osd",
            "mon osd adjust heartbeat grace = false",
            "mon tick interval = 1",
            "mon cluster log file level = debug",
        ],
    );
    cluster.create_osd_1();
    let daemon = cluster.join();
    let (log, is_up) = (|| cluster.log(), |id| cluster.is_up(id));
    let until_both_are_up =
        || until("both OSDs are up", || is_up(0) && is_up(1) && daemon.peer(0)["state"] == "up");
    until_both_are_up();
    std::thread::sleep(quiet_period);
    assert!(!log().contains("reported") && daemon.peer(0)["failures"] == 0, "{}", log());
    // Ceph lists round trips only once it has a minute of them.
    assert!(quiet_period.as_secs() < 60 || cluster.pings_answered_by(1) == 2);

    for frozen in [0, 1] {
        let signal = |signal| {
            if frozen == 0 {
                cluster.signal("osd.0", signal)
            } else {
                daemon.process.signal(signal)
            }
        };
        signal(Signal::STOP);
        let report = format!("osd.{frozen} reported failed by osd.{}", 1 - frozen);
        until(&report, || log().contains(&report) && !is_up(frozen));
        signal(Signal::CONT);
        until_both_are_up();
    }
    assert_eq!(
        daemon.peer(0)["failures"],
        1,
        "a daemon that stalled must report no peer: {}",
        daemon.log()
    );
}

pub(crate) async fn each_compression_is_exchanged_with_a_real_osd(release: &'static str) {
    let cluster = Cluster::start(
        release,
        &["ms osd compress mode = force", "ms osd compression algorithm = snappy zlib zstd lz4"],
    );
    cluster.create_osd_1();
    let bytes_on_the_wire = || {
        let counters = cluster.ceph_json(&format!(
            "--admin-daemon {} perf dump",
            cluster.file("run/osd.0.asok").display()
        ));
        let workers = counters
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| name.starts_with("AsyncMessenger::Worker"));
        workers
            .flat_map(|(_, it)| {
                ["msgr_send_bytes", "msgr_recv_bytes"].map(|key| it[key].as_u64().unwrap())
            })
            .sum::<u64>()
    };
    for (algorithm, seed) in ["snappy", "zlib", "zstd", "lz4"].into_iter().zip(0..) {
        let network = as_osd_1(
            &cluster,
            &[("ms_osd_compress_mode", "force"), ("ms_osd_compression_algorithm", algorithm)],
        );
        let monitor = Monitor::connect(&network).await.unwrap();
        let osd = messenger_with_inbox(&network, EntityName::osd(1), Policy::lossless_client());
        // Only the lossless sessions of the cluster network are compressed.
        let addr = monitor.osd_map().osd(0).unwrap().addrs.unwrap().cluster;
        let connection = osd.0.connection(EntityType::OSD, addr);
        let mut object = Object { connection, ..Object::new(&monitor, osd).await };
        let (content, before) =
            (Payload::from(random_bytes(seed, 1000).repeat(4000)), bytes_on_the_wire());
        object.run(Operation::write_full(content.clone())).await.unwrap();
        assert_eq!(object.run(Operation::read(0, 0)).await, Ok(content), "{algorithm}");
        assert_eq!(object.connection.compression(), Some(algorithm));
        assert!(bytes_on_the_wire() - before < 2_000_000, "{algorithm} did not shrink both ways");
    }
}

pub(crate) async fn aes256k_keys_work_both_ways(release: &'static str) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    for keyring in ["keyring", "osd.1"] {
        // The base64 of a key begins with its type.
        let text = std::fs::read_to_string(cluster.file(keyring)).unwrap();
        assert!(text.contains("key = Ag") && !text.contains("key = AQ"), "{keyring}");
    }
    let _daemon = cluster.join();
    for mode in ["crc", "secure"] {
        succeed(
            &mut cluster.rados(&format!("--ms-client-mode={mode} -p ours put object /etc/passwd")),
        );
        assert_eq!(
            cluster
                .bench(&format!("--osd 0 --pool bench --verify --ops 50 --ms-client-mode {mode}"))
                ["mode"],
            mode
        );
    }
}
