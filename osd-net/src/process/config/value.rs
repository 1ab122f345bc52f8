//! The types that an option can have, and how each one is parsed and shown.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use osd_net_msgr::auth::{AuthMethods, AuthName, Key};
use osd_net_msgr::wire::compression::Algorithm;

use crate::{EntityAddr, EntityType, Mode};

/// A type that an option can have.
pub(super) trait Value: Sized {
    /// The word that stands for a value in `--help`.
    const PLACEHOLDER: &'static str;

    /// Parses a value. The error tells the operator what was expected.
    fn parse(text: &str) -> Result<Self, String>;

    /// Formats the value so that `parse` reads it back unchanged.
    fn show(&self) -> String;
}

/// Parses a size such as `4096`, `4K` or `4MiB`. As in Ceph, every unit is a power of 1024.
///
/// Returns `None` if the text is not a size, or if the size does not fit in a `u64`.
pub fn parse_size(text: &str) -> Option<u64> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start().to_ascii_uppercase();
    let prefix = unit.strip_suffix('B').unwrap_or(&unit);
    let prefix = prefix.strip_suffix('I').filter(|rest| !rest.is_empty()).unwrap_or(prefix);
    let power = ["", "K", "M", "G", "T", "P", "E"].iter().position(|known| *known == prefix)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// Parses a number that may end in one of `units`, and multiplies it by the scale of that unit.
fn parse_scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let split = units.iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, *scale)));
    let (number, scale) = split.unwrap_or((text, 1.0));
    Some(number.parse::<f64>().ok()? * scale)
}

/// A count from `MIN` to `MAX`. As in Ceph, its units are powers of 1000.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Number<const MIN: u64, const MAX: u64>(pub(crate) u64);

impl<const MIN: u64, const MAX: u64> Value for Number<MIN, MAX> {
    const PLACEHOLDER: &'static str = "N";

    fn parse(text: &str) -> Result<Self, String> {
        let with_unit = || {
            parse_scaled(text, &[("K", 1e3), ("M", 1e6), ("G", 1e9)])
                .filter(|number| *number >= 0.0 && number.fract() == 0.0)
        };
        let number = text.parse().ok().or_else(|| Some(with_unit()? as u64));
        let number = number.filter(|number| (MIN..=MAX).contains(number));
        number.map(Self).ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// A number of bytes from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size<const MIN: u64, const MAX: u64>(pub(crate) u64);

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
        parse_seconds(text, 0.001)
    }

    fn show(&self) -> String {
        self.as_secs_f64().to_string()
    }
}

fn parse_seconds(text: &str, least: f64) -> Result<Duration, String> {
    let seconds = parse_scaled(text, &[("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)]);
    let seconds = seconds.filter(|seconds| (least..=1e8).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("expected seconds, from {least} to 1e8"))
}

/// A time that an age is compared with. It sets no timer, so it may be 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Age(pub(crate) Duration);

impl Value for Age {
    const PLACEHOLDER: &'static str = Duration::PLACEHOLDER;

    fn parse(text: &str) -> Result<Self, String> {
        parse_seconds(text, 0.0).map(Self)
    }

    fn show(&self) -> String {
        self.0.show()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Probability(pub(crate) f64);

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

/// The only options of this type are lists of CPU numbers.
impl Value for usize {
    const PLACEHOLDER: &'static str = "CPU";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| "expected CPU numbers, such as 0,2,4".into())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// An InfiniBand P_Key, which is written in hex.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartitionKey(pub(crate) u16);

impl Value for PartitionKey {
    const PLACEHOLDER: &'static str = "0xKEY";

    fn parse(text: &str) -> Result<Self, String> {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let key =
            digits.and_then(|it| u16::from_str_radix(it, 16).ok()).filter(|it| it & 0x7fff != 0);
        key.map(Self).ok_or_else(|| "expected a P_Key in hex, from 0x0001 to 0xffff".into())
    }

    fn show(&self) -> String {
        format!("{:#06x}", self.0)
    }
}

/// The local addresses of a connection's further rails.
#[derive(Clone, Debug)]
pub(crate) struct RailAddrs(pub(crate) Vec<IpAddr>);

impl Value for RailAddrs {
    const PLACEHOLDER: &'static str = "LIST";

    fn parse(text: &str) -> Result<Self, String> {
        let addrs = Vec::parse(text).ok().filter(|addrs| addrs.len() <= 7);
        addrs.map(Self).ok_or_else(|| "expected at most seven IP addresses, without ports".into())
    }

    fn show(&self) -> String {
        self.0.show()
    }
}

/// Implements [`Value`] through a type's `FromStr` and `Display`.
macro_rules! value_from_str {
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

value_from_str!(EntityType = "TYPE", AuthName = "NAME", String = "TEXT", IpAddr = "IP");

impl Value for Mode {
    const PLACEHOLDER: &'static str = "MODE";

    fn parse(text: &str) -> Result<Self, String> {
        [Self::Crc, Self::Secure]
            .into_iter()
            .find(|mode| mode.show() == text)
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
        found
            .map(|(algorithm, _)| algorithm)
            .ok_or_else(|| "expected some of snappy, zlib, zstd and lz4".into())
    }

    fn show(&self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Value for AuthMethods {
    const PLACEHOLDER: &'static str = "cephx|none";

    /// Refuses an empty list and unknown words, so that a typo cannot turn authentication off.
    fn parse(text: &str) -> Result<Self, String> {
        let names = Vec::<String>::parse(text)?;
        let count = |wanted| names.iter().filter(|name| *name == wanted).count();
        let is_valid = !names.is_empty() && count("cephx") + count("none") == names.len();
        is_valid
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

/// A cephx key. It is the one value that cannot be read back, so that no dump or report has it.
#[derive(Clone, Debug)]
pub(crate) struct SecretKey(pub(crate) Key);

impl Value for SecretKey {
    const PLACEHOLDER: &'static str = "KEY";

    fn parse(text: &str) -> Result<Self, String> {
        let advice = |_| "expected a key as `ceph auth get-key` prints it".into();
        Key::from_base64(text).map(Self).map_err(advice)
    }

    fn show(&self) -> String {
        "(hidden)".into()
    }
}

/// A timeout for which 0 means no limit. That is stored as the longest time that an option takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OptionalTimeout(pub(crate) Duration);

impl OptionalTimeout {
    /// This is three years, which no timer overflows on.
    const NONE: Duration = Duration::from_secs(100_000_000);

    pub(crate) fn limit(self) -> Option<Duration> {
        Some(self.0).filter(|limit| *limit != Self::NONE)
    }
}

impl Value for OptionalTimeout {
    const PLACEHOLDER: &'static str = Duration::PLACEHOLDER;

    fn parse(text: &str) -> Result<Self, String> {
        if text.parse() == Ok(0.0) { Ok(Self(Self::NONE)) } else { Duration::parse(text).map(Self) }
    }

    fn show(&self) -> String {
        self.limit().unwrap_or_default().show()
    }
}

/// Ceph's `ms_osd_compress_mode`: true for `force`, and false for `none`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CompressMode(pub(crate) bool);

impl Value for CompressMode {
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

/// Besides `IP:PORT`, a ceph.conf may have a bare IP, or a list with an address for each protocol.
impl Value for EntityAddr {
    const PLACEHOLDER: &'static str = "ADDR";

    fn parse(text: &str) -> Result<Self, String> {
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let listed = list
            .and_then(|list| list.split(',').map(str::trim).find(|addr| addr.starts_with("v2:")));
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

/// The value of `ms_type`.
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

/// A log level. In `1/5`, the second number is for Ceph's in-memory log, and is ignored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogLevel(pub(crate) u8);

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
