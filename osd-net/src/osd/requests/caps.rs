//! Decides whether a client's OSD capabilities, such as `allow rw pool=images`, allow a request.

use std::str::FromStr;

use bytes::Bytes;

use super::caps_grammar;
use super::grant::{ALL, CLASS_READ, CLASS_WRITE, Context, Grant, READ, Scope, WRITE};
use crate::rados::{Operation, OsdOp};

/// What a client may do on an OSD, like Ceph's `OSDCap`. The default allows nothing.
///
/// It is parsed from Ceph's whole grammar. One grant must allow all that a request reads and writes.
#[derive(Clone, Debug, Default)]
pub(super) struct Capabilities(Vec<Grant>);

/// The error for a capability string that is not in Ceph's grammar. The whole string should then be
/// taken to allow nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot interpret {0:?} in its capabilities: correct that with `ceph auth caps`")]
pub(super) struct UnknownCapability(String);

/// What a method of an object class does to its object, which decides who may call it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassMethod {
    /// Whether it reads, which needs `class-read`.
    pub reads: bool,
    /// Whether it writes, which needs `class-write`.
    pub writes: bool,
}

/// One call of a request.
pub(super) struct Call {
    pub(super) class: Bytes,
    pub(super) method: Bytes,
    pub(super) does: ClassMethod,
}

/// The rights that a request needs.
pub(super) struct Needs {
    pub(super) rights: u8,
    pub(super) calls: Vec<Call>,
}

impl Needs {
    /// Returns `None` if the request calls a method that `describe` does not know.
    pub(super) fn of(
        request: &OsdOp,
        describe: impl Fn(&[u8], &[u8]) -> Option<ClassMethod>,
    ) -> Option<Self> {
        let ((reads, writes), mut calls) = (request.reads_and_writes(), Vec::new());
        for operation in request.calls() {
            let Operation::Call { class, method, .. } = operation else { return None };
            calls.push(Call { does: describe(&class, &method)?, class, method });
        }
        Some(Self { rights: if reads { READ } else { 0 } | if writes { WRITE } else { 0 }, calls })
    }

    pub(super) fn is_write(&self) -> bool {
        self.rights & WRITE != 0 || self.calls.iter().any(|call| call.does.writes)
    }
}

impl FromStr for Capabilities {
    type Err = UnknownCapability;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        caps_grammar::parse(text).map(Self).map_err(|rest| UnknownCapability(rest.trim().into()))
    }
}

impl Capabilities {
    /// Returns whether these capabilities give `request` all that it needs.
    pub(super) fn allow(&self, request: &OsdOp, needs: &Needs, context: Context<'_>) -> bool {
        // Several grants may each allow some of the calls.
        let fitting = || {
            self.0.iter().filter(|grant| {
                needs.rights & !grant.rights == 0 && grant.applies(request, context)
            })
        };
        fitting().next().is_some()
            && needs
                .calls
                .iter()
                .all(|call| fitting().any(|grant| allows_call(grant, call, context)))
    }

    /// Returns whether some grant is `allow *` for every object, which `ceph tell` needs.
    pub(super) fn allow_everything(&self, client: std::net::IpAddr) -> bool {
        self.0.iter().any(|it| {
            it.rights == ALL
                && it.scope == Scope::default()
                && it.network.is_none_or(|net| net.contains(&client))
        })
    }
}

fn allows_call(grant: &Grant, Call { class, method, does }: &Call, context: Context<'_>) -> bool {
    let rights =
        if does.reads { CLASS_READ } else { 0 } | if does.writes { CLASS_WRITE } else { 0 };
    let is_named = |(name, only): &(String, Option<String>)| {
        name == class && only.as_ref().is_none_or(|only| only == method)
    };
    let listed = &context.config.options.osd_class_default_list;
    grant.rights == ALL
        || grant.class.as_ref().is_some_and(is_named)
        || (rights & !grant.rights == 0 && listed.iter().any(|name| name == class || name == "*"))
}

/// Returns whether capabilities allow a request of a client on loopback. Each method of a class reads, and one
/// named `set` writes too. Returns `None` if the capabilities cannot be parsed.
#[cfg(any(test, feature = "internals"))]
fn allows(
    caps: &str,
    request: &OsdOp,
    pool: Option<&crate::rados::Pool>,
    config: &crate::Config,
) -> Option<bool> {
    let needs =
        Needs::of(request, |_, name| Some(ClassMethod { reads: true, writes: name == b"set" }))?;
    let context = Context { pool, client_ip: [127, 0, 0, 1].into(), config };
    Some(caps.parse::<Capabilities>().ok()?.allow(request, &needs, context))
}

#[cfg(feature = "internals")]
pub(crate) fn capabilities_allow_stat(caps: &str) -> Option<bool> {
    let request = OsdOp::with_operations(1, "object", [Operation::Stat]);
    allows(caps, &request, None, &crate::Config::new())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;
    use crate::rados::Pool;

    fn call(class: &'static str, method: &'static str) -> OsdOp {
        let call = Operation::Call { class: class.into(), method: method.into(), input: "".into() };
        OsdOp::with_operations(1, "object", [call])
    }

    #[test]
    fn a_call_needs_the_rights_of_its_method_and_a_class_that_is_listed() {
        for (caps, class, expected) in [
            ("allow rw", "rbd", [false, false]),
            ("allow class-read", "rbd", [true, false]),
            ("allow x", "rbd", [true, true]),
            ("allow rwx", "custom", [false, false]),
            ("allow *", "custom", [true, true]),
            ("allow class custom", "custom", [true, true]),
            ("allow class custom set", "custom", [false, true]),
            ("profile rbd-read-only", "rbd", [true, false]),
        ] {
            let allows = |method| allows(caps, &call(class, method), None, &Config::new());
            assert_eq!(["get", "set"].map(allows), expected.map(Some), "{caps}");
        }
    }

    #[test]
    fn the_operators_list_says_which_classes_x_allows() {
        let allows = |list| {
            let config = Config::new().with("osd_class_default_list", list).unwrap();
            allows("allow rwx", &call("rbd", "set"), None, &config).unwrap()
        };
        assert_eq!(["lock rbd", "lock", "", "*"].map(allows), [true, false, false, true]);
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
            ("profile read-only pool=a", true, false),
            ("allow rw namespace=sp", false, false),
            ("allow rw namespace=\"\"", false, false),
            ("allow r network 127.0.0.0/8, allow w network 192.0.2.0/24", true, false),
        ] {
            let allows = |operation| {
                let request = OsdOp::with_operations(1, "name", [operation]).in_namespace("space");
                allows(caps, &request, Some(&Pool::replicated(1, "a", 1)), &Config::new()).unwrap()
            };
            assert_eq!([Operation::Stat, Operation::Delete].map(allows), [read, write], "{caps}");
        }
    }

    #[test]
    fn two_grants_do_not_share_a_request() {
        let request = OsdOp::with_operations(1, "object", [Operation::Stat, Operation::Delete]);
        let allows = |caps| allows(caps, &request, None, &Config::new()).unwrap();
        assert_eq!(["allow r, allow w", "allow rw"].map(allows), [false, true]);
    }
}
