//! The three programs of one build: today's, or a release's.

use std::path::PathBuf;
use std::process::Command;

use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::{self, program, succeed};
use serde_json::Value;

/// The variable that names the folder of a release's programs.
const FOLDER: &str = "RELEASED_PROGRAMS";

pub struct Programs(PathBuf);

impl Programs {
    pub fn today() -> Self {
        Self(program("osd-netd").parent().unwrap().into())
    }

    /// Those that the Makefile has built from the history, if it has.
    pub fn released() -> Option<Self> {
        std::env::var_os(FOLDER).map(|folder| Self(folder.into()))
    }

    /// `line` is a program's name and its flags.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.0.join(words.next().unwrap()));
        command.args(words).env_remove("OSD_NET_SOCKET");
        command
    }

    /// What a program that must succeed prints with `--json`.
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&succeed(self.command(line).arg("--json"))).unwrap()
    }

    pub fn daemon(&self, flags: &str) -> Daemon {
        let path = self.0.join("osd-netd").display().to_string().replace('\'', r"'\''");
        Daemon::start_under(&format!("shift; exec '{path}'"), flags)
    }
}

/// The guest's first Soft-RoCE device.
pub const RXE0: &str = "192.0.2.1";

pub fn is_in_guest() -> bool {
    std::env::var_os("IN_LAB_GUEST").is_some()
}

/// Runs the calling test again, in the Soft-RoCE guest, and gives what it printed.
pub fn pass_in_guest() -> String {
    let mut guest = lab::script("rxe-vm");
    guest.arg("env");
    guest.args(Programs::released().map(|it| format!("{FOLDER}={}", it.0.display())));
    guest.arg(std::env::current_exe().unwrap()).args(["--exact", "--nocapture"]);
    guest.arg(std::thread::current().name().unwrap());
    let said = succeed(&mut guest);
    // A name that matches no test is a success too.
    assert!(said.contains(" 1 passed;"), "{said}");
    said
}
