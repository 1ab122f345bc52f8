//! The value of `--bssplit`, which has fio's form: `4K/50:64K/:1M/`.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::workload::parse_object_size;

/// fio has the same limit.
const MAX_SIZES: usize = 64;

/// Percentages such as 33.3 may miss 100 by this much.
const ROUNDING: f64 = 0.5;

#[derive(Clone, Debug)]
pub(super) struct SizeMix(pub(super) Vec<Share>);

/// One size, with its percentage of the operations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Share {
    pub(super) size: usize,
    pub(super) percent: f64,
}

impl FromStr for SizeMix {
    type Err = &'static str;

    /// The sizes without a percentage share what the others leave.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains(',') {
            return Err(
                "reads and writes have one mix: put colons between its sizes, as in 4K/90:1M/10",
            );
        }
        let entries: Vec<_> = text.split(':').map(parse_entry).collect::<Result<_, _>>()?;
        let left = 100.0 - entries.iter().filter_map(|(_, percent)| *percent).sum::<f64>();
        let open = entries.iter().filter(|(_, percent)| percent.is_none()).count();
        let adds_up = if open == 0 { left.abs() <= ROUNDING } else { left > 0.0 };
        if entries.len() > MAX_SIZES {
            return Err("a mix has at most 64 sizes");
        } else if !adds_up {
            return Err(
                "the percentages must add up to 100, or leave some for the sizes without one",
            );
        }
        let share = |(size, percent): (_, Option<f64>)| Share {
            size,
            percent: percent.unwrap_or(left / open as f64),
        };
        Ok(Self(entries.into_iter().map(share).filter(|it| it.percent > 0.0).collect()))
    }
}

fn parse_entry(entry: &str) -> Result<(usize, Option<f64>), &'static str> {
    let (size, percent) = entry.split_once('/').unwrap_or((entry, ""));
    let parse = |text: &str| {
        text.parse()
            .ok()
            .filter(|it| (0.0..=100.0).contains(it))
            .ok_or("expected a percentage after the slash")
    };
    let percent = Some(percent.trim().trim_end_matches('%')).filter(|it| !it.is_empty());
    Ok((parse_object_size(size.trim())?, percent.map(parse).transpose()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_without_a_percentage_share_the_rest() {
        let shares = |text: &str| {
            Vec::from_iter(
                text.parse::<SizeMix>().unwrap().0.iter().map(|it| (it.size, it.percent)),
            )
        };
        assert_eq!(shares("4k/50:1k/:32k"), [(4096, 50.0), (1024, 25.0), (32_768, 25.0)]);
        assert_eq!(shares("4K/90% : 1MiB/10%:2M/0"), [(4096, 90.0), (1 << 20, 10.0)]);
    }

    #[test]
    fn a_mix_that_could_mean_something_else_names_the_cause() {
        for (text, cause) in [
            ("4k/50:8k/40", "add up to 100"),
            ("4k/100:8k", "leave some"),
            ("4k/50,8k/50", "colons"),
            ("4k/half", "percentage"),
            ("4k/NaN", "percentage"),
            ("", "a size"),
        ] {
            assert!(text.parse::<SizeMix>().unwrap_err().contains(cause), "{text}");
        }
    }
}
