//! Admin commands, and their replies as `osd-netctl --json` prints them.
//!
//! A key that may be null shows its type only in some state. So each state here is one that lasts,
//! and is waited for.

use osd_net_tests::daemon::Daemon;
use osd_net_tests::keys::{AES_KEY, OTHER_KEY, keyring};
use osd_net_tests::lab::{finish, free_addr, succeed};
use osd_net_tests::wait::until;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::counters;
use crate::facts::Facts;
use crate::programs::{Programs, RXE0};

const COMMON: &str =
    "--ms-async-op-threads 1 --osd-heartbeat-interval 0.2 --osd-heartbeat-grace 600";

struct Observer<'a> {
    programs: &'a Programs,
    daemon: Daemon,
    facts: Facts,
}

pub fn observe(programs: &Programs) -> Facts {
    let keys = keyring(&[
        ["osd.0", AES_KEY, "allow *"],
        ["osd.1", OTHER_KEY, "allow *"],
        ["client.admin", AES_KEY, "allow *"],
    ]);
    let keys = format!("--keyring {}", keys.path().display());
    // RDMA without a device gives the reasons for a fallback.
    let flags = format!(
        "{COMMON} {keys} --replicas 1 --ms-osd-compress-mode force \
         --ms-type async+rdma --ms-async-rdma-device-name absent"
    );
    let (prometheus, peer) = (free_addr("127.0.0.1"), programs.daemon(&format!("-i 1 {flags}")));
    let daemon = programs.daemon(&format!("{flags} --prometheus-addr {prometheus}"));
    let mut it = Observer { programs, daemon, facts: Facts::default() };

    let plain_commands = it.read_commands();
    // Else the peer's first answer would race with this reply.
    peer.process.signal(Signal::STOP);
    until("the peer is frozen", || peer.proc().stat().unwrap().state == 'T');
    it.ask("peer add", &format!("1 {}", peer.addr));
    peer.process.signal(Signal::CONT);
    peer.admin(&format!("peer add 0 {}", it.daemon.addr));
    it.wait_for("peers", "/peers/0/state", |state| state == "up");
    until("the peer sees it up", || peer.peer(0)["state"] == "up");
    for network in ["public", "cluster"] {
        it.wait_for("peers", &format!("/peers/0/{network}/no_datagrams_reason"), Value::is_string);
    }
    // The copies leave a session between the two.
    programs.json(&format!("bench-osd --addr {} --ops 10 {keys}", it.daemon.addr));
    plain_commands.iter().for_each(|command| it.ask(command, ""));
    counters::observe(&it.daemon, prometheus, &mut it.facts);
    it.ask("config get", "ms_type");
    it.ask("config set", "debug_ms 0");
    it.ask("perf reset", "all");
    it.facts.add_json("refusal", &it.daemon.admin("no such command"));
    succeed(programs.command("osd-netctl top --count 1 --socket").arg(&it.daemon.socket));

    drop(peer);
    for network in ["public", "cluster"] {
        it.wait_for("peers", &format!("/peers/0/{network}/fault"), Value::is_string);
    }
    it.wait_for("peers", "/peers/0/state", |state| state == "down");
    it.ask("peers", "");
    it.ask("peer rm", "1");
    it.facts
}

/// What only a daemon with a device has. It runs in the guest.
pub fn observe_rdma(programs: &Programs) -> Facts {
    let prometheus = free_addr("127.0.0.1");
    let daemon = programs.daemon(&format!(
        "{COMMON} --ms-type async+rdma --public-addr {RXE0} --auth-service-required none \
         --prometheus-addr {prometheus}"
    ));
    programs.json(&format!(
        "bench-osd --addr {} --ops 10 --ms-type async+rdma --ms-async-rdma-required",
        daemon.addr
    ));
    let mut it = Observer { programs, daemon, facts: Facts::default() };
    it.ask("rdma status", "");
    it.ask("perf dump", "AsyncMessenger::RDMADispatcher-rxe0");
    counters::observe(&it.daemon, prometheus, &mut it.facts);
    it.facts.retain(|subject| subject.to_lowercase().contains("rdma"));
    it.facts
}

/// The commands that nothing here has run with success.
pub fn never_answered(facts: &Facts) -> Vec<&str> {
    let is_answered = |name: &&str| facts.subjects().any(|it| it == format!("reply {name}: "));
    let commands = facts.subjects().filter_map(|it| it.strip_prefix("command "));
    commands.filter(|name| !is_answered(name)).collect()
}

impl Observer<'_> {
    /// Notes each command's arguments, and gives the commands that need none.
    fn read_commands(&mut self) -> Vec<String> {
        let mut plain = Vec::new();
        for command in self.daemon.admin("get_command_descriptions").as_object().unwrap().values() {
            let signature = command["sig"].as_array().unwrap();
            let name = signature.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ");
            let arguments: Vec<_> = signature.iter().filter(|it| it.is_object()).collect();
            let describe = |(n, it): (usize, &&Value)| {
                let [name, kind] = ["name", "type"].map(|key| it[key].as_str().unwrap_or_default());
                format!("{n}:{name}:{kind}")
            };
            let subject = format!("command {name}");
            self.facts.add(&subject, arguments.iter().enumerate().map(describe));
            if arguments.iter().all(|it| it["req"] == "false") {
                plain.push(name);
            }
        }
        plain
    }

    /// A command that fails adds nothing, and is then missed by its name.
    fn ask(&mut self, command: &str, arguments: &str) {
        let mut ctl = self.programs.command(&format!("osd-netctl --json {command} {arguments}"));
        let output = finish(ctl.arg("--socket").arg(&self.daemon.socket));
        let Ok(mut reply) = serde_json::from_slice::<Value>(&output.stdout) else { return };
        match command {
            // Their keys are commands and counters, which are noted by themselves.
            "help" | "get_command_descriptions" => reply = under_one_key(&reply),
            "perf schema" => reply = under_one_key(&under_one_key(&reply)["*"][0]),
            "perf reset" => {
                if let Some(before) = reply.get_mut("before") {
                    *before = under_one_key(&under_one_key(before)["*"][0]);
                }
            }
            // These have a value only while a thread happens to be busy.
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
        self.facts.add_json(&format!("reply {command}: "), &reply);
    }

    /// A key that is gone fails at once, instead of at the deadline.
    fn wait_for(&self, command: &str, pointer: &str, holds: fn(&Value) -> bool) {
        until(&format!("{pointer} of {command} changes"), || {
            let reply = self.daemon.admin(command);
            holds(reply.pointer(pointer).unwrap_or_else(|| panic!("{pointer} is gone: {reply}")))
        });
    }
}

fn under_one_key(object: &Value) -> Value {
    json!({ "*": object.as_object().into_iter().flat_map(|it| it.values()).collect::<Vec<_>>() })
}
