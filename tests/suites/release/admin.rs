//! Observes the admin commands, and their replies as `osd-netctl --json` prints them.
//!
//! A key that may be null shows its type only while the daemon is in a certain state. So the code
//! waits for each such state, and uses only states that last.

use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::{finish, free_addr, succeed};
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::counters;
use crate::programs::{Programs, RXE0};
use crate::surface::Surface;

const COMMON: &str =
    "--ms-async-op-threads 1 --osd-heartbeat-interval 0.2 --osd-heartbeat-grace 600";

struct Observer<'a> {
    programs: &'a Programs,
    daemon: Daemon,
    surface: Surface,
}

pub(crate) fn observe(programs: &Programs) -> Surface {
    let keys = keyring(&[
        ["osd.0", AES_KEY, "allow *"],
        ["osd.1", OTHER_KEY, "allow *"],
        ["client.admin", AES_KEY, "allow *"],
    ]);
    let keys = format!("--keyring {}", keys.path().display());
    // Asking for RDMA without a device makes the replies include the reasons for a fallback.
    let flags = format!(
        "{COMMON} {keys} --replicas 1 --ms-osd-compress-mode force \
         --ms-type async+rdma --ms-async-rdma-device-name absent"
    );
    let (prometheus, peer) = (free_addr("127.0.0.1"), programs.daemon(&format!("-i 1 {flags}")));
    let daemon = programs.daemon(&format!("{flags} --prometheus-addr {prometheus}"));
    let mut observer = Observer { programs, daemon, surface: Surface::default() };

    let commands_without_arguments = observer.read_commands();
    // Freeze the peer, or its first answer would race with the reply to `peer add`.
    peer.process.signal(Signal::STOP);
    until("the peer is frozen", || peer.proc().stat().unwrap().state == 'T');
    observer.record_reply("peer add", &format!("1 {}", peer.addr));
    peer.process.signal(Signal::CONT);
    peer.admin(&format!("peer add 0 {}", observer.daemon.addr));
    observer.wait_for("peers", "/peers/0/state", |state| state == "up");
    until("the peer sees osd.0 as up", || peer.peer(0)["state"] == "up");
    for network in ["public", "cluster"] {
        observer.wait_for(
            "peers",
            &format!("/peers/0/{network}/no_datagrams_reason"),
            Value::is_string,
        );
    }
    // Replicating these writes opens a session between the two daemons.
    programs.json(&format!("bench-osd --addr {} --ops 10 {keys}", observer.daemon.addr));
    commands_without_arguments.iter().for_each(|command| observer.record_reply(command, ""));
    counters::observe(&observer.daemon, prometheus, &mut observer.surface);
    observer.record_reply("config get", "ms_type");
    observer.record_reply("config set", "debug_ms 0");
    observer.record_reply("perf reset", "all");
    observer.surface.add_json("refusal", &observer.daemon.admin("no such command"));
    succeed(programs.command("osd-netctl top --count 1 --socket").arg(&observer.daemon.socket));

    drop(peer);
    for network in ["public", "cluster"] {
        observer.wait_for("peers", &format!("/peers/0/{network}/fault"), Value::is_string);
    }
    observer.wait_for("peers", "/peers/0/state", |state| state == "down");
    observer.record_reply("peers", "");
    observer.record_reply("peer rm", "1");
    observer.surface
}

/// Observes what only a daemon with an RDMA device has. This runs in the guest.
pub(crate) fn observe_rdma(programs: &Programs) -> Surface {
    let prometheus = free_addr("127.0.0.1");
    let daemon = programs.daemon(&format!(
        "{COMMON} --ms-type async+rdma --public-addr {RXE0} --auth-service-required none \
         --prometheus-addr {prometheus}"
    ));
    programs.json(&format!(
        "bench-osd --addr {} --ops 10 --ms-type async+rdma --ms-async-rdma-required",
        daemon.addr
    ));
    let mut observer = Observer { programs, daemon, surface: Surface::default() };
    observer.record_reply("rdma status", "");
    observer.record_reply("perf dump", "AsyncMessenger::RDMADispatcher-rxe0");
    counters::observe(&observer.daemon, prometheus, &mut observer.surface);
    observer.surface.retain(|subject| subject.to_lowercase().contains("rdma"));
    observer.surface
}

/// Returns the commands for which no successful reply was recorded.
pub(crate) fn never_answered(surface: &Surface) -> Vec<&str> {
    let is_answered = |name: &&str| surface.subjects().any(|it| it == format!("reply {name}: "));
    let commands = surface.subjects().filter_map(|it| it.strip_prefix("command "));
    commands.filter(|name| !is_answered(name)).collect()
}

impl Observer<'_> {
    /// Records each command's arguments, and returns the commands that require none.
    fn read_commands(&mut self) -> Vec<String> {
        let mut without_arguments = Vec::new();
        for command in self.daemon.admin("get_command_descriptions").as_object().unwrap().values() {
            let signature = command["sig"].as_array().unwrap();
            let name = signature.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ");
            let arguments: Vec<_> = signature.iter().filter(|it| it.is_object()).collect();
            let describe = |(n, it): (usize, &&Value)| {
                let [name, kind] = ["name", "type"].map(|key| it[key].as_str().unwrap_or_default());
                format!("{n}:{name}:{kind}")
            };
            let subject = format!("command {name}");
            self.surface.add(&subject, arguments.iter().enumerate().map(describe));
            if arguments.iter().all(|it| it["req"] == "false") {
                without_arguments.push(name);
            }
        }
        without_arguments
    }

    /// Runs a command, and records the keys of its reply. A command that fails records nothing, so
    /// the check reports its reply as gone.
    fn record_reply(&mut self, command: &str, arguments: &str) {
        let mut ctl = self.programs.command(&format!("osd-netctl --json {command} {arguments}"));
        let output = finish(ctl.arg("--socket").arg(&self.daemon.socket));
        let Ok(mut reply) = serde_json::from_slice::<Value>(&output.stdout) else { return };
        match command {
            // The keys of these replies are the names of commands and counters, which are recorded
            // separately.
            "help" | "get_command_descriptions" => reply = merge_keys(&reply),
            "perf schema" => reply = merge_keys(&merge_keys(&reply)["*"][0]),
            "perf reset" => {
                if let Some(before) = reply.get_mut("before") {
                    *before = merge_keys(&merge_keys(before)["*"][0]);
                }
            }
            // `stuck` and `connection` have a value only while a thread happens to be busy.
            "dump_threads" => {
                reply
                    .get_mut("stuck")
                    .and_then(Value::as_array_mut)
                    .into_iter()
                    .for_each(Vec::clear);
                let threads = reply["threads"].as_array_mut().into_iter().flatten();
                threads.filter_map(|it| it.get_mut("connection")).for_each(|it| *it = Value::Null);
            }
            _ => {}
        }
        self.surface.add_json(&format!("reply {command}: "), &reply);
    }

    /// Waits until the value at `pointer` satisfies `holds`. A missing key fails at once, instead
    /// of at the deadline.
    fn wait_for(&self, command: &str, pointer: &str, holds: fn(&Value) -> bool) {
        until(&format!("{pointer} of {command} changes"), || {
            let reply = self.daemon.admin(command);
            holds(reply.pointer(pointer).unwrap_or_else(|| panic!("{pointer} is gone: {reply}")))
        });
    }
}

/// Puts all the values of an object in one array under the key `*`.
fn merge_keys(object: &Value) -> Value {
    json!({ "*": object.as_object().into_iter().flat_map(|it| it.values()).collect::<Vec<_>>() })
}
