//! The types that an option can have, and how each is written.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use osd_net_msgr::auth::{AuthName, Methods};
use osd_net_msgr::wire::compression::Algorithm;

use crate::{EntityAddr, EntityType, Mode};

/// Parsing gives advice on failure. What `show` gives parses to the same value.
pub(super) trait Value: Sized {
    /// What stands for a value in `--help`.
    const PLACEHOLDER: &'static str;

    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

/// Reads a size such as `4096`, `4K` or `4MiB`. As in Ceph, every unit is a power of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start().to_ascii_uppercase();
    let prefix = unit.strip_suffix('B').unwrap_or(&unit);
    let prefix = prefix.strip_suffix('I').filter(|rest| !rest.is_empty()).unwrap_or(prefix);
    let power = ["", "K", "M", "G", "T", "P", "E"].iter().position(|known| *known == prefix)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// A number that may end in one of these units.
fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let split = units.iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, *scale)));
    let (number, scale) = split.unwrap_or((text, 1.0));
    Some(number.parse::<f64>().ok()? * scale)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Number<const MIN: u64, const MAX: u64>(pub u64);

impl<const MIN: u64, const MAX: u64> Value for Number<MIN, MAX> {
    const PLACEHOLDER: &'static str = "N";

    fn parse(text: &str) -> Result<Self, String> {
        let with_unit = || {
            scaled(text, &[("K", 1e3), ("M", 1e6), ("G", 1e9)])
                .filter(|it| *it >= 0.0 && it.fract() == 0.0)
        };
        let number = text.parse().ok().or_else(|| Some(with_unit()? as u64));
        let number = number.filter(|number| (MIN..=MAX).contains(number));
        number.map(Self).ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size<const MIN: u64, const MAX: u64>(pub u64);

impl<const MIN: u64, const MAX: u64> Value for Size<MIN, MAX> {
    const PLACEHOLDER: &'static str = "SIZE";

    fn parse(text: &str) -> Result<Self, String> {
        let size = parse_size(text).filter(|size| (MIN..=MAX).contains(size));
        size.map(Self)
            .ok_or_else(|| format!("expected a size such as 64K, from {MIN} to {MAX} bytes"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

impl Value for Duration {
    const PLACEHOLDER: &'static str = "SECONDS";

    fn parse(text: &str) -> Result<Self, String> {
        let seconds = scaled(text, &[("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)]);
        let seconds = seconds.filter(|seconds| (0.001..=1e8).contains(seconds));
        seconds.map(Self::from_secs_f64).ok_or_else(|| "expected seconds, from 0.001 to 1e8".into())
    }

    fn show(&self) -> String {
        self.as_secs_f64().to_string()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Probability(pub f64);

impl Value for Probability {
    const PLACEHOLDER: &'static str = "P";

    fn parse(text: &str) -> Result<Self, String> {
        let chance = text.parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
        chance.map(Self).ok_or_else(|| "expected a number from 0 to 1".into())
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

impl Value for bool {
    const PLACEHOLDER: &'static str = "BOOL";

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            other => {
                other.parse().map(|n: i64| n != 0).map_err(|_| "expected true or false".into())
            }
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// Empty text stands for no value.
impl<T: Value> Value for Option<T> {
    const PLACEHOLDER: &'static str = T::PLACEHOLDER;

    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Ok(None) } else { T::parse(text).map(Some) }
    }

    fn show(&self) -> String {
        self.as_ref().map(T::show).unwrap_or_default()
    }
}

impl<T: Value> Value for Vec<T> {
    const PLACEHOLDER: &'static str = "LIST";

    fn parse(text: &str) -> Result<Self, String> {
        text.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty()).map(T::parse).collect()
    }

    fn show(&self) -> String {
        self.iter().map(T::show).collect::<Vec<_>>().join(",")
    }
}

/// A CPU's number.
impl Value for usize {
    const PLACEHOLDER: &'static str = "CPU";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| "expected CPU numbers, such as 0,2,4".into())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// For the types whose own text is their value's.
macro_rules! written_as_shown {
    ($($type:ty = $placeholder:literal),+) => {$(
        impl Value for $type {
            const PLACEHOLDER: &'static str = $placeholder;

            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|error| format!("{error}"))
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )+};
}

written_as_shown!(EntityType = "TYPE", AuthName = "NAME", String = "TEXT");

impl Value for Mode {
    const PLACEHOLDER: &'static str = "MODE";

    fn parse(text: &str) -> Result<Self, String> {
        [Self::Crc, Self::Secure]
            .into_iter()
            .find(|it| it.show() == text)
            .ok_or_else(|| "expected crc, secure or both".into())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for Algorithm {
    const PLACEHOLDER: &'static str = "ALGORITHM";

    fn parse(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|(_, name)| *name == text);
        found.map(|(it, _)| it).ok_or_else(|| "expected some of snappy, zlib, zstd and lz4".into())
    }

    fn show(&self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Value for Methods {
    const PLACEHOLDER: &'static str = "cephx|none";

    /// A slip here must not turn authentication off.
    fn parse(text: &str) -> Result<Self, String> {
        let names = Vec::<String>::parse(text)?;
        let count = |wanted| names.iter().filter(|name| *name == wanted).count();
        let is_sound = !names.is_empty() && count("cephx") + count("none") == names.len();
        is_sound
            .then(|| Self { cephx: count("cephx") > 0, none: count("none") > 0 })
            .ok_or_else(|| "expected cephx, none or both".into())
    }

    fn show(&self) -> String {
        [self.cephx.then_some("cephx"), self.none.then_some("none")]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(",")
    }
}

/// A time for which 0 means no limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience(pub Duration);

impl Value for Patience {
    const PLACEHOLDER: &'static str = Duration::PLACEHOLDER;

    fn parse(text: &str) -> Result<Self, String> {
        Duration::parse(if text.parse() == Ok(0.0) { "1e8" } else { text }).map(Self)
    }

    fn show(&self) -> String {
        self.0.show()
    }
}

/// Ceph's word for whether compression is on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forced(pub bool);

impl Value for Forced {
    const PLACEHOLDER: &'static str = "none|force";

    fn parse(text: &str) -> Result<Self, String> {
        matches!(text, "none" | "force")
            .then(|| Self(text == "force"))
            .ok_or_else(|| "expected none or force".into())
    }

    fn show(&self) -> String {
        if self.0 { "force" } else { "none" }.into()
    }
}

/// Beyond `IP:PORT`, a ceph.conf may have a bare IP, or a list with an address for each protocol.
impl Value for EntityAddr {
    const PLACEHOLDER: &'static str = "ADDR";

    fn parse(text: &str) -> Result<Self, String> {
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let listed =
            list.and_then(|list| list.split(',').map(str::trim).find(|it| it.starts_with("v2:")));
        let text = listed.unwrap_or(text);
        match text.trim_start_matches("v2:").trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Ok(SocketAddr::new(ip, 0).into()),
            Err(_) => text.parse().map_err(|error| format!("{error}")),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StackType {
    Posix,
    Rdma,
}

impl Value for StackType {
    const PLACEHOLDER: &'static str = "STACK";

    fn parse(text: &str) -> Result<Self, String> {
        match text {
            "async" | "async+posix" => Ok(Self::Posix),
            "async+rdma" => Ok(Self::Rdma),
            _ => Err("expected async+posix or async+rdma".into()),
        }
    }

    fn show(&self) -> String {
        if *self == Self::Posix { "async+posix" } else { "async+rdma" }.into()
    }
}

/// Ceph writes a log level as `1/5`, of which the second is for its in-memory log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogLevel(pub u8);

impl Value for LogLevel {
    const PLACEHOLDER: &'static str = "LEVEL";

    fn parse(text: &str) -> Result<Self, String> {
        let level = text.split_once('/').map_or(text, |(first, _)| first);
        level.trim().parse().map(Self).map_err(|_| "expected a level such as 1 or 1/5".into())
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_every_usual_unit_and_nothing_else() {
        for text in ["4096", "4K", "4k", "4KB", "4KiB", "4Ki", "4 KiB", "4096B"] {
            assert_eq!(parse_size(text), Some(4096), "{text}");
        }
        for text in ["", "K", "-4", "4.5K", "4X", "4iB", "4KK", "99E", "4é"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn addresses_take_the_forms_of_a_ceph_conf() {
        for (text, shown) in [
            ("192.0.2.1", "v2:192.0.2.1:0"),
            ("[::1]", "v2:[::1]:0"),
            ("[::1]:7", "v2:[::1]:7"),
            ("[v1:192.0.2.1:6789/0,v2:192.0.2.1:3300/0]", "v2:192.0.2.1:3300"),
        ] {
            assert_eq!(<EntityAddr as Value>::parse(text).unwrap().show(), shown);
        }
    }
}
