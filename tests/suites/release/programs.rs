//! Runs the three programs of one build, which is either the current one or a release's.

use std::path::PathBuf;
use std::process::Command;

use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::{self, program, succeed};
use serde_json::Value;

/// The environment variable that names the folder of a release's programs.
const FOLDER: &str = "RELEASED_PROGRAMS";

pub(crate) struct Programs(PathBuf);

impl Programs {
    pub(crate) fn current() -> Self {
        Self(program("osd-netd").parent().unwrap().into())
    }

    /// Returns the release's programs, if the Makefile has built them from the git history.
    pub(crate) fn released() -> Option<Self> {
        std::env::var_os(FOLDER).map(|folder| Self(folder.into()))
    }

    /// Returns a command for `line`, which is a program's name and its flags.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.0.join(words.next().unwrap()));
        command.args(words).env_remove("OSD_NET_SOCKET");
        command
    }

    /// Runs a program with `--json`. It must succeed, and its output is returned.
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&succeed(self.command(line).arg("--json"))).unwrap()
    }

    pub(crate) fn daemon(&self, flags: &str) -> Daemon {
        let path = self.0.join("osd-netd").display().to_string().replace('\'', r"'\''");
        Daemon::start_under(&format!("shift; exec '{path}'"), flags)
    }
}

/// The address of the guest's first Soft-RoCE device.
pub(crate) const RXE0: &str = "192.0.2.1";

pub(crate) fn is_in_guest() -> bool {
    std::env::var_os("IN_LAB_GUEST").is_some()
}

/// Runs the calling test again inside the Soft-RoCE guest, and returns what it printed.
pub(crate) fn rerun_in_guest() -> String {
    let mut guest = lab::script("rxe-vm");
    guest.arg("env");
    guest.args(Programs::released().map(|it| format!("{FOLDER}={}", it.0.display())));
    guest.arg(std::env::current_exe().unwrap()).args(["--exact", "--nocapture"]);
    guest.arg(std::thread::current().name().unwrap());
    let printed = succeed(&mut guest);
    // The test binary also exits with 0 if the name matches no test.
    assert!(printed.contains(" 1 passed;"), "{printed}");
    printed
}
