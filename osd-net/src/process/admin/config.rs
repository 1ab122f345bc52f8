//! The commands that show and change options.

use std::sync::Arc;

use serde_json::{Value, json};

use super::commands::{Arguments, CommandTable, no_effect};
use crate::process::config::{Change, Config, LiveConfig, Source};

pub(super) fn add_commands(table: &CommandTable, config: &Arc<LiveConfig>) {
    let add = |usage, help, run: fn(&LiveConfig, &Arguments) -> Result<Value, String>| {
        let config = config.clone();
        table.add(usage, help, move |arguments| run(&config, arguments));
    };
    add("config show", "show the value and the source of every option", |live, _| {
        let (config, names) = (live.current(), Config::options().iter().map(|option| option.name));
        let mut shown: Value = names.clone().map(|name| (name, config.get(name))).collect();
        shown["sources"] = names.map(|name| (name, config.source(name).name())).collect();
        shown["needs_restart"] = live.needs_restart().into_iter().collect();
        Ok(shown)
    });
    add("config diff", "show the options that have been set", |live, _| {
        let config = live.current();
        let set = Config::options().iter().filter(|it| config.source(it.name) != Source::Default);
        let diff = set.map(|it| {
            let (source, value) = (config.source(it.name).name(), config.get(it.name));
            (it.name, json!({ "default": it.default, source: value, "final": value }))
        });
        Ok(json!({ "diff": diff.collect::<Value>() }))
    });
    add("config get <var>", "show the value of one option", |live, arguments| {
        let name: String = arguments.parse("var")?;
        Ok(match live.current().get(&name) {
            Some(value) => json!({ name: value }),
            None => no_effect(format!(
                "there is no option {name:?}, so it has no effect here: see `config show`"
            )),
        })
    });
    let help = "change an option that needs no restart, such as the log level debug_ms";
    add("config set <var> <val...>", help, |live, arguments| {
        change(live, [(arguments.get("var").unwrap_or_default(), arguments.get("val"))])
    });
    add("config unset <var>", "undo `config set`", |live, arguments| {
        change(live, [(arguments.get("var").unwrap_or_default(), None)])
    });
    add("injectargs <injected_args...>", "change options, given as flags", |live, arguments| {
        change(live, parse_flags(arguments.get("injected_args").unwrap_or_default())?)
    });
}

/// Sets each option, or unsets one that has no value, and says what has become of each.
fn change<'a>(
    live: &LiveConfig,
    options: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> Result<Value, String> {
    let (mut made, mut ignored) = (Vec::new(), Vec::new());
    // The socket shows only the text of a failure, so that must name what has changed.
    let with_changes = |failure: String, made: &[String]| match made {
        [] => failure,
        _ => format!("{failure}; but now {}", made.join("; ")),
    };
    for (name, value) in options {
        match live
            .set_override(name, value)
            .map_err(|error| with_changes(error.to_string(), &made))?
        {
            Change::Made(text) => made.push(text),
            Change::NoEffect(text) => ignored.push(text),
        }
    }
    let mut reply = if ignored.is_empty() {
        json!({})
    } else {
        no_effect(with_changes(ignored.join("; "), &made))
    };
    if !made.is_empty() {
        reply["success"] = made.join("; ").into();
    }
    Ok(reply)
}

/// Parses flags of the forms `--name=value`, `--name value`, `--name` and `--no-name`.
fn parse_flags(text: &str) -> Result<Vec<(&str, Option<&str>)>, String> {
    // The `ceph` tool passes on the `--` that keeps it from taking the flags itself.
    let mut words = text.split_whitespace().filter(|word| *word != "--").peekable();
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        let flag = word
            .strip_prefix("--")
            .ok_or(format!("expected a flag such as --debug-ms=1, not {word:?}"))?;
        let (name, value) = flag
            .split_once('=')
            .or_else(|| Some((flag, words.next_if(|next| !next.starts_with("--"))?)))
            .or_else(|| Some((flag.strip_prefix("no-").or(flag.strip_prefix("no_"))?, "false")))
            .unwrap_or((flag, "true"));
        flags.push((name, Some(value)));
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_flag_gives_its_option() {
        let expected = [("a", "1/5"), ("b-c", "-2"), ("d", "true"), ("e", "false")];
        assert_eq!(
            parse_flags("-- --a=1/5 --b-c -2 --d --no-e").unwrap(),
            expected.map(|(name, value)| (name, Some(value)))
        );
        assert!(parse_flags("debug_ms 1").unwrap_err().contains("expected a flag"));
    }
}
