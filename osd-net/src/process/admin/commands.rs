//! The table of admin commands. It matches a request to its command, and collects the arguments.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use osd_net_msgr::perf::activity::{self, ThreadState};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

/// No command needs nearly this much, and a client must not make the daemon hold more.
pub(crate) const MAX_REQUEST_BYTES: u64 = 64 << 10;

type Outcome = Result<Value, String>;
type CommandFn = dyn Fn(Arguments) -> Pin<Box<dyn Future<Output = Outcome> + Send>> + Send + Sync;

/// The key of a reply that says why a command has done nothing.
const NO_EFFECT: &str = "no_effect";

/// Returns the reply of a command that is valid in a Ceph cluster, and does nothing here. On the socket that is an
/// error. For `ceph tell` it is a remark, since a runbook sends the same command to every OSD and stops at an error.
pub(crate) fn no_effect(why: String) -> Value {
    json!({ NO_EFFECT: why })
}

/// Returns why a command has had no effect, if that is its reply.
pub(super) fn reason_for_no_effect(reply: &Value) -> Option<&str> {
    reply[NO_EFFECT].as_str()
}

/// The arguments that an admin command was given, under the names that its usage line has.
#[derive(Debug)]
pub struct Arguments(BTreeMap<String, String>);

impl Arguments {
    /// Returns an argument's text, or `None` if it was left out. A command is not run without its
    /// required arguments.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Parses an argument.
    ///
    /// # Errors
    /// Fails if the argument is missing or malformed. The text is meant for the operator, so a
    /// command can return it with `?`.
    pub fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, String> {
        let text = self.get(name).ok_or_else(|| format!("{name} is missing"))?;
        text.parse().map_err(|error| format!("{name} cannot be {text:?}: {error}"))
    }
}

/// The commands by their names, such as `perf dump`. Ceph calls that name the prefix.
#[derive(Default)]
pub(super) struct CommandTable(Mutex<BTreeMap<String, Arc<Command>>>);

struct Command {
    usage: String,
    help: String,
    parameters: Vec<Parameter>,
    run: Box<CommandFn>,
}

struct Parameter {
    name: String,
    is_required: bool,
    /// Whether it takes all the remaining words.
    is_list: bool,
}

impl CommandTable {
    /// Adds or replaces a command. In `usage`, `<name>` is required and `[name]` is optional. `<name...>` takes all
    /// the remaining words. A command without `help` is not listed.
    pub(super) fn add(
        &self,
        usage: &str,
        help: &str,
        run: impl Fn(&Arguments) -> Result<Value, String> + Send + Sync + 'static,
    ) {
        self.add_async(usage, help, move |arguments| std::future::ready(run(&arguments)));
    }

    pub(super) fn add_async<F: Future<Output = Outcome> + Send + 'static>(
        &self,
        usage: &str,
        help: &str,
        run: impl Fn(Arguments) -> F + Send + Sync + 'static,
    ) {
        let run: Box<CommandFn> = Box::new(move |arguments| Box::pin(run(arguments)));
        let (parameters, name): (Vec<_>, Vec<_>) =
            usage.split_whitespace().partition(|word| word.starts_with(['<', '[']));
        let parameter = |word: &str| Parameter {
            name: word.trim_matches(['<', '>', '[', ']', '.']).into(),
            is_list: word.contains("..."),
            is_required: word.starts_with('<'),
        };
        let parameters = parameters.into_iter().map(parameter).collect();
        let command = Command { usage: usage.into(), help: help.into(), parameters, run };
        self.0.lock().insert(name.join(" "), Arc::new(command));
    }

    /// Answers a request of the form `{"prefix": COMMAND}`. Each argument is either a further key,
    /// or a further word of the prefix. Any failure becomes `{"error": TEXT}`.
    pub(super) async fn run(&self, request: &[u8]) -> Value {
        let reply =
            self.try_run(request, None).await.unwrap_or_else(|error| json!({ "error": error }));
        reason_for_no_effect(&reply).map(|why| json!({ "error": why })).unwrap_or(reply)
    }

    /// `input` is what `ceph tell -i` has sent along. The command gets it as the argument `input`.
    pub(super) async fn try_run(
        &self,
        request: &[u8],
        input: Option<String>,
    ) -> Result<Value, String> {
        let request: Value = serde_json::from_slice(request).unwrap_or_default();
        let line =
            request["prefix"].as_str().ok_or(r#"expected a request such as {"prefix": "help"}"#)?;
        let words: Vec<_> = line.split_whitespace().collect();
        // A name sorts after its own prefixes, so the reverse order finds the longest match.
        let found = self.0.lock().iter().rev().find_map(|(name, command)| {
            let (start, rest) = words.split_at_checked(name.split(' ').count())?;
            (start.join(" ") == *name).then(|| (command.clone(), rest))
        });
        let (command, rest) =
            found.ok_or_else(|| format!("there is no command {line:?}: try \"help\""))?;
        let mut arguments =
            command.arguments(rest, &request).ok_or_else(|| format!("usage: {}", command.usage))?;
        arguments.0.extend(input.map(|text| ("input".into(), text)));
        // A task of its own contains a panic, and lets the command finish even if its client leaves.
        let outcome = tokio::spawn(async move {
            activity::begin(ThreadState::Command, Instant::now());
            (command.run)(arguments).await
        })
        .await;
        outcome.unwrap_or_else(|_| Err("the command panicked: see the daemon's log".into()))
    }

    /// Answers `help`.
    pub(super) fn help(&self) -> Value {
        let commands = self.0.lock();
        let listed = commands.values().filter(|command| !command.help.is_empty());
        listed.map(|command| (command.usage.clone(), command.help.clone())).collect()
    }

    /// Answers `get_command_descriptions`, against which Ceph's tools check a command line.
    pub(super) fn descriptions(&self) -> Value {
        let mut descriptions = Map::new();
        for (index, (name, command)) in self.0.lock().iter().enumerate() {
            let parameters = command.parameters.iter().map(|Parameter { name, is_required, is_list }| {
                let count = if *is_list { "N" } else { "1" };
                json!({ "name": name, "type": "CephString", "n": count, "req": is_required.to_string() })
            });
            let signature: Value = name.split(' ').map(Value::from).chain(parameters).collect();
            let description = json!({ "sig": signature, "help": command.help });
            descriptions.insert(format!("cmd{index:03}"), description);
        }
        descriptions.into()
    }
}

impl Command {
    /// Takes each argument from the request's key of that name, or else from the next of `words`.
    /// Returns `None` if a required argument is missing, or if words are left over.
    fn arguments(&self, words: &[&str], request: &Value) -> Option<Arguments> {
        let (mut words, mut arguments) = (words.iter(), BTreeMap::new());
        let text_of =
            |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        for Parameter { name, is_required, is_list } in &self.parameters {
            let texts: Vec<_> = match &request[name] {
                Value::Null => words
                    .by_ref()
                    .take(if *is_list { usize::MAX } else { 1 })
                    .map(ToString::to_string)
                    .collect(),
                Value::Array(values) if *is_list => values.iter().map(text_of).collect(),
                value => vec![text_of(value)],
            };
            let text = (!texts.is_empty()).then(|| texts.join(" "));
            if text.is_none() && *is_required {
                return None;
            }
            arguments.extend(text.map(|text| (name.clone(), text)));
        }
        words.next().is_none().then_some(Arguments(arguments))
    }
}
