//! Runs `bench-osd` in the background, as an operator does on each host of a mesh.

use std::fs::File;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::lab::{Process, program};
use crate::wait::until;

/// One host's `bench-osd`, whose output goes to files.
pub struct Member {
    pub process: Process,
    folder: TempDir,
}

impl Member {
    /// Starts a mesh. `prefix` is shell text that ends by running its arguments. `flags` is split at white space.
    pub fn start(prefix: &str, flags: &str) -> Self {
        Self::bench(prefix, &format!("mesh {flags}"))
    }

    /// Starts any other run in the same way.
    pub fn bench(prefix: &str, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let [output, log] =
            ["output", "log"].map(|name| File::create(folder.path().join(name)).unwrap());
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{prefix} \"$@\""), "sh"]).arg(program("bench-osd"));
        command.args(flags.split_whitespace()).stdout(output).stderr(log);
        Self { process: Process::spawn(&mut command), folder }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn until_it_logs(&self, text: &str) {
        until(&format!("a host logs {text:?}"), || self.log().contains(text));
    }

    /// Waits for the exit, which must have this code, and returns the standard output.
    pub fn finish(&mut self, code: i32) -> String {
        let status = self.process.wait();
        let output = std::fs::read_to_string(self.folder.path().join("output")).unwrap();
        assert_eq!(status.code(), Some(code), "{}{output}", self.log());
        output
    }
}

/// Checks that the first member prints a report with these suspects, and that the others print
/// nothing. All must exit with the code that the suspects call for.
pub fn expect_suspects(members: &mut [Member], suspects: &Value) -> Value {
    let code = i32::from(suspects[0].is_object());
    let report: Value = serde_json::from_str(&members[0].finish(code)).unwrap();
    let bad: Vec<_> =
        paths(&report).filter(|path| path["verdict"] != "ok").map(Value::to_string).collect();
    assert_eq!(&report["suspects"], suspects, "{}", bad.join("\n"));
    assert_eq!(report["schema"], 1);
    members[1..].iter_mut().for_each(|member| assert_eq!(member.finish(code), ""));
    report
}

pub fn paths(report: &Value) -> impl Iterator<Item = &Value> {
    report["paths"].as_array().unwrap().iter()
}
