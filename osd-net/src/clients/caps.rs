//! Parses and evaluates a client's OSD capabilities, such as `allow rw pool=images`.

use std::str::FromStr;

use crate::messages::{Op, OsdOp};

/// What a client may do on an OSD, like Ceph's `OSDCap`. The default allows nothing.
///
/// It is parsed from a list of grants. A grant is `allow` with `r`, `w`, `x` or `*`, and any of
/// `pool`, `namespace` and `object_prefix`. An operation is allowed if any one grant allows it.
#[derive(Clone, Debug, Default)]
pub struct Capabilities(Vec<Grant>);

/// One `allow` clause, like Ceph's `OSDCapGrant`. A restriction that is `None` matches everything.
#[derive(Clone, Debug, Default)]
struct Grant {
    read: bool,
    write: bool,
    execute: bool,
    /// Whether the rights are `*` or `all`, which is more than `rwx`.
    all: bool,
    pool: Option<String>,
    namespace: Option<String>,
    object_prefix: Option<String>,
}

/// The error for a capability string with a grant that this crate cannot interpret, such as
/// `profile rbd`. The whole string should then be taken to allow nothing.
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
        let restriction = match word {
            "pool" => &mut grant.pool,
            "namespace" => &mut grant.namespace,
            "object_prefix" => &mut grant.object_prefix,
            // We cannot tell which methods of an object class write, so these rights allow nothing.
            "class-read" | "class-write" => continue,
            _ if matches!(word, "*" | "all") || word.chars().all(|c| "rwx".contains(c)) => {
                grant.all |= matches!(word, "*" | "all");
                grant.read |= grant.all || word.contains('r');
                grant.write |= grant.all || word.contains('w');
                grant.execute |= grant.all || word.contains('x');
                continue;
            }
            _ => return Err(unknown()),
        };
        let value = words.next().ok_or_else(unknown)?;
        let quoted = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
        let value = quoted('"').or(quoted('\'')).unwrap_or(value);
        if value.contains(['"', '\'']) || restriction.replace(value.to_owned()).is_some() {
            return Err(unknown());
        }
    }
    Ok(grant)
}

impl Capabilities {
    /// Returns whether every operation of `request` is allowed. A call of an object class needs
    /// `rwx`.
    ///
    /// `pool` is the name of the request's pool. If it is `None`, no grant that names a pool
    /// applies.
    pub fn allow(&self, request: &OsdOp, pool: Option<&str>) -> bool {
        request
            .ops()
            .iter()
            .all(|op| self.0.iter().any(|grant| grant.matches(request, pool) && grant.allows(op)))
    }

    /// Returns whether some grant is `allow *` without a restriction, which `ceph tell` needs.
    pub(crate) fn allow_everything(&self) -> bool {
        self.0.iter().any(|it| {
            it.all && [&it.pool, &it.namespace, &it.object_prefix].iter().all(|it| it.is_none())
        })
    }
}

impl Grant {
    /// Returns whether the request's object lies within the grant's restrictions.
    fn matches(&self, request: &OsdOp, pool: Option<&str>) -> bool {
        let object_matches = |prefix: &str| request.object().starts_with(prefix.as_bytes());
        let namespace_matches = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => request.namespace().starts_with(prefix.as_bytes()),
            None => request.namespace() == pattern.as_bytes(),
        };
        self.pool.as_deref().is_none_or(|name| Some(name) == pool)
            && self.object_prefix.as_deref().is_none_or(object_matches)
            && self.namespace.as_deref().is_none_or(namespace_matches)
    }

    fn allows(&self, op: &Op) -> bool {
        if op.is_call() {
            self.read && self.write && self.execute
        } else if op.is_write() {
            self.write
        } else {
            self.read
        }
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
    fn unsupported_or_malformed_grants_are_refused() {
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
