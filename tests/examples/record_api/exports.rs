//! Maps each item to the path by which an embedder names it, whichever crate defines it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{item, list, text, variant};

#[derive(Default)]
pub(crate) struct Exports {
    /// Every `osd_net::` path.
    pub paths: BTreeSet<String>,
    by_definition: BTreeMap<String, String>,
    our_crates: BTreeSet<String>,
}

impl Exports {
    pub(crate) fn new(crates: &[Value]) -> Self {
        let name = |docs| text(&item(docs, &docs["root"])["name"]).to_owned();
        let mut exports = Self { our_crates: crates.iter().map(name).collect(), ..Self::default() };
        let docs = crates.iter().find(|it| name(it) == "osd_net").expect("osd_net.json");
        exports.add_module(docs, item(docs, &docs["root"]), "osd_net");
        exports
    }

    fn add_module(&mut self, docs: &Value, module: &Value, prefix: &str) {
        for id in list(&module["inner"]["module"]["items"]) {
            let (name, id) = match variant(&item(docs, id)["inner"]) {
                ("use", import) => {
                    assert_eq!(import["is_glob"], false, "{prefix} must name what it exports");
                    (&import["name"], &import["id"])
                }
                _ => (&item(docs, id)["name"], id),
            };
            let (path, defined) = (format!("{prefix}::{}", text(name)), definition(docs, id));
            if item(docs, id)["inner"]["module"].is_object() {
                self.add_module(docs, item(docs, id), &path);
            } else if docs["paths"][id.to_string()]["kind"] == "module" {
                assert!(!self.our_crates.contains(defined[0]), "{path} is another crate's module");
            }
            self.paths.insert(path.clone());
            self.by_definition.insert(defined.join("::"), path);
        }
    }

    /// Returns the `osd_net::` path of an item, if it has one.
    pub(crate) fn exported(&self, docs: &Value, id: &Value) -> Option<String> {
        self.by_definition.get(&definition(docs, id).join("::")).cloned()
    }

    /// Returns a public path for an item of any crate. An internal item of ours has none.
    pub(crate) fn public(&self, docs: &Value, id: &Value) -> Option<String> {
        // rustdoc gives the place of the definition, which is often a private module.
        self.exported(docs, id).or_else(|| match definition(docs, id)[..] {
            ["core" | "alloc" | "std", module, .., name] => Some(format!("std::{module}::{name}")),
            [home, .., name] if !self.our_crates.contains(home) => {
                let home = self.by_definition.get(home).map_or(home, String::as_str);
                Some(format!("{home}::{name}"))
            }
            _ => None,
        })
    }
}

fn definition<'a>(docs: &'a Value, id: &Value) -> Vec<&'a str> {
    list(&docs["paths"][id.to_string()]["path"]).iter().map(text).collect()
}
