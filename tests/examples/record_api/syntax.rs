//! Prints rustdoc's types, bounds and generics as Rust source.
//!
//! A function here returns `None` if its input names an internal item, which no embedder can write.

use serde_json::Value;

use crate::exports::Exports;
use crate::{list, text, variant};

#[derive(Clone)]
pub(crate) struct Syntax<'a> {
    pub exports: &'a Exports,
    pub docs: &'a Value,
    /// What `Self` stands for.
    pub this: String,
    /// What an elided lifetime stands for.
    pub elided: &'a str,
    /// Bounds that are added to each type that the caller chooses.
    pub more_bounds: &'a [&'a str],
}

/// Generic parameters, and what they must satisfy.
#[derive(Clone, Default)]
pub(crate) struct Generics {
    pub lifetimes: Vec<String>,
    pub types: Vec<String>,
    pub constants: Vec<String>,
    pub predicates: Vec<String>,
}

impl Generics {
    pub(crate) fn and(&self, other: &Self) -> Self {
        Self {
            lifetimes: [&self.lifetimes[..], &other.lifetimes].concat(),
            types: [&self.types[..], &other.types].concat(),
            constants: [&self.constants[..], &other.constants].concat(),
            predicates: [&self.predicates[..], &other.predicates].concat(),
        }
    }

    pub(crate) fn parameters(&self) -> String {
        enclose("<", &[&self.lifetimes[..], &self.types, &self.constants].concat(), ">")
    }

    pub(crate) fn clause(&self) -> String {
        enclose(" where ", &self.predicates, "")
    }
}

/// Joins `parts` with commas, between `start` and `end`. An empty list gives an empty string.
pub(crate) fn enclose(start: &str, parts: &[String], end: &str) -> String {
    if parts.is_empty() { String::new() } else { format!("{start}{}{end}", parts.join(", ")) }
}

fn each(values: &Value, show: impl Fn(&Value) -> Option<String>) -> Option<Vec<String>> {
    list(values).iter().map(show).collect()
}

impl<'a> Syntax<'a> {
    pub(crate) fn new(exports: &'a Exports, docs: &'a Value) -> Self {
        Self { exports, docs, this: "Self".into(), elided: "'_", more_bounds: &[] }
    }

    pub(crate) fn of_type(&self, ty: &Value) -> Option<String> {
        Some(match variant(ty) {
            ("generic", name) if name == "Self" => self.this.clone(),
            ("primitive", name) if name == "never" => "!".into(),
            ("generic" | "primitive", name) => text(name).into(),
            ("resolved_path", path) => self.path(path, Vec::new())?,
            ("tuple", parts) => {
                format!("({})", each(parts, |it| Some(self.of_type(it)? + ","))?.join(" "))
            }
            ("slice", part) => format!("[{}]", self.of_type(part)?),
            ("array", it) => format!("[{}; {}]", self.of_type(&it["type"])?, text(&it["len"])),
            ("borrowed_ref", it) => {
                let mutable = if it["is_mutable"] == true { "mut " } else { "" };
                let lifetime = self.lifetime(&it["lifetime"]) + " ";
                format!("&{}{mutable}{}", lifetime.replace("'_ ", ""), self.of_type(&it["type"])?)
            }
            ("impl_trait", bounds) => {
                format!("(impl {})", self.bounds_of_caller_type(bounds)?.join(" + "))
            }
            ("dyn_trait", it) => {
                let mut bounds = each(&it["traits"], |it| self.trait_bound(it))?;
                bounds.extend(it["lifetime"].as_str().map(Into::into));
                format!("(dyn {})", bounds.join(" + "))
            }
            ("qualified_path", it) => {
                let (owner, name) = (self.of_type(&it["self_type"])?, text(&it["name"]));
                format!("<{owner} as {}>::{name}", self.path(&it["trait"], Vec::new())?)
            }
            _ => unimplemented!("the type {ty}"),
        })
    }

    /// Prints a path with its generic arguments. `more` is appended to those arguments.
    pub(crate) fn path(&self, path: &Value, more: Vec<String>) -> Option<String> {
        let name = self.exports.public(self.docs, &path["id"])?;
        if let call @ Value::Object(_) = &path["args"]["parenthesized"] {
            let inner = Self { elided: "'_", ..self.clone() };
            let inputs = each(&call["inputs"], |it| inner.of_type(it))?.join(", ");
            return Some(format!("{name}({inputs}) -> {}", inner.output(&call["output"])?));
        }
        let angled = &path["args"]["angle_bracketed"];
        let arguments = each(&angled["args"], |it| match variant(it) {
            ("lifetime", name) => Some(self.lifetime(name)),
            ("type", ty) => self.of_type(ty),
            _ => unimplemented!("the argument {it}"),
        })?;
        let constraints = each(&angled["constraints"], |it| {
            let name = text(&it["name"]);
            Some(match variant(&it["binding"]) {
                ("equality", term) => format!("{name} = {}", self.of_type(&term["type"])?),
                (_, bounds) => format!("{name}: {}", self.bounds(bounds)?.join(" + ")),
            })
        })?;
        Some(name + &enclose("<", &[arguments, constraints, more].concat(), ">"))
    }

    pub(crate) fn output(&self, ty: &Value) -> Option<String> {
        if ty.is_null() { Some("()".into()) } else { self.of_type(ty) }
    }

    pub(crate) fn generics(&self, generics: &Value) -> Option<Generics> {
        let mut all = Generics::default();
        for parameter in list(&generics["params"]) {
            let name = text(&parameter["name"]).to_owned();
            let bounds = match variant(&parameter["kind"]) {
                ("lifetime", it) => {
                    all.lifetimes.push(name.clone());
                    each(&it["outlives"], |it| Some(text(it).into()))?
                }
                // This is an `impl Trait`, which stays among the arguments.
                ("type", it) if it["is_synthetic"] == true => continue,
                ("type", it) => {
                    all.types.push(name.clone());
                    self.bounds_of_caller_type(&it["bounds"])?
                }
                (_, it) => {
                    all.constants.push(format!("const {name}: {}", self.of_type(&it["type"])?));
                    continue;
                }
            };
            all.predicates.extend(bounds.iter().map(|bound| format!("{name}: {bound}")));
        }
        all.predicates.extend(each(&generics["where_predicates"], |it| {
            let (subject, bounds) = match variant(it) {
                ("bound_predicate", it) => {
                    (self.of_type(&it["type"])?, self.bounds(&it["bounds"])?)
                }
                ("lifetime_predicate", it) => (
                    text(&it["lifetime"]).into(),
                    each(&it["outlives"], |it| Some(text(it).into()))?,
                ),
                _ => unimplemented!("the predicate {it}"),
            };
            Some(format!("{subject}: {}", bounds.join(" + ")))
        })?);
        Some(all)
    }

    pub(crate) fn bound(&self, bound: &Value) -> Option<String> {
        match variant(bound) {
            ("trait_bound", it) => self.trait_bound(it),
            ("outlives", name) => Some(self.lifetime(name)),
            ("use", captured) => {
                let names = each(captured, |it| Some(self.lifetime(variant(it).1)))?;
                Some(format!("use<{}>", names.join(", ")))
            }
            _ => unimplemented!("the bound {bound}"),
        }
    }

    fn bounds(&self, bounds: &Value) -> Option<Vec<String>> {
        each(bounds, |it| self.bound(it))
    }

    fn bounds_of_caller_type(&self, bounds: &Value) -> Option<Vec<String>> {
        let more = self.more_bounds.iter().map(ToString::to_string);
        Some(self.bounds(bounds)?.into_iter().chain(more).collect())
    }

    fn trait_bound(&self, bound: &Value) -> Option<String> {
        let lifetimes = each(&bound["generic_params"], |it| Some(text(&it["name"]).into()))?;
        let maybe = if bound["modifier"] == "maybe" { "?" } else { "" };
        Some(enclose("for<", &lifetimes, "> ") + maybe + &self.path(&bound["trait"], Vec::new())?)
    }

    fn lifetime(&self, name: &Value) -> String {
        name.as_str().filter(|it| *it != "'_").unwrap_or(self.elided).into()
    }
}
