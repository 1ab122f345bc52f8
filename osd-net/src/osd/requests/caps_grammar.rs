//! Parses the grammar of Ceph's OSD capabilities.
//!
//! ```text
//! grant   = "allow" rights scope [network] | "allow" scope rights [network]
//!         | "profile" NAME [pool] [namespace] [network]
//! rights  = "*" | "all" | [r][w][x] ["class-read"] ["class-write"] | "class" NAME [METHOD]
//! scope   = [namespace] "tag" APPLICATION KEY=VALUE | [pool] [namespace] ["object_prefix" PREFIX]
//! ```
//!
//! Commas or semicolons separate the grants. As in Ceph, the first form that matches is taken.

use super::grant::{ALL, CLASS_READ, CLASS_WRITE, Grant, READ, Scope, WRITE, profile};

/// Returns the grants, or the text from which on it cannot be read.
pub(super) fn parse(text: &str) -> Result<Vec<Grant>, &str> {
    let (mut input, mut grants) = (Input(text.trim()), Vec::new());
    while !input.0.is_empty() {
        let rest = input.0;
        input.0 = rest.trim_start_matches([' ', '\t']);
        grants.extend(input.grant().ok_or(rest)?);
        input.0 = input.0.trim_start_matches([' ', '\t']);
        if !input.0.is_empty() {
            input.0 = input.0.strip_prefix([',', ';']).ok_or(rest)?;
        }
    }
    Ok(grants)
}

#[derive(Clone, Copy)]
struct Input<'a>(&'a str);

impl Input<'_> {
    /// Runs `read`, and takes back what that has consumed if it fails.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut rest = *self;
        read(&mut rest).inspect(|_| *self = rest)
    }

    fn literal(&mut self, text: &str) -> Option<()> {
        self.0.strip_prefix(text).map(|rest| self.0 = rest)
    }

    fn run_of(&mut self, is_part: impl Fn(char) -> bool) -> Option<String> {
        let (run, rest) = self.0.split_at(self.0.find(|c| !is_part(c)).unwrap_or(self.0.len()));
        self.0 = rest;
        (!run.is_empty()).then(|| run.into())
    }

    fn spaces(&mut self) -> Option<&mut Self> {
        self.run_of(|c| c.is_ascii_whitespace())?;
        Some(self)
    }

    fn keyword(&mut self, word: &str) -> Option<()> {
        self.attempt(|it| it.spaces()?.literal(word))
    }

    /// Reads a word, or text in quotes, which may be empty.
    fn text(&mut self) -> Option<String> {
        let Some(quote) = self.0.chars().next().filter(|c| matches!(c, '"' | '\'')) else {
            return self.run_of(|c| c.is_ascii_alphanumeric() || "_./-".contains(c));
        };
        let text;
        (text, self.0) = self.0[1..].split_once(quote)?;
        Some(text.into())
    }

    fn name(&mut self) -> Option<String> {
        self.attempt(|it| it.text().filter(|name| !name.is_empty()))
    }

    fn name_or_wildcard(&mut self) -> Option<String> {
        self.literal("*")
            .or_else(|| self.literal("all"))
            .map(|()| "*".into())
            .or_else(|| self.name())
    }

    fn equals_or_spaces(&mut self) -> Option<&mut Self> {
        if self.literal("=").is_some() { Some(self) } else { self.spaces() }
    }

    fn grant(&mut self) -> Option<Vec<Grant>> {
        let mut grants = if self.literal("profile").is_some() {
            let name = self.equals_or_spaces()?.name()?;
            profile(
                &name,
                Scope { pool: self.pool(), namespace: self.namespace(), ..Scope::default() },
            )
        } else {
            self.literal("allow")?;
            let (grant, scope) = match self.rights() {
                Some(grant) => (grant, self.scope()),
                None => Some(self.scope()).and_then(|scope| Some((self.rights()?, scope)))?,
            };
            vec![Grant { scope, ..grant }]
        };
        let network = self.attempt(|it| {
            it.keyword("network")?;
            it.spaces()?.run_of(|c| c.is_ascii_hexdigit() || "/.:[]".contains(c))
        });
        if let Some(network) = network {
            // A network that cannot be read has no clients.
            let Ok(network) = network.replace(['[', ']'], "").parse() else {
                return Some(Vec::new());
            };
            grants.iter_mut().for_each(|grant| grant.network = Some(network));
        }
        Some(grants)
    }

    fn rights(&mut self) -> Option<Grant> {
        let letters = |it: &mut Self| {
            it.spaces()?;
            let letters = [("r", READ), ("w", WRITE), ("x", CLASS_READ | CLASS_WRITE)];
            Some(
                letters
                    .into_iter()
                    .filter(|(letter, _)| it.literal(letter).is_some())
                    .map(|(_, bits)| bits)
                    .sum(),
            )
            .filter(|bits| *bits != 0)
        };
        let mut rights = self.keyword("*").or_else(|| self.keyword("all")).map_or(0, |()| ALL);
        if rights == 0 {
            rights = self.attempt(letters).unwrap_or(0);
            rights |= self.keyword("class-read").map_or(0, |()| CLASS_READ);
            rights |= self.keyword("class-write").map_or(0, |()| CLASS_WRITE);
        }
        if rights != 0 {
            return Some(Grant { rights, ..Grant::default() });
        }
        let class = self.attempt(|it| it.keyword("class").and_then(|()| it.spaces()?.name()))?;
        let method = self.attempt(|it| it.spaces()?.name());
        Some(Grant { class: Some((class, method)), ..Grant::default() })
    }

    fn scope(&mut self) -> Scope {
        let tagged = self.attempt(|it| {
            Some(Scope { namespace: it.namespace(), tag: Some(it.tag()?), ..Scope::default() })
        });
        tagged.unwrap_or_else(|| Scope {
            pool: self.pool(),
            namespace: self.namespace(),
            object_prefix: self
                .attempt(|it| it.keyword("object_prefix").and_then(|()| it.spaces()?.name())),
            tag: None,
        })
    }

    fn pool(&mut self) -> Option<String> {
        self.attempt(|it| it.keyword("pool").and_then(|()| it.equals_or_spaces()?.name()))
    }

    fn namespace(&mut self) -> Option<String> {
        self.attempt(|it| {
            it.keyword("namespace")?;
            Some(it.equals_or_spaces()?.text()? + it.literal("*").map_or("", |()| "*"))
        })
    }

    fn tag(&mut self) -> Option<[String; 3]> {
        self.keyword("tag")?;
        let (application, key) = (self.spaces()?.name()?, self.spaces()?.name_or_wildcard()?);
        self.0 = self.0.trim_start().strip_prefix('=')?.trim_start();
        Some([application, key, self.name_or_wildcard()?])
    }
}
