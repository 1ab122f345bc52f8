//! What a build offers, as lines of `SUBJECT => WORD...`. A later build may add subjects and words.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

#[derive(Default)]
pub struct Facts(BTreeMap<String, BTreeSet<String>>);

impl Facts {
    /// Lines of any other form are left out.
    pub fn parse(text: &str) -> Self {
        let mut facts = Self::default();
        for (subject, words) in text.lines().filter_map(|line| line.split_once(" =>")) {
            facts.add(subject, words.split_whitespace());
        }
        facts
    }

    pub fn add(&mut self, subject: &str, words: impl IntoIterator<Item: ToString>) {
        let words = words.into_iter().map(|it| it.to_string());
        self.0.entry(subject.into()).or_default().extend(words);
    }

    /// Adds each key with its type. A null shows only that its key exists.
    pub fn add_json(&mut self, subject: &str, value: &Value) {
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

    pub fn subjects(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|subject, _| keep(subject));
    }

    /// One line for each of these facts that `later` has lost.
    pub fn lost_in(&self, later: &Self) -> Vec<String> {
        let lost = |(subject, words): (&String, &BTreeSet<String>)| match later.0.get(subject) {
            None => Some(format!("{subject} is gone")),
            Some(now) if words.is_subset(now) => None,
            Some(now) => Some(format!("{subject} has lost {:?}, and has {now:?}", words - now)),
        };
        self.0.iter().filter_map(lost).collect()
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(subject, words)| {
            writeln!(f, "{subject} =>{}", words.iter().flat_map(|it| [" ", it]).collect::<String>())
        })
    }
}

#[test]
fn an_addition_passes_and_a_removal_or_another_type_does_not() {
    let of = |text: &str| {
        let mut facts = Facts::default();
        facts.add_json("reply", &serde_json::from_str(text).unwrap());
        Facts::parse(&facts.to_string())
    };
    let lost = |text| of(r#"{"a": [{"b": 1}], "c": null}"#).lost_in(&of(text));
    assert!(lost(r#"{"a": [{"b": null}, {"b": 2, "new": 3}], "c": "text"}"#).is_empty());
    assert_eq!(lost(r#"{"a": [{"b": 1}]}"#), ["reply.c is gone"]);
    assert_eq!(
        lost(r#"{"a": [{"b": 1.0}], "c": null}"#),
        [r#"reply.a[].b has lost {"integer"}, and has {"real"}"#]
    );
}
