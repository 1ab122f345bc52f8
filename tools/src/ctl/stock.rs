//! Puts a command into the form that a stock Ceph daemon takes.
//!
//! Ours takes a command's arguments as further words. Ceph's wants each under its name and in its type, which its
//! `get_command_descriptions` gives.

use serde_json::{Value, json};

use super::render::items;

/// Returns the request for these words, or `None` if the daemon has no such command.
pub(super) fn request_for(descriptions: &Value, command: &str) -> Option<Value> {
    let words: Vec<_> = command.split_whitespace().collect();
    let signatures = descriptions.as_object()?.values().map(|it| items(&it["sig"]));
    let matching = signatures.filter_map(|signature| {
        let name: Vec<_> = signature.iter().map_while(Value::as_str).collect();
        Some((words.strip_prefix(&name[..])?, &signature[name.len()..], name.join(" ")))
    });
    let (mut rest, parameters, prefix) = matching.max_by_key(|(.., prefix)| prefix.len())?;
    let mut request = json!({ "prefix": prefix });
    for parameter in parameters {
        let typed = |word: &&str| match parameter["type"].as_str() {
            Some("CephInt" | "CephFloat" | "CephBool") => word.parse().unwrap_or(json!(word)),
            _ => json!(word),
        };
        let Some((first, others)) = rest.split_first() else { break };
        let name = parameter["name"].as_str()?;
        (request[name], rest) = if parameter["n"] == "N" {
            (rest.iter().map(typed).collect(), &[][..])
        } else {
            (typed(first), others)
        };
    }
    rest.is_empty().then_some(request)
}
