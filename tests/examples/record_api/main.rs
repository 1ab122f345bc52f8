//! `record_api FOLDER` prints Rust that uses every public item of `osd-net` with its full
//! signature, by its `osd_net::` path. `FOLDER` holds rustdoc's JSON for each crate of a release.
//!
//! That JSON is unstable, so only `make record-release` reads it, and the tests need only the
//! compiler. The program panics on anything that it does not understand, so that no item is left
//! out silently.

mod exports;
mod syntax;
mod uses;

use std::collections::BTreeSet;

use serde_json::Value;

use crate::exports::Exports;
use crate::syntax::Syntax;

fn main() -> anyhow::Result<()> {
    let folder = std::env::args().nth(1).ok_or(anyhow::anyhow!("usage: record_api FOLDER"))?;
    let mut crates = Vec::<Value>::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "json") {
            crates.push(serde_json::from_slice(&std::fs::read(path)?)?);
        }
    }
    let exports = Exports::new(&crates);

    let mut lines = BTreeSet::new();
    lines.extend(exports.paths.iter().map(|path| format!("use {path} as _;")));
    for docs in &crates {
        for item in docs["index"].as_object().into_iter().flat_map(|it| it.values()) {
            lines.extend(uses::of(&Syntax::new(&exports, docs), item));
        }
    }
    println!("// Written by `make record-release`. If a line does not compile, the API is broken.");
    lines.iter().for_each(|line| println!("const _: () = {{ {line} }};"));
    Ok(())
}

/// Returns the elements of an array. A null has none.
fn list(value: &Value) -> &[Value] {
    assert!(value.is_array() || value.is_null(), "{value} is no list");
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

/// Returns the name and the content of a variant of one of rustdoc's enums.
fn variant(value: &Value) -> (&str, &Value) {
    match value.as_object().and_then(|it| it.iter().next()) {
        Some((name, content)) => (name, content),
        None => (text(value), &Value::Null),
    }
}

fn item<'a>(docs: &'a Value, id: &Value) -> &'a Value {
    &docs["index"][id.to_string()]
}
