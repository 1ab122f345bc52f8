//! Runs `bench-osd` and Ceph 18's messenger benchmark in turn, and also measures the ceiling of the
//! bare transport.

use std::process::{Command, Stdio};
use std::time::Duration;

use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::{self, Process, ceph_client, ceph_server, free_addr, succeed};
use osd_net_tests::wait::until;
use rustix::process::Signal;

use crate::{at_most, medians, rounds, verdict};

struct Row {
    size: usize,
    depth: usize,
    /// The number of operations, chosen so that Ceph takes a second or two.
    ops: usize,
    /// The target ratios to Ceph's rate, for inline and for queued dispatch.
    targets: [f64; 2],
}

const fn row(size: usize, depth: usize, ops: usize, targets: [f64; 2]) -> Row {
    Row { size, depth, ops, targets }
}

struct Stack {
    name: &'static str,
    ip: &'static str,
    flags: &'static str,
    seconds: f64,
    ceiling: fn(&Row) -> f64,
}

pub(crate) fn tcp() {
    println!("TCP on loopback: writes a second on one connection; the ceiling is bare sockets");
    let stack =
        Stack { name: "posix", ip: "127.0.0.1", flags: "", seconds: 1.5, ceiling: bare_sockets };
    let rows = [
        row(4 << 10, 1, 15_000, [3.0, 1.5]),
        row(4 << 10, 32, 100_000, [5.0, 3.0]),
        row(64 << 10, 16, 40_000, [2.0, 1.5]),
        row(4 << 20, 8, 1000, [1.2, 1.2]),
    ];
    let [ceph, inline, queued] = table(&stack, &rows, rounds(5))[1];
    println!(
        "CPU for both sides at 4 KiB, depth 32, in µs an operation: Ceph {ceph:.2}, inline {inline:.2}, queued {queued:.2}"
    );
    at_most("CPU against Ceph's, inline", inline / ceph, 0.25);
    at_most("CPU against Ceph's, queued", queued / ceph, 0.25);
}

pub(crate) fn rdma() {
    println!(
        "RDMA on Soft-RoCE in an emulated guest: writes a second on one connection; the ceiling is perftest"
    );
    let flags = "--ms-type async+rdma --ms-async-rdma-required";
    let stack = Stack { name: "rdma", ip: "192.0.2.1", flags, seconds: 3.0, ceiling: perftest };
    let rows = [
        row(4 << 10, 1, 600, [3.0, 2.0]),
        row(4 << 10, 32, 3000, [5.0, 4.0]),
        row(1 << 20, 8, 100, [1.3, 1.3]),
    ];
    table(&stack, &rows, rounds(3));
}

/// Measures and prints each row. Returns each row's CPU time for one operation: for Ceph, for
/// inline dispatch and for queued dispatch.
fn table(stack: &Stack, rows: &[Row], rounds: usize) -> Vec<[f64; 3]> {
    let Stack { name, ip, flags, seconds, ceiling } = stack;
    // Ceph's server discards what it is sent, as the null store does.
    let daemons = ["inline", "queued"].map(|dispatch| {
        Daemon::start(&format!("{flags} --public-addr {ip} --auth-service-required none --store null --dispatch {dispatch}"))
    });
    let (ceph, addr) = ceph_server(name, ip);
    let run_ceph = |&Row { size, depth, ops, .. }: &Row| {
        let cpu_of = |ops| {
            let before = ceph.cpu_time() + children_cpu_time();
            (
                ceph_client(name, addr, [size, depth, ops], &[]),
                ceph.cpu_time() + children_cpu_time() - before,
            )
        };
        ceph.signal(Signal::CONT);
        let ((_, start_up), (rate, cpu)) = (cpu_of(1), cpu_of(ops));
        // Freeze Ceph's server between its runs, because its threads use some CPU even when idle.
        ceph.signal(Signal::STOP);
        [rate, cpu.saturating_sub(start_up).as_secs_f64() * 1e6 / ops as f64]
    };
    let run_ours = |daemon: &Daemon, Row { size, depth, .. }: &Row| {
        let before = daemon.process.cpu_time();
        let report =
            daemon.bench(&format!("{flags} --size {size} --depth {depth} --seconds {seconds}"));
        let [rate, ops, client] =
            ["ops_per_sec", "ops", "cpu_us_per_op"].map(|key| report[key].as_f64().unwrap());
        [rate, client + (daemon.process.cpu_time() - before).as_secs_f64() * 1e6 / ops]
    };

    println!(
        "     size depth   ceiling   Ceph 18    inline  ratio target           queued  ratio target"
    );
    let measure = |row: &Row| {
        let [max_rate, ceph, ceph_cpu, inline, inline_cpu, queued, queued_cpu] =
            medians(rounds, || {
                let ([a, b], [c, d], [e, f]) =
                    (run_ceph(row), run_ours(&daemons[0], row), run_ours(&daemons[1], row));
                [ceiling(row), a, b, c, d, e, f]
            });
        print!("{:5} KiB {:5} {max_rate:9.0} {ceph:9.1}", row.size >> 10, row.depth);
        for (rate, target) in [inline, queued].into_iter().zip(row.targets) {
            print!(
                " {rate:9.1} {:5.2}x {target:5.1}x {:6}",
                rate / ceph,
                verdict(rate / ceph >= target)
            );
        }
        println!();
        [ceph_cpu, inline_cpu, queued_cpu]
    };
    let cpu = rows.iter().map(measure).collect();
    // Wait for the last QP to drain, before measuring an idle daemon.
    std::thread::sleep(Duration::from_secs(1));
    println!(
        "An idle daemon uses {:.3}% of a core.",
        daemons[0].cpu_share(Duration::from_secs(5)) * 100.0
    );
    cpu
}

fn children_cpu_time() -> Duration {
    let stat = procfs::process::Process::myself().unwrap().stat().unwrap();
    Duration::from_secs_f64((stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64)
}

fn bare_sockets(row: &Row) -> f64 {
    let arguments = [row.size, row.depth, row.ops * 2].map(|it| it.to_string());
    succeed(Command::new(lab::file("bare_tcp")).args(arguments)).trim().parse().unwrap()
}

/// Returns perftest's rate. At depth 1 it measures round trips of SENDs. Otherwise it measures
/// one-way SENDs, or RDMA READs for large sizes.
fn perftest(&Row { size, depth, ops, .. }: &Row) -> f64 {
    let port = free_addr("127.0.0.1").port();
    let program = match (depth, size) {
        (1, _) => "ib_send_lat",
        (_, ..0x1_0000) => "ib_send_bw",
        _ => "ib_read_bw",
    };
    let (queue, output) = if depth == 1 {
        (String::new(), "latency")
    } else {
        (format!("-t {depth}"), "message_rate")
    };
    let side = || {
        let mut command = Command::new(program);
        command.args(
            format!("-d rxe0 -x 1 -F -p {port} -s {size} -n {ops} {queue} --output {output}")
                .split_whitespace(),
        );
        command
    };
    let _server = Process::spawn(side().stdout(Stdio::null()).stderr(Stdio::null()));
    until("perftest listens", || !lab::shell(&format!("ss -Hltn 'sport = {port}'")).is_empty());
    let printed = succeed(side().arg("127.0.0.1"));
    let figure: f64 = printed
        .lines()
        .rev()
        .find_map(|line| line.trim().parse().ok())
        .unwrap_or_else(|| panic!("{printed}"));
    if depth == 1 { 1e6 / (2.0 * figure) } else { figure * 1e6 }
}
