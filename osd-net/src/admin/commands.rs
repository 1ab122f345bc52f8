//! The table of admin commands, and how a request finds its own.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Map, Value, json};

type Run = dyn Fn(&Arguments) -> Result<Value, String> + Send + Sync;

/// What an admin command was given, by the names in its usage.
#[derive(Debug)]
pub struct Arguments(BTreeMap<String, String>);

impl Arguments {
    /// An argument's text. One that is required is always there.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// An argument's value, or what to tell the operator.
    pub fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, String> {
        let text = self.get(name).ok_or_else(|| format!("{name} is missing"))?;
        text.parse().map_err(|error| format!("{name} cannot be {text:?}: {error}"))
    }
}

/// By the words that name them.
#[derive(Default)]
pub(super) struct Commands(Mutex<BTreeMap<String, Arc<Command>>>);

struct Command {
    usage: String,
    help: String,
    /// Each with whether it is required.
    parameters: Vec<(String, bool)>,
    run: Box<Run>,
}

impl Commands {
    pub fn add(
        &self,
        usage: &str,
        help: &str,
        run: impl Fn(&Arguments) -> Result<Value, String> + Send + Sync + 'static,
    ) {
        let (parameters, name): (Vec<_>, Vec<_>) =
            usage.split_whitespace().partition(|word| word.starts_with(['<', '[']));
        let parameter =
            |word: &str| (word.trim_matches(['<', '>', '[', ']']).into(), word.starts_with('<'));
        let parameters = parameters.into_iter().map(parameter).collect();
        let command =
            Command { usage: usage.into(), help: help.into(), parameters, run: Box::new(run) };
        self.0.lock().insert(name.join(" "), Arc::new(command));
    }

    /// Answers `{"prefix": COMMAND}`. Arguments are further keys, or further words of the prefix.
    pub fn run(&self, request: &[u8]) -> Value {
        self.try_run(request).unwrap_or_else(|error| json!({ "error": error }))
    }

    fn try_run(&self, request: &[u8]) -> Result<Value, String> {
        let request: Value = serde_json::from_slice(request).unwrap_or_default();
        let line =
            request["prefix"].as_str().ok_or(r#"expected a request such as {"prefix": "help"}"#)?;
        let words: Vec<_> = line.split_whitespace().collect();
        let found = self.0.lock().iter().rev().find_map(|(name, command)| {
            let (start, rest) = words.split_at_checked(name.split(' ').count())?;
            (start.join(" ") == *name).then(|| (command.clone(), rest))
        });
        let (command, rest) =
            found.ok_or_else(|| format!("there is no command {line:?}: try \"help\""))?;
        let arguments =
            command.arguments(rest, &request).ok_or_else(|| format!("usage: {}", command.usage))?;
        let outcome = catch_unwind(AssertUnwindSafe(|| (command.run)(&arguments)));
        outcome.unwrap_or_else(|_| Err("the command panicked: see the daemon's log".into()))
    }

    pub fn help(&self) -> Value {
        self.0
            .lock()
            .values()
            .map(|command| (command.usage.clone(), command.help.clone()))
            .collect()
    }

    /// In the form from which Ceph's tools check a command line.
    pub fn describe(&self) -> Value {
        let describe = |(n, (name, command)): (usize, (&String, &Arc<Command>))| {
            let parameter = |(name, required): &(_, bool)| json!({ "name": name, "type": "CephString", "req": required.to_string() });
            let signature =
                name.split(' ').map(Value::from).chain(command.parameters.iter().map(parameter));
            (
                format!("cmd{n:03}"),
                json!({ "sig": signature.collect::<Value>(), "help": command.help }),
            )
        };
        self.0.lock().iter().enumerate().map(describe).collect::<Map<_, _>>().into()
    }
}

impl Command {
    fn arguments(&self, words: &[&str], request: &Value) -> Option<Arguments> {
        let (mut words, mut arguments) = (words.iter(), BTreeMap::new());
        for (name, required) in &self.parameters {
            let text = match &request[name] {
                Value::Null => words.next().map(ToString::to_string),
                Value::String(text) => Some(text.clone()),
                other => Some(other.to_string()),
            };
            if text.is_none() && *required {
                return None;
            }
            arguments.extend(text.map(|text| (name.clone(), text)));
        }
        words.next().is_none().then_some(Arguments(arguments))
    }
}
