//! Starts and controls a real Ceph cluster, which has one monitor and `osd.0`.

use std::path::{Path, PathBuf};
use std::process::Command;

use osd_net::Config;
use serde_json::Value;

use crate::daemon::{Daemon, bench};
use crate::lab::{self, free_addr, succeed};

/// The UUID of `osd.1`, which is the OSD that `osd-netd` joins as.
pub const UUID: &str = "0f0e0d0c-0b0a-4908-8706-050403020100";

/// A running cluster. Dropping it stops the daemons and deletes their files.
pub struct Cluster {
    folder: tempfile::TempDir,
    release: &'static str,
}

impl Cluster {
    /// Starts Ceph `release`, "16" or "18", on loopback. `lines` are added to its ceph.conf.
    pub fn start(release: &'static str, lines: &[&str]) -> Self {
        Self::start_on("127.0.0.1", release, lines)
    }

    pub fn start_on(ip: &str, release: &'static str, lines: &[&str]) -> Self {
        let cluster = Self { folder: tempfile::tempdir().unwrap(), release };
        succeed(
            cluster
                .script("start")
                .env("IP", ip)
                .env("PORT", free_addr(ip).port().to_string())
                .args(lines),
        );
        cluster
    }

    fn script(&self, verb: &str) -> Command {
        let mut script = lab::script("ceph-cluster");
        script.env("RELEASE", self.release).arg(verb).arg(self.folder.path());
        script
    }

    pub fn restart_monitor(&self) {
        succeed(&mut self.script("restart-monitor"));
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
    pub fn ceph(&self, args: &[&str]) -> String {
        succeed(Command::new("ceph").args(self.conf_flag().split(' ')).args(args))
    }

    pub fn ceph_json(&self, command: &str) -> Value {
        serde_json::from_str(
            &self.ceph(&command.split(' ').chain(["-f", "json"]).collect::<Vec<_>>()),
        )
        .unwrap()
    }

    /// Returns on how many networks `osd.0` has measured heartbeat round trips to `osd.{id}`.
    pub fn pings_answered_by(&self, id: u32) -> usize {
        let socket = self.file("run/osd.0.asok");
        let pings =
            self.ceph_json(&format!("--admin-daemon {} dump_osd_network 0", socket.display()));
        pings["entries"].as_array().unwrap().iter().filter(|it| it["to osd"] == id).count()
    }

    /// Returns a `rados` command of the same release as the cluster.
    pub fn rados(&self, args: &str) -> Command {
        let mut rados =
            if self.release == "18" { lab::script("ceph18") } else { Command::new("env") };
        rados.arg("rados").args(self.conf_flag().split(' ')).args(args.split_whitespace());
        rados
    }

    /// Creates a cephx entity, and returns the path of its keyring.
    pub fn add_key(&self, name: &str, monitor_caps: &str, osd_caps: &str) -> PathBuf {
        let path = self.file(name);
        self.ceph(&[
            "auth",
            "get-or-create",
            name,
            "mon",
            monitor_caps,
            "osd",
            osd_caps,
            "-o",
            path.to_str().unwrap(),
        ]);
        path
    }

    /// Creates `osd.1` as an operator would, and a pool named `ours` that only this OSD serves.
    pub fn create_osd_1(&self) {
        self.ceph(&["osd", "new", UUID]);
        self.add_key("osd.1", "allow profile osd", "allow *");
        for command in [
            "osd crush add-bucket apart root",
            "osd crush add osd.1 1 root=apart",
            "osd crush rule create-replicated apart apart osd",
            "osd pool create ours 4 4 replicated apart",
        ] {
            self.ceph(&command.split(' ').collect::<Vec<_>>());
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
        Daemon::start(&self.join_flags(&self.file("osd.1")))
    }

    pub fn bench(&self, flags: &str) -> Value {
        bench(&format!("{} {flags}", self.conf_flag()))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.script("stop").status();
    }
}
