//! The public surface of a build: its flags, commands, JSON keys and counters.
//!
//! Each is a line `SUBJECT => WORD...`, where the words describe the subject's type. A later build
//! may add subjects and words, but may lose none.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

#[derive(Default)]
pub(crate) struct Surface(BTreeMap<String, BTreeSet<String>>);

impl Surface {
    /// Reads the text that `Display` writes. Lines of any other form are ignored.
    pub(crate) fn parse(text: &str) -> Self {
        let mut surface = Self::default();
        for (subject, words) in text.lines().filter_map(|line| line.split_once(" =>")) {
            surface.add(subject, words.split_whitespace());
        }
        surface
    }

    pub(crate) fn add(&mut self, subject: &str, words: impl IntoIterator<Item: ToString>) {
        let words = words.into_iter().map(|it| it.to_string());
        self.0.entry(subject.into()).or_default().extend(words);
    }

    /// Adds each key in `value`, with its JSON type. A null adds the key with no type.
    pub(crate) fn add_json(&mut self, subject: &str, value: &Value) {
        let kind = match value {
            Value::Null => None,
            Value::Bool(_) => Some("boolean"),
            Value::Number(number) => Some(if number.is_f64() { "real" } else { "integer" }),
            Value::String(_) => Some("string"),
            Value::Array(values) => {
                values.iter().for_each(|it| self.add_json(&format!("{subject}[]"), it));
                Some("array")
            }
            Value::Object(entries) => {
                entries.iter().for_each(|(key, it)| self.add_json(&format!("{subject}.{key}"), it));
                Some("object")
            }
        };
        self.add(subject, kind);
    }

    pub(crate) fn subjects(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|subject, _| keep(subject));
    }

    /// Returns a message for each subject that `later` has lost, or that has lost a word there.
    pub(crate) fn lost_in(&self, later: &Self) -> Vec<String> {
        let lost = |(subject, words): (&String, &BTreeSet<String>)| match later.0.get(subject) {
            None => Some(format!("{subject} is gone")),
            Some(now) if words.is_subset(now) => None,
            Some(now) => Some(format!("{subject} has lost {:?}, and has {now:?}", words - now)),
        };
        self.0.iter().filter_map(lost).collect()
    }
}

impl fmt::Display for Surface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(subject, words)| {
            writeln!(f, "{subject} =>{}", words.iter().flat_map(|it| [" ", it]).collect::<String>())
        })
    }
}

#[test]
fn an_addition_passes_and_a_removal_or_another_type_does_not() {
    let of = |text: &str| {
        let mut surface = Surface::default();
        surface.add_json("reply", &serde_json::from_str(text).unwrap());
        Surface::parse(&surface.to_string())
    };
    let lost = |text| of(r#"{"a": [{"b": 1}], "c": null}"#).lost_in(&of(text));
    assert!(lost(r#"{"a": [{"b": null}, {"b": 2, "new": 3}], "c": "text"}"#).is_empty());
    assert_eq!(lost(r#"{"a": [{"b": 1}]}"#), ["reply.c is gone"]);
    assert_eq!(
        lost(r#"{"a": [{"b": 1.0}], "c": null}"#),
        [r#"reply.a[].b has lost {"integer"}, and has {"real"}"#]
    );
}
