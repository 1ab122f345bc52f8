//! Starts and controls a real Ceph cluster, which has monitors, a manager and `osd.0`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use osd_net::Config;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::daemon::{Daemon, bench, command};
use crate::lab::{self, succeed};
use crate::wait::until;

/// The UUID of `osd.1`, which is the OSD that `osd-netd` joins as.
pub const UUID: &str = "0f0e0d0c-0b0a-4908-8706-050403020100";

/// Returns a random address on loopback, so that clusters can run side by side on Ceph's own ports.
pub fn loopback_ip() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
}

/// A running cluster. Dropping it stops the daemons and deletes their files.
pub struct Cluster {
    folder: tempfile::TempDir,
    pub release: &'static str,
    /// The variables that `lab/ceph-cluster` is run with.
    variables: Vec<(String, String)>,
    /// The address of the first monitor, and of the other daemons.
    pub ip: String,
}

impl Cluster {
    /// Starts Ceph `release`, "16", "18" or "20". `lines` are added to its ceph.conf.
    pub fn start(release: &'static str, lines: &[&str]) -> Self {
        Self::start_with(&loopback_ip(), release, lines, &[])
    }

    /// Starts a cluster on `ip`. `variables` are those of `lab/ceph-cluster`.
    pub fn start_with(
        ip: &str,
        release: &'static str,
        lines: &[&str],
        variables: &[(&str, &str)],
    ) -> Self {
        let variables =
            variables.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        let cluster =
            Self { folder: tempfile::tempdir().unwrap(), release, variables, ip: ip.into() };
        let output = lab::finish(cluster.script("start").env("IP", ip).args(lines));
        assert!(
            output.status.success(),
            "{output:?}: {:?}",
            std::fs::read_to_string(cluster.file("log/start.log"))
        );
        cluster
    }

    fn script(&self, verb: &str) -> Command {
        let mut script = lab::script("ceph-cluster");
        script
            .envs(self.variables.clone())
            .env("RELEASE", self.release)
            .arg(verb)
            .arg(self.folder.path());
        script
    }

    pub fn restart_monitor(&self, name: &str) {
        succeed(self.script("restart-monitor").arg(name));
    }

    pub fn restart_manager(&self) {
        succeed(self.script("restart-manager").arg("x"));
    }

    /// Starts one more stock OSD beside `osd.0`.
    pub fn add_stock_osd(&self, id: u32) {
        self.add_stock_osd_with(id, &[]);
    }

    pub fn add_stock_osd_with(&self, id: u32, flags: &[&str]) {
        succeed(self.script("add-osd").arg(id.to_string()).args(flags));
    }

    /// Starts a stock OSD that has been killed.
    pub fn restart_osd(&self, id: u32) {
        succeed(self.script("restart-osd").arg(id.to_string()));
    }

    /// Sends a signal to a daemon such as `osd.0`.
    pub fn signal(&self, daemon: &str, signal: Signal) {
        let pid = std::fs::read_to_string(self.file(&format!("run/{daemon}.pid"))).unwrap();
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal).unwrap();
    }

    /// Returns the cluster's log, which `ceph log last` shows.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.file("log/cluster.log")).unwrap()
    }

    /// Returns a command for a program of the cluster's release. `args` is split at white space.
    pub fn program(&self, name: &str, args: &str) -> Command {
        let mut program = lab::ceph_program(self.release, name);
        program.arg("-c").arg(self.file("ceph.conf")).args(args.split_whitespace());
        program
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the `-c` flag that names this cluster's ceph.conf.
    pub fn conf_flag(&self) -> String {
        format!("-c {}", self.file("ceph.conf").display())
    }

    pub fn config(&self, name: &str) -> Config {
        let mut config = Config::new();
        config.read_file(self.file("ceph.conf"), name).map(|()| config).unwrap()
    }

    /// Runs the `ceph` tool, which must succeed, and returns its output.
    pub fn ceph(&self, args: &str) -> String {
        succeed(&mut self.program("ceph", args))
    }

    pub fn ceph_json(&self, args: &str) -> Value {
        serde_json::from_str(&self.ceph(&format!("{args} -f json"))).unwrap()
    }

    /// Returns an OSD's entry in `ceph osd dump`.
    pub fn osd(&self, id: usize) -> Value {
        self.ceph_json("osd dump")["osds"][id].take()
    }

    pub fn is_up(&self, id: usize) -> bool {
        self.osd(id)["up"] == 1
    }

    /// Waits until the manager has these numbers of PGs in these states, and no others.
    pub fn until_pgs_are(&self, expected: &[(&str, u64)]) {
        until(&format!("the PGs are {expected:?}"), || {
            let status = self.ceph_json("status");
            let states = status["pgmap"]["pgs_by_state"].as_array().unwrap().iter();
            let states = states
                .map(|it| (it["state_name"].as_str().unwrap(), it["count"].as_u64().unwrap()));
            states.collect::<BTreeMap<_, _>>() == expected.iter().copied().collect()
        });
    }

    /// Returns on how many networks `osd.0` has measured heartbeat round trips to `osd.{id}`.
    pub fn pings_answered_by(&self, id: u32) -> usize {
        let socket = self.file("run/osd.0.asok");
        let pings =
            self.ceph_json(&format!("--admin-daemon {} dump_osd_network 0", socket.display()));
        pings["entries"].as_array().unwrap().iter().filter(|it| it["to osd"] == id).count()
    }

    pub fn rados(&self, args: &str) -> Command {
        self.program("rados", args)
    }

    /// Creates a cephx entity, and returns the path of its keyring.
    pub fn add_key(&self, name: &str, monitor_caps: &str, osd_caps: &str) -> PathBuf {
        let path = self.file(name);
        let mut ceph =
            self.program("ceph", &format!("auth get-or-create {name} -o {}", path.display()));
        succeed(ceph.args(["mon", monitor_caps, "osd", osd_caps, "mgr", monitor_caps]));
        path
    }

    /// Creates `osd.1` as an operator would, and a pool named `ours` that only this OSD serves.
    pub fn create_osd_1(&self) {
        self.ceph(&format!("osd new {UUID}"));
        self.add_key("osd.1", "allow profile osd", "allow *");
        for command in [
            "osd crush add-bucket apart root",
            "osd crush add osd.1 1 root=apart",
            "osd crush rule create-replicated apart apart osd",
            "osd pool create ours 4 4 replicated apart",
        ] {
            self.ceph(command);
        }
    }

    pub fn join_flags(&self, keyring: &Path) -> String {
        format!(
            "{} -i 1 --keyring {} --join --volatile-ok --osd-uuid {UUID}",
            self.conf_flag(),
            keyring.display()
        )
    }

    /// Starts `osd-netd` as `osd.1`. Call [`create_osd_1`](Self::create_osd_1) first.
    pub fn join(&self) -> Daemon {
        self.join_under("exec", "")
    }

    /// Starts `osd-netd` as `osd.1` with more flags, and with the prefix that [`Daemon::start_under`] takes.
    pub fn join_under(&self, prefix: &str, flags: &str) -> Daemon {
        self.join_with(prefix, &self.file("osd.1"), flags)
    }

    /// Creates a further OSD, which is in no CRUSH bucket, and starts `osd-netd` as that.
    pub fn join_as(&self, id: u32, prefix: &str, flags: &str) -> Daemon {
        let uuid = format!("{}{id:04}", &UUID[..32]);
        self.ceph(&format!("osd new {uuid} {id}"));
        let keyring = self.add_key(&format!("osd.{id}"), "allow profile osd", "allow *");
        self.join_with(prefix, &keyring, &format!("-i {id} --osd-uuid {uuid} {flags}"))
    }

    fn join_with(&self, prefix: &str, keyring: &Path, flags: &str) -> Daemon {
        Daemon::start_under(prefix, &format!("{} {flags}", self.join_flags(keyring)))
    }

    pub fn bench_command(&self, flags: &str) -> Command {
        command("bench-osd", &format!("{} {flags}", self.conf_flag()))
    }

    pub fn bench(&self, flags: &str) -> Value {
        bench(&format!("{} {flags}", self.conf_flag()))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.script("stop").status();
        if std::thread::panicking() && std::env::var_os("KEEP_FAILED").is_some() {
            self.folder.disable_cleanup(true);
            eprintln!("the cluster's files stay in {}", self.folder.path().display());
        }
    }
}
