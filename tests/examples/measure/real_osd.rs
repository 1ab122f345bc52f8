//! Measures an OSD's real work in a Ceph 20 cluster, beside a stock OSD on memstore and beside each load's ceiling.

use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Instant;

use osd_net::Payload;
use osd_net_tests::cluster::Cluster;
use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, keyring};
use osd_net_tests::lab::{program, succeed};
use osd_net_tests::replicas::add_as_peers;
use rustix::fs::OFlags;
use serde_json::Value;
use tempfile::TempDir;

use crate::ceilings::{bare_sockets, shallow_sockets};
use crate::{at_least, at_most, medians, paired, rounds};

const TIMING: &str = "--fresh-data --warmup 0.2 --seconds 1";

#[derive(Clone, Copy)]
struct Load {
    connections: usize,
    depth: usize,
    size: usize,
}

const SHALLOW: Load = Load { connections: 32, depth: 1, size: 4 << 10 };
const CROWD: Load = Load { connections: 256, ..SHALLOW };
const DEEP: Load = Load { connections: 1, depth: 32, ..SHALLOW };
const MEDIUM: Load = Load { size: 64 << 10, ..SHALLOW };
const BULK: Load = Load { connections: 1, depth: 8, size: 4 << 20 };

impl Load {
    fn flags(self) -> String {
        let Self { connections, depth, size } = self;
        format!("--connections {connections} --depth {depth} --size {size} {TIMING}")
    }

    fn sockets(self) -> f64 {
        match self.connections {
            1 => bare_sockets(self.size, self.depth, (2 << 30) / self.size),
            connections => shallow_sockets(connections, self.size),
        }
    }

    fn in_flight(self) -> usize {
        self.connections * self.depth
    }
}

fn rate(report: &Value) -> f64 {
    report["ops_per_sec"].as_f64().unwrap()
}

/// Starts `osd-netd` as a further OSD, with a pool of this name to itself.
fn join(cluster: &Cluster, id: u32, pool: &str, flags: &str) -> Daemon {
    let daemon = cluster.join_as(id, "exec", flags);
    for command in [
        format!("osd crush add-bucket {pool} root"),
        format!("osd crush add osd.{id} 1 root={pool}"),
        format!("osd crush rule create-replicated {pool} {pool} osd"),
        format!("osd pool create {pool} 8 8 replicated {pool}"),
    ] {
        cluster.ceph(&command);
    }
    succeed(&mut cluster.rados(&format!("-p {pool} put first /etc/passwd")));
    daemon
}

fn print_row(name: &str, load: Load, [ceiling, stock, ours]: [f64; 3]) {
    let Load { connections, depth, size } = load;
    println!(
        "{name:22} {:5} KiB {connections:7} {depth:5} {ceiling:9.0} {stock:9.0} {ours:9.0} {:6.2}x {:8.2}",
        size >> 10,
        ours / stock,
        ours / ceiling
    );
}

pub(crate) fn run() {
    let (cluster, disk) = (Cluster::start("20", &[]), TempDir::new_in(program("")).unwrap());
    let scratch =
        |name: &str| format!("--store scratch --store-path {}", disk.path().join(name).display());
    let _memory = join(&cluster, 1, "memory", "--store-size 4G");
    let _held = join(&cluster, 2, "held", "--store-delay 2ms");
    let on_disk = join(&cluster, 3, "scratch", &scratch("osd"));
    let run = |osd: u32, pool: &str, load: Load, more: &str| {
        rate(&cluster.bench(&format!("--osd {osd} --pool {pool} {} {more}", load.flags())))
    };

    println!("In a Ceph 20 cluster, over TCP with fresh data: operations a second from bench-osd");
    println!("The stock OSD has memstore, so this compares stores too.");
    println!(
        "                            size clients depth   ceiling     stock      ours   ratio  ceiling"
    );
    let secure = "--ms-client-mode secure";
    for (name, more, loads) in [
        ("writes", "", &[SHALLOW, CROWD, DEEP, MEDIUM, BULK][..]),
        ("reads", "--op read", &[SHALLOW, BULK]),
        ("secure writes", secure, &[SHALLOW, BULK]),
    ] {
        for &load in loads {
            let round =
                || [load.sockets(), run(0, "bench", load, more), run(1, "memory", load, more)];
            print_row(name, load, medians(rounds(3), round));
        }
    }
    for load in [CROWD, MEDIUM] {
        let ceiling = || load.sockets().min(load.in_flight() as f64 / 0.002);
        let round = || [ceiling(), run(0, "bench", load, ""), run(2, "held", load, "")];
        print_row("writes, held for 2 ms", load, medians(rounds(3), round));
    }
    for (op, load) in [("write", MEDIUM), ("write", BULK), ("read", MEDIUM), ("read", BULK)] {
        let more = format!("--op {op}");
        let ceiling = || direct_io(&disk.path().join("bare"), load, op == "write");
        let round = || [ceiling(), run(0, "bench", load, &more), run(3, "scratch", load, &more)];
        print_row(&format!("{op}s, scratch store"), load, medians(rounds(3), round));
    }
    let copied_by_one = copied_share(std::slice::from_ref(&on_disk));

    // osd-netd replicates only outside a cluster.
    [4, 5].into_iter().for_each(|id| cluster.add_stock_osd(id));
    cluster.ceph("osd pool create triple 8 8");
    cluster.ceph("osd pool set triple size 3");
    let replicas = |flags: &dyn Fn(u32) -> String| {
        let daemons =
            [0, 1, 2].map(|id| Daemon::start(&format!("-i {id} --replicas 2 {}", flags(id))));
        add_as_peers(&daemons);
        daemons
    };
    let in_memory = replicas(&|_| String::new());
    for load in [SHALLOW, BULK] {
        let ours = || rate(&in_memory[0].bench(&load.flags()));
        let round = || [load.sockets() / 3.0, run(0, "triple", load, ""), ours()];
        print_row("writes, 3 replicas", load, medians(rounds(3), round));
    }
    let on_disks = replicas(&|id| scratch(&id.to_string()));
    for load in [MEDIUM, BULK] {
        on_disks[0].bench(&format!("{} --verify", load.flags()));
    }
    at_most("The share of its bytes that the scratch store copies", copied_by_one, 0.02);
    at_most("The same with three replicas", copied_share(&on_disks), 0.02);
}

fn copied_share(daemons: &[Daemon]) -> f64 {
    let total = |name| daemons.iter().map(|daemon| daemon.count(name) as f64).sum::<f64>();
    total("msgr_copied_bytes") / (total("msgr_recv_bytes") + total("msgr_send_bytes"))
}

/// Returns the rate at which threads write or read a file with `O_DIRECT`, each in a part of its own.
fn direct_io(path: &Path, load: Load, writes: bool) -> f64 {
    let mut options = std::fs::File::options();
    options.read(true).write(true).create(true).custom_flags(OFlags::DIRECT.bits() as i32);
    let file = options.open(path).unwrap();
    let work = |thread: usize| {
        let (mut memory, offset) =
            (vec![1; load.size + Payload::BLOCK_LEN], (thread * load.size) as u64);
        let start = memory.as_ptr().align_offset(Payload::BLOCK_LEN);
        let buffer = &mut memory[start..][..load.size];
        file.write_all_at(buffer, offset).unwrap();
        let began = Instant::now();
        let mut transfer = || {
            if writes {
                file.write_all_at(buffer, offset)
            } else {
                file.read_exact_at(buffer, offset)
            }
        };
        let count = (0..)
            .take_while(|_| began.elapsed().as_secs() < 1)
            .map(|_| transfer().unwrap())
            .count();
        count as f64 / began.elapsed().as_secs_f64()
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..load.in_flight()).map(|n| scope.spawn(move || work(n))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Runs stock `rados bench` against both OSDs, and measures what the cluster's rules cost.
pub(crate) fn end_to_end() {
    let cluster = Cluster::start("20", &[]);
    let _memory = join(&cluster, 1, "memory", "--store-size 4G");
    let _null = join(&cluster, 2, "null", "--store null");
    println!("Stock `rados bench` of Ceph 20 at depth 16: operations a second");
    println!("The stock OSD has memstore, so this compares stores too.");
    println!(
        "mode        size  stock write   our write  ratio  stock read    our read  ratio  null write  ratio"
    );
    for (mode, size) in
        [("crc", 4 << 10), ("secure", 4 << 10), ("crc", 4 << 20), ("secure", 4 << 20)]
    {
        let run = |pool: &str, reads: bool| {
            let bench = |words: &str| {
                let line = format!("-p {pool} --ms-client-mode {mode} bench 2 {words} -t 16");
                let text = succeed(&mut cluster.rados(&line));
                let figure = text.lines().find_map(|line| line.strip_prefix("Bandwidth (MB/sec):"));
                figure.unwrap().trim().parse::<f64>().unwrap() * f64::from(1 << 20)
                    / f64::from(size)
            };
            let most = ((1 << 30) / size).min(20_000);
            let rates = [
                bench(&format!("write -b {size} --max-objects {most} --no-cleanup")),
                if reads { bench("rand --no-verify") } else { 0.0 },
            ];
            if reads {
                succeed(&mut cluster.rados(&format!("-p {pool} cleanup")));
            }
            rates
        };
        let [stock_write, stock_read, write, read, null] = medians(rounds(3), || {
            let [[a, b], [c, d]] = ["bench", "memory"].map(|pool| run(pool, true));
            [a, b, c, d, run("null", false)[0]]
        });
        println!(
            "{mode:6} {:5} KiB {stock_write:12.0} {write:11.0} {:5.2}x {stock_read:11.0} {read:11.0} {:5.2}x {null:11.0} {:5.2}x",
            size >> 10,
            write / stock_write,
            read / stock_read,
            null / stock_write
        );
    }

    let file = keyring(&[["osd.0", AES_KEY, ""], ["client.admin", AES_KEY, "allow *"]]);
    let keys = format!("--keyring {}", file.path().display());
    let (standalone, flags) =
        (Daemon::start(&format!("--store null {keys}")), DEEP.flags() + " --seconds 0.4");
    let share = paired(
        rounds(15),
        || rate(&cluster.bench(&format!("--osd 2 --pool null {flags}"))),
        || rate(&standalone.bench(&format!("{keys} {flags}"))),
    );
    at_least("In a cluster, as a share of standalone, at 4 KiB and depth 32", share, 0.92);
}
