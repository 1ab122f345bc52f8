//! `osd-netd` and `bench-osd`, run as a user runs them.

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

pub struct Daemon {
    pub addr: EntityAddr,
    pub process: Process,
    pub socket: PathBuf,
    folder: TempDir,
}

impl Daemon {
    pub fn start(flags: &str) -> Self {
        Self::start_under("exec", flags)
    }

    /// `prefix` is shell text that ends by running its arguments, such as `ulimit -n 50; exec`.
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

    pub fn admin(&self, command: &str) -> Value {
        admin_request(&self.socket, format!("{}\0", json!({ "prefix": command })).as_bytes())
    }

    /// One of the workers' counters, summed over them.
    pub fn count(&self, name: &str) -> u64 {
        let dump = self.admin("perf dump");
        dump.as_object().unwrap().values().filter_map(|section| section[name].as_u64()).sum()
    }

    /// What it says of one peer.
    pub fn peer(&self, id: usize) -> Value {
        let peers = self.admin("peers")["peers"].take();
        peers.as_array().unwrap().iter().find(|peer| peer["osd"] == id).cloned().unwrap_or_default()
    }

    /// The same as [`admin`](Self::admin), through Ceph's own tool.
    pub fn ceph_admin(&self, command: &str) -> Value {
        let mut ceph = Command::new("ceph");
        serde_json::from_str(&succeed(
            ceph.arg("--admin-daemon").arg(&self.socket).args(command.split(' ')),
        ))
        .unwrap()
    }

    /// What `osd-netctl` prints.
    pub fn ctl(&self, words: &str) -> String {
        succeed(command("osd-netctl", words).arg("--socket").arg(&self.socket))
    }

    pub fn bench(&self, flags: &str) -> Value {
        bench(&format!("--addr {} {flags}", self.addr))
    }

    pub fn proc(&self) -> procfs::process::Process {
        procfs::process::Process::new(self.process.0.id() as i32).unwrap()
    }

    /// Checks a thread dump against `/proc`, and gives the names in order.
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

    /// The share of one CPU that it uses over the next `period`.
    pub fn cpu_share(&self, period: Duration) -> f64 {
        let (start, before) = (Instant::now(), self.process.cpu_time());
        std::thread::sleep(period);
        self.process.cpu_time().saturating_sub(before).div_duration_f64(start.elapsed())
    }

    pub fn stop(mut self) {
        self.process.signal(Signal::TERM);
        let status = self.process.wait();
        assert!(status.success(), "{status}: {}", self.log());
        assert!(!self.socket.exists());
    }
}

pub fn admin_request(socket: &Path, request: &[u8]) -> Value {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(request).unwrap();
    let mut len = [0; 4];
    stream.read_exact(&mut len).unwrap();
    let mut reply = vec![0; u32::from_be_bytes(len) as usize];
    stream.read_exact(&mut reply).unwrap();
    serde_json::from_slice(&reply).unwrap()
}

pub fn command(name: &str, flags: &str) -> Command {
    let mut command = Command::new(program(name));
    command.args(flags.split_whitespace());
    command
}

/// The report of a run that must succeed.
pub fn bench(flags: &str) -> Value {
    let report: Value =
        serde_json::from_str(&succeed(command("bench-osd", flags).arg("--json"))).unwrap();
    assert_eq!(report["errors"], 0);
    report
}

/// Runs a program that must fail with this code and one line that holds `advice`.
/// Gives its standard output.
pub fn fails(name: &str, flags: &str, code: i32, advice: &str) -> String {
    let output = finish(&mut command(name, flags));
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), said.lines().count()), (Some(code), 1), "{flags}: {said}");
    assert!(said.contains(advice), "{flags}: {said}");
    String::from_utf8(output.stdout).unwrap()
}

/// Checks that `doctor` fails this check for this cause, with this fix.
pub fn doctor_names(doctor: &mut Command, check: &str, cause: &str, fix: &str) {
    let output = finish(doctor.args(["doctor", "--json"]));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let holds = |text: &Value, part| text.as_str().is_some_and(|it| it.contains(part));
    let names =
        |it: &Value| it["check"] == check && holds(&it["detail"], cause) && holds(&it["fix"], fix);
    assert!(report["findings"].as_array().unwrap().iter().any(names), "{report:#}");
    assert_eq!(output.status.code(), Some(1), "{report:#}");
}
