//! Runs `osd-netd`, `bench-osd` and `osd-netctl` as a user does.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use osd_net::EntityAddr;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lab::{Process, finish, program, succeed};

/// A running `osd-netd`, with an admin socket and a log file. Dropping it kills the process.
pub struct Daemon {
    pub addr: EntityAddr,
    pub process: Process,
    pub socket: PathBuf,
    folder: TempDir,
}

impl Daemon {
    /// Starts the daemon, and waits until it serves.
    pub fn start(flags: &str) -> Self {
        Self::start_under("exec", flags)
    }

    /// Starts the daemon from a shell. `prefix` is shell text that ends by running its arguments,
    /// such as `ulimit -n 50; exec`. In it, `$FOLDER` is a temporary folder.
    pub fn start_under(prefix: &str, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let socket = folder.path().join("osd.asok");
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{prefix} \"$@\""), "sh"]).arg(program("osd-netd"));
        command.arg("--admin-socket").arg(&socket).args(flags.split_whitespace());
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        let mut process =
            Process::spawn(command.env("FOLDER", folder.path()).stdout(Stdio::piped()).stderr(log));
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let Some(addr) = line.trim_end().strip_prefix("ready ") else {
            panic!(
                "osd-netd did not start: {}",
                std::fs::read_to_string(folder.path().join("log")).unwrap()
            );
        };
        Self { addr: addr.parse().unwrap(), process, socket, folder }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Runs an admin command, and returns its reply.
    pub fn admin(&self, command: &str) -> Value {
        admin_request(&self.socket, format!("{}\0", json!({ "prefix": command })).as_bytes())
    }

    /// Returns one of the workers' counters, summed over all workers.
    pub fn count(&self, name: &str) -> u64 {
        count(&self.socket, name)
    }

    /// Returns the entry for `osd.{id}` in the reply to `peers`, or null if there is none.
    pub fn peer(&self, id: usize) -> Value {
        let peers = self.admin("peers")["peers"].take();
        peers.as_array().unwrap().iter().find(|peer| peer["osd"] == id).cloned().unwrap_or_default()
    }

    /// Runs an admin command through `ceph --admin-daemon`.
    pub fn ceph_admin(&self, command: &str) -> Value {
        let mut ceph = Command::new("ceph");
        serde_json::from_str(&succeed(
            ceph.arg("--admin-daemon").arg(&self.socket).args(command.split(' ')),
        ))
        .unwrap()
    }

    /// Runs `osd-netctl` on this daemon, and returns its output.
    pub fn ctl(&self, words: &str) -> String {
        succeed(command("osd-netctl", words).arg("--socket").arg(&self.socket))
    }

    pub fn bench(&self, flags: &str) -> Value {
        bench(&format!("--addr {} {flags}", self.addr))
    }

    pub fn proc(&self) -> procfs::process::Process {
        procfs::process::Process::new(self.process.0.id() as i32).unwrap()
    }

    /// Checks a reply to `dump_threads` against `/proc`, and returns the threads' sorted names.
    pub fn check_threads(&self, dump: &Value) -> Vec<String> {
        let tasks = self.proc().tasks().unwrap().map(|task| task.unwrap().stat().unwrap());
        let in_proc: BTreeMap<_, _> = tasks.map(|stat| (i64::from(stat.pid), stat.comm)).collect();
        let entry =
            |it: &Value| (it["tid"].as_i64().unwrap(), it["name"].as_str().unwrap().to_owned());
        assert_eq!(
            dump["threads"].as_array().unwrap().iter().map(entry).collect::<BTreeMap<_, _>>(),
            in_proc
        );
        assert_eq!(dump["duplicate_names"], json!([]));
        let mut names: Vec<_> = in_proc.into_values().collect();
        names.sort();
        names
    }

    /// Sleeps for `period`, and returns the share of one CPU that the daemon used meanwhile.
    pub fn cpu_share(&self, period: Duration) -> f64 {
        let (start, before) = (Instant::now(), self.process.cpu_time());
        std::thread::sleep(period);
        self.process.cpu_time().saturating_sub(before).div_duration_f64(start.elapsed())
    }

    /// Sends SIGTERM, and checks that the daemon exits cleanly and removes its admin socket.
    pub fn stop(mut self) {
        self.process.signal(Signal::TERM);
        let status = self.process.wait();
        assert!(status.success(), "{status}: {}", self.log());
        assert!(!self.socket.exists());
    }
}

/// Sends `request` to an admin socket exactly as it is, and returns the reply.
pub fn admin_request(socket: &Path, request: &[u8]) -> Value {
    exchange(UnixStream::connect(socket).unwrap(), request)
}

/// Returns the status of a daemon that is starting, or `None` if it does not listen yet.
pub fn status_at(socket: &Path) -> Option<Value> {
    Some(exchange(UnixStream::connect(socket).ok()?, b"{\"prefix\": \"status\"}\0"))
}

fn exchange(mut stream: UnixStream, request: &[u8]) -> Value {
    stream.write_all(request).unwrap();
    let mut len = [0; 4];
    stream.read_exact(&mut len).unwrap();
    let mut reply = vec![0; u32::from_be_bytes(len) as usize];
    stream.read_exact(&mut reply).unwrap();
    serde_json::from_slice(&reply).unwrap()
}

/// Returns a command for one of the workspace's programs. `flags` is split at white space.
pub fn command(name: &str, flags: &str) -> Command {
    let mut command = Command::new(program(name));
    command.args(flags.split_whitespace());
    command
}

/// Runs `bench-osd`, which must report no errors, and returns its JSON report.
pub fn bench(flags: &str) -> Value {
    let report: Value =
        serde_json::from_str(&succeed(command("bench-osd", flags).arg("--json"))).unwrap();
    assert_eq!(report["errors"], 0);
    report
}

/// Runs a program that must exit with `code`, and print one line of error that contains `advice`.
/// Returns its standard output.
pub fn fails(name: &str, flags: &str, code: i32, advice: &str) -> String {
    let output = finish(&mut command(name, flags));
    let printed = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), printed.lines().count()),
        (Some(code), 1),
        "{flags}: {printed}"
    );
    assert!(printed.contains(advice), "{flags}: {printed}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `osd-netctl doctor`, which must fail `check`, and name this `cause` and this `fix`.
pub fn expect_doctor_failure(doctor: &mut Command, check: &str, cause: &str, fix: &str) {
    let output = finish(doctor.args(["doctor", "--json"]));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let contains = |text: &Value, part| text.as_str().is_some_and(|it| it.contains(part));
    let matches = |it: &Value| {
        it["check"] == check && contains(&it["detail"], cause) && contains(&it["fix"], fix)
    };
    assert!(report["findings"].as_array().unwrap().iter().any(matches), "{report:#}");
    assert_eq!(output.status.code(), Some(1), "{report:#}");
}

/// Returns a counter of the process with this admin socket, summed over all its sections.
pub fn count(socket: &Path, name: &str) -> u64 {
    let dump = admin_request(socket, b"{\"prefix\": \"perf dump\"}\0");
    let counts = dump.as_object().unwrap().values().filter_map(|section| section[name].as_u64());
    counts.reduce(|sum, count| sum + count).expect("the process has this counter")
}
