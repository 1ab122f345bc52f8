//! Refuses the options of Ceph that choose a cluster or a protocol in a way that osd-net cannot
//! follow. To ignore them, as other programs' options are, could lead to the wrong cluster.

use super::options::Options;
use super::value::Value;

/// The names of those options. They are looked for in every source.
pub(super) const NAMES: [&str; 3] = ["monmap", "mon_host_override", "ms_bind_msgr2"];

/// Accepts only a value that changes nothing. Returns `None` if the option is not in [`NAMES`].
pub(super) fn check(name: &str, value: &str, options: &Options) -> Option<Result<(), String>> {
    let (is_harmless, advice) = match name {
        "monmap" | "mon_host_override" => {
            (value.is_empty(), "it is not supported, so name the monitors in mon_host instead")
        }
        // As in Ceph, this has no effect on a client, which binds nothing.
        "ms_bind_msgr2" => (
            options.is_client() || bool::parse(value) == Ok(true),
            "osd-net always listens for msgr2, so set it to true for this daemon",
        ),
        _ => return None,
    };
    Some(if is_harmless { Ok(()) } else { Err(advice.into()) })
}
