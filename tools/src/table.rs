//! Formats text in columns, and escapes it so that a peer's text cannot control the terminal.

use std::fmt;

#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<Vec<String>>,
    is_aligned_right: bool,
}

/// Escapes control characters, and the Unicode characters that change the direction of text.
pub(crate) fn printable(text: &str) -> String {
    let is_plain = |c: char| {
        !c.is_control() && !matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|c| if is_plain(c) { c.to_string() } else { c.escape_default().to_string() })
        .collect()
}

impl Table {
    pub(crate) fn new(headings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut table = Self::default();
        table.add(headings);
        table
    }

    /// Aligns every column but the first to the right, even one that has words among its numbers.
    pub(crate) fn aligned_right(self) -> Self {
        Self { is_aligned_right: true, ..self }
    }

    pub(crate) fn add(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.rows.push(cells.into_iter().map(|cell| printable(cell.as_ref())).collect());
    }

    fn column(&self, index: usize) -> impl Iterator<Item = &String> {
        self.rows.iter().filter_map(move |row| row.get(index))
    }
}

/// A column that holds only numbers is aligned to the right, unless it is the first.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_number = |cell: &String| {
            cell == "-"
                || cell
                    .trim_start_matches(['+', '-'])
                    .split([' ', '%'])
                    .next()
                    .is_some_and(|it| it.parse::<f64>().is_ok())
        };
        let layout = |index| {
            let width = self.column(index).map(|cell| cell.chars().count()).max().unwrap_or(0);
            let has_numbers = self.rows.len() > 1 && self.column(index).skip(1).all(is_number);
            (width.min(u16::MAX.into()), index > 0 && (self.is_aligned_right || has_numbers))
        };
        let layouts: Vec<_> =
            (0..self.rows.iter().map(Vec::len).max().unwrap_or(0)).map(layout).collect();
        for row in &self.rows {
            let cell = |(cell, &(width, right)): (&String, &(usize, bool))| {
                if right { format!("{cell:>width$}") } else { format!("{cell:<width$}") }
            };
            writeln!(
                f,
                "{}",
                row.iter().zip(&layouts).map(cell).collect::<Vec<_>>().join("  ").trim_end()
            )?;
        }
        Ok(())
    }
}

/// Formats a size in the largest unit that divides it.
pub(crate) fn size(bytes: usize) -> String {
    match bytes {
        1.. if bytes.is_multiple_of(1 << 20) => format!("{} MiB", bytes >> 20),
        1.. if bytes.is_multiple_of(1 << 10) => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

/// Formats a size with one decimal, in the largest unit that it reaches.
pub(crate) fn rounded_size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let unit = bytes.checked_ilog(1024).unwrap_or(0);
    format!("{:.1} {}", bytes as f64 / 1024f64.powi(unit as i32), units[unit as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_right_aligned_and_control_characters_are_escaped() {
        let mut table = Table::new(["name", "count"]);
        table.add(["\x1b[2Jµ\n", "7"]);
        assert_eq!(table.to_string(), "name          count\n\\u{1b}[2Jµ\\n      7\n");
    }
}
