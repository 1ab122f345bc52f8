//! A client's capabilities with OSDs, such as `allow rw pool=images`.

use std::str::FromStr;

use super::{Op, OsdOp};

/// What a client may do. Its grants add up.
#[derive(Clone, Debug, Default)]
pub struct Capabilities(Vec<Grant>);

#[derive(Clone, Debug, Default)]
struct Grant {
    read: bool,
    write: bool,
    execute: bool,
    pool: Option<String>,
    namespace: Option<String>,
    object_prefix: Option<String>,
}

/// A capability string has something that this module cannot interpret, and so grants nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "cannot interpret {0:?} in its capabilities: use `allow` with r, w, x or *, and pool, namespace or object_prefix"
)]
pub struct UnknownCapability(String);

impl FromStr for Capabilities {
    type Err = UnknownCapability;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let grants = text.split([',', ';']).filter(|grant| !grant.trim().is_empty());
        grants.map(parse_grant).collect::<Result<_, _>>().map(Self)
    }
}

fn parse_grant(text: &str) -> Result<Grant, UnknownCapability> {
    let unknown = || UnknownCapability(text.trim().to_owned());
    let mut words =
        text.split(|c: char| c.is_whitespace() || c == '=').filter(|word| !word.is_empty());
    words.next().filter(|first| *first == "allow").ok_or_else(unknown)?;
    let mut grant = Grant::default();
    while let Some(word) = words.next() {
        let target = match word {
            "pool" => &mut grant.pool,
            "namespace" => &mut grant.namespace,
            "object_prefix" => &mut grant.object_prefix,
            // We cannot tell a class's reading methods from its writing ones, so these allow none.
            "class-read" | "class-write" => continue,
            _ if matches!(word, "*" | "all") || word.chars().all(|c| "rwx".contains(c)) => {
                grant.read |= word == "all" || word.contains(['r', '*']);
                grant.write |= word == "all" || word.contains(['w', '*']);
                grant.execute |= word == "all" || word.contains(['x', '*']);
                continue;
            }
            _ => return Err(unknown()),
        };
        let value = words.next().ok_or_else(unknown)?;
        let quoted = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
        let value = quoted('"').or(quoted('\'')).unwrap_or(value);
        if value.contains(['"', '\'']) || target.replace(value.to_owned()).is_some() {
            return Err(unknown());
        }
    }
    Ok(grant)
}

impl Capabilities {
    /// Whether they allow all of a request, whose pool has this name.
    /// A call of an object class needs `rwx`.
    pub fn allow(&self, request: &OsdOp, pool: Option<&str>) -> bool {
        let covers = |grant: &&Grant| {
            grant.pool.as_deref().is_none_or(|name| Some(name) == pool)
                && grant
                    .object_prefix
                    .as_ref()
                    .is_none_or(|it| request.object().starts_with(it.as_bytes()))
                && grant.namespace.as_ref().is_none_or(|it| match it.strip_suffix('*') {
                    Some(start) => request.namespace().starts_with(start.as_bytes()),
                    None => request.namespace() == it.as_bytes(),
                })
        };
        let allowed = |op: &Op| {
            self.0.iter().filter(covers).any(|it| match op {
                _ if op.is_call() => it.read && it.write && it.execute,
                _ if op.is_write() => it.write,
                _ => it.read,
            })
        };
        request.ops().iter().all(allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_of_a_class_needs_every_right() {
        let call = OsdOp::new(
            1,
            "object",
            Op::Other { code: 0x1401, arguments: [0; 28], data: "".into() },
        );
        let allows = |caps: &str| caps.parse::<Capabilities>().unwrap().allow(&call, None);
        assert_eq!(
            ["allow rx", "allow rw", "allow rwx", "allow *"].map(allows),
            [false, false, true, true]
        );
    }

    #[test]
    fn each_grant_allows_what_it_says_and_no_more() {
        for (caps, read, write) in [
            ("", false, false),
            ("allow *", true, true),
            ("allow r", true, false),
            ("allow r pool=a; allow w pool 'a'", true, true),
            ("allow pool b rwx, allow class-read", false, false),
            ("allow rw namespace=sp* object_prefix na", true, true),
            ("allow rw namespace=sp", false, false),
            ("allow rw namespace=\"\"", false, false),
        ] {
            let allows = |op| {
                caps.parse::<Capabilities>()
                    .unwrap()
                    .allow(&OsdOp::new(1, "name", op).in_namespace("space"), Some("a"))
            };
            assert_eq!((allows(Op::Stat), allows(Op::Delete)), (read, write), "{caps}");
        }
    }

    #[test]
    fn what_cannot_be_interpreted_is_refused() {
        for caps in [
            "profile rbd",
            "allow rw tag cephfs data=a",
            "allow r network 10.0.0.0/8",
            "allow r pool",
            "allow r pool='a b'",
        ] {
            assert!(caps.parse::<Capabilities>().is_err(), "{caps}");
        }
    }
}
