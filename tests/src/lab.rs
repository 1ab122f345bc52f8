//! Runs the scripts in `tests/lab`, and the other processes that tests start.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::wait::{WAIT_TIMEOUT, until};

/// Returns a command for a script in `tests/lab`.
pub fn script(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("lab").join(name))
}

/// Returns a command for a program of Ceph 16, 18 or 20.
pub fn ceph_program(release: &str, name: &str) -> Command {
    let mut command = script("ceph-run");
    command.args([release, name]);
    command
}

/// Returns the path of a file that the lab has installed.
pub fn file(name: &str) -> PathBuf {
    let common = script("common");
    Path::new(&succeed(
        Command::new("sh").args(["-c", r#". "$0" && printf %s "$LAB""#]).arg(common.get_program()),
    ))
    .join(name)
}

/// Returns the path of one of the workspace's programs. Cargo puts them one folder above the test
/// binaries.
pub fn program(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name(name);
    assert!(path.exists(), "{name} is not built: run `make test`, or `cargo build` first");
    path
}

/// Runs a command until it exits, and collects its output. It panics after [`WAIT_TIMEOUT`].
pub fn finish(command: &mut Command) -> Output {
    let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let pipes: [Box<dyn Read + Send>; 2] =
        [Box::new(process.0.stdout.take().unwrap()), Box::new(process.0.stderr.take().unwrap())];
    let readers = pipes.map(|mut pipe| {
        std::thread::spawn(move || {
            let mut bytes = Vec::new();
            pipe.read_to_end(&mut bytes).map(|_| bytes).unwrap()
        })
    });
    until(&format!("{command:?} exits"), || process.0.try_wait().unwrap().is_some());
    let status = process.wait();
    let [stdout, stderr] = readers.map(|reader| reader.join().unwrap());
    Output { status, stdout, stderr }
}

/// Runs a command that must succeed, and returns its standard output.
pub fn succeed(command: &mut Command) -> String {
    let output = finish(command);
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// Runs a line of shell that must succeed, and returns its standard output.
pub fn shell(line: &str) -> String {
    succeed(Command::new("sh").args(["-c", line]))
}

/// A child process that is killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}")),
        )
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Returns the CPU time of the process's live threads.
    pub fn cpu_time(&self) -> Duration {
        let tasks = procfs::process::Process::new(self.0.id() as i32).unwrap().tasks().unwrap();
        Duration::from_nanos(
            tasks.flatten().filter_map(|it| Some(it.schedstat().ok()?.sum_exec_runtime)).sum(),
        )
    }

    pub fn wait(&mut self) -> ExitStatus {
        until("a process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Returns an address whose port is free now, for a program that cannot pick a port itself.
pub fn free_addr(ip: &str) -> SocketAddr {
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap()
}

/// Ceph's messenger benchmark.
#[derive(Clone, Copy)]
pub struct CephBenchmark {
    /// This is `posix` or `rdma`.
    pub stack: &'static str,
    /// This is 18 or 20.
    pub release: u32,
}

impl CephBenchmark {
    pub const POSIX: Self = Self { stack: "posix", release: 18 };
    pub const RDMA: Self = Self { stack: "rdma", release: 18 };

    fn command(self) -> Command {
        let mut command = script("ceph-msgr");
        command.env("STACK", self.stack).env("CEPH_RELEASE", self.release.to_string());
        command.env("LIMIT_S", WAIT_TIMEOUT.as_secs().to_string());
        command
    }

    /// Starts `ceph_perf_msgr_server`, and waits until it listens.
    pub fn server(self, ip: &str) -> (Process, SocketAddr) {
        self.server_with(ip, &[])
    }

    /// Starts `ceph_perf_msgr_server` with these Ceph options, and waits until it listens.
    pub fn server_with(self, ip: &str, options: &[&str]) -> (Process, SocketAddr) {
        let addr = free_addr(ip);
        let server = Process::spawn(
            self.command().args(["server", &addr.to_string()]).args(options).stderr(Stdio::null()),
        );
        let listens_with_cm = || shell("rdma resource show cm_id").contains(&format!("{addr} "));
        until("Ceph's server listens", || {
            TcpStream::connect(addr).is_ok() || self.stack == "rdma" && listens_with_cm()
        });
        (server, addr)
    }

    /// Runs `ceph_perf_msgr_client` with these Ceph options, and returns its operations per second.
    pub fn client(self, addr: SocketAddr, [size, depth, ops]: [usize; 3], options: &[&str]) -> f64 {
        let workload = [size, depth, ops].map(|number| number.to_string());
        let rate = succeed(
            self.command().args(["client", &addr.to_string()]).args(workload).args(options),
        );
        rate.trim().parse().ok().filter(|rate| *rate > 0.0).expect("a rate")
    }
}

/// While this exists, the packets that leave these interfaces of the guest pass a queueing discipline.
pub struct Qdisc(&'static [&'static str]);

impl Qdisc {
    pub fn new(interfaces: &'static [&'static str], qdisc: &str) -> Self {
        shell(&format!("modprobe -d {} -a sch_netem sch_tbf", file("kernel").display()));
        interfaces.iter().for_each(|it| _ = shell(&format!("tc qdisc add dev {it} root {qdisc}")));
        Self(interfaces)
    }

    /// Limits the rate, with a queue that is long enough to drop nothing.
    pub fn rate(interfaces: &'static [&'static str], mbit: u32) -> Self {
        Self::new(interfaces, &format!("tbf rate {mbit}mbit burst 64k limit 32m"))
    }
}

impl Drop for Qdisc {
    fn drop(&mut self) {
        self.0.iter().for_each(|it| _ = shell(&format!("tc qdisc del dev {it} root")));
    }
}
