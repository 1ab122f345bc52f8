//! One clause of a client's capabilities, like Ceph's `OSDCapGrant`, and Ceph's profiles.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::process::config::Config;
use crate::rados::{OsdOp, Pool};

// These are the rights.
pub(super) const READ: u8 = 1 << 1;
pub(super) const WRITE: u8 = 1 << 2;
pub(super) const CLASS_READ: u8 = 1 << 3;
pub(super) const CLASS_WRITE: u8 = 1 << 4;
/// This is `*`, which also allows the classes that `x` does not.
pub(super) const ALL: u8 = u8::MAX;

#[derive(Clone, Debug, Default)]
pub(super) struct Grant {
    pub(super) rights: u8,
    /// A class that may be called, and its one method if not all may.
    pub(super) class: Option<(String, Option<String>)>,
    pub(super) scope: Scope,
    pub(super) network: Option<IpNet>,
}

/// The objects that a grant covers. A restriction that is `None` matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Scope {
    pub(super) pool: Option<String>,
    /// This may end with `*`.
    pub(super) namespace: Option<String>,
    pub(super) object_prefix: Option<String>,
    /// An application of the pool, with a key and a value that may each be `*`.
    pub(super) tag: Option<[String; 3]>,
}

/// What a grant may depend on, besides the request.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    /// A standalone OSD has no pools, so no grant that names a pool or a tag applies there.
    pub(super) pool: Option<&'a Pool>,
    pub(super) client_ip: IpAddr,
    pub(super) config: &'a Config,
}

impl Grant {
    pub(super) fn applies(&self, request: &OsdOp, context: Context<'_>) -> bool {
        let Scope { pool, namespace, object_prefix, tag } = &self.scope;
        let namespace_matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => request.namespace().starts_with(prefix.as_bytes()),
            None => request.namespace() == pattern.as_bytes(),
        };
        let object =
            if request.locator_key().is_empty() { request.object() } else { request.locator_key() };
        pool.as_ref().is_none_or(|name| context.pool.is_some_and(|pool| pool.name == *name))
            && namespace.as_ref().is_none_or(namespace_matches)
            && object_prefix.as_ref().is_none_or(|prefix| object.starts_with(prefix.as_bytes()))
            && tag.as_ref().is_none_or(|tag| context.pool.is_some_and(|pool| has_tag(pool, tag)))
            && self.network.is_none_or(|network| network.contains(&context.client_ip))
    }
}

fn has_tag(pool: &Pool, [application, key, value]: &[String; 3]) -> bool {
    let matches = |pattern: &String, found| pattern == "*" || pattern == found;
    pool.applications.get(application).is_some_and(|tags| {
        (key == "*" && value == "*")
            || tags.iter().any(|tag| matches(key, tag.0) && matches(value, tag.1))
    })
}

/// Returns the grants of a profile. An unknown one has none.
pub(super) fn profile(name: &str, scope: Scope) -> Vec<Grant> {
    let with_rights = |rights, scope| Grant { rights, scope, ..Grant::default() };
    let with_method = |method: &str, scope| Grant {
        class: Some(("rbd".into(), Some(method.into()))),
        scope,
        ..Grant::default()
    };
    let with_prefix = |prefix: &str, scope| Scope { object_prefix: Some(prefix.into()), ..scope };
    // The settings of a pool's images lie in its default namespace.
    let default_namespace = Scope { namespace: Some(String::new()), ..scope.clone() };
    let settings = with_method("metadata_list", with_prefix("rbd_info", default_namespace));
    match name {
        "read-only" => vec![with_rights(READ, scope)],
        "read-write" => vec![with_rights(READ | WRITE, scope)],
        "rbd" => vec![
            with_rights(READ, with_prefix("rbd_info", Scope::default())),
            with_rights(CLASS_READ, with_prefix("rbd_children", Scope::default())),
            with_rights(CLASS_READ, with_prefix("rbd_mirroring", Scope::default())),
            settings,
            with_rights(READ | WRITE | CLASS_READ | CLASS_WRITE, scope),
        ],
        "rbd-read-only" => vec![
            settings,
            with_method("child_attach", with_prefix("rbd_header.", scope.clone())),
            with_method("child_detach", with_prefix("rbd_header.", scope.clone())),
            with_rights(READ | CLASS_READ, scope),
        ],
        _ => Vec::new(),
    }
}
