//! Parses the syntax of ceph.conf, which keyring files share, and expands its `$variables`.

use std::fmt::Display;
use std::path::Path;

use super::error::ConfigError;

/// Limits the variables that are expanded in one value, since options may refer to each other in a
/// cycle.
const MAX_EXPANSIONS: usize = 64;

/// One `name = value` line.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) section: String,
    /// The option's name, after [`normalize_name`].
    pub(super) name: String,
    pub(super) value: String,
    pub(super) line: usize,
}

/// A parsed file, as it applies to one entity such as `osd.3`.
pub(super) struct EntityView<'a> {
    pub(super) entries: &'a [Entry],
    pub(super) cluster: &'a str,
    pub(super) name: &'a str,
}

impl EntityView<'_> {
    /// Finds an option in the entity's own section, or else in its type's, or else in `[global]`.
    /// Within a section, the last line wins.
    pub(super) fn find(&self, option: &str) -> Option<&Entry> {
        let in_section = |section| {
            self.entries.iter().rfind(|entry| entry.section == section && entry.name == option)
        };
        [self.name, self.type_and_id().0, "global"].into_iter().find_map(in_section)
    }

    /// Replaces `$variable` and `${variable}`. An unknown variable stays as it is.
    pub(super) fn expand(&self, text: &str) -> String {
        let mut expansions_left = MAX_EXPANSIONS;
        self.expand_limited(text, &mut expansions_left)
    }

    fn expand_limited(&self, text: &str, expansions_left: &mut usize) -> String {
        let mut pieces = text.split('$');
        let start = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(start, |expanded, piece| {
            let without_braces = || {
                piece.split_at(
                    piece
                        .find(|c: char| !c.is_ascii_lowercase() && c != '_')
                        .unwrap_or(piece.len()),
                )
            };
            let (variable, rest) = piece
                .strip_prefix('{')
                .and_then(|it| it.split_once('}'))
                .unwrap_or_else(without_braces);
            match self.variable(variable).filter(|_| *expansions_left > 0) {
                Some(value) => {
                    *expansions_left -= 1;
                    expanded + &self.expand_limited(&value, expansions_left) + rest
                }
                None => expanded + "$" + piece,
            }
        })
    }

    /// Returns the value of one of Ceph's metavariables, or of another option in the file.
    fn variable(&self, name: &str) -> Option<String> {
        Some(match (name, self.find(name)) {
            ("cluster", _) => self.cluster.into(),
            ("name", _) => self.name.into(),
            ("type", _) => self.type_and_id().0.into(),
            ("id" | "num", _) => self.type_and_id().1.into(),
            ("pid", _) => std::process::id().to_string(),
            // The value that it would be expanded into may be shown.
            ("key", _) => return None,
            (_, Some(entry)) => entry.value.clone(),
            ("host", _) => short_hostname(),
            ("run_dir", _) => "/var/run/ceph".into(),
            ("osd_data", _) => "/var/lib/ceph/osd/$cluster-$id".into(),
            _ => return None,
        })
    }

    fn type_and_id(&self) -> (&str, &str) {
        self.name.split_once('.').unwrap_or((self.name, ""))
    }
}

/// Returns this host's name without its domain.
pub(crate) fn short_hostname() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .split('.')
        .next()
        .unwrap_or_default()
        .into()
}

pub(super) fn read(path: &Path) -> Result<Vec<Entry>, ConfigError> {
    let bytes = std::fs::read(path)
        .map_err(|error| ConfigError(format!("cannot read {}: {error}", path.display())))?;
    parse(&String::from_utf8_lossy(&bytes)).map_err(|(line, what)| error_at(path, line, &what))
}

pub(super) fn error_at(path: &Path, line: usize, what: &dyn Display) -> ConfigError {
    ConfigError(format!("{}:{line}: {what}", path.display()))
}

/// Returns the entries of a file, or the number of its first bad line and what is wrong there.
fn parse(text: &str) -> Result<Vec<Entry>, (usize, &'static str)> {
    let mut entries = Vec::new();
    let mut section = String::from("global");
    let mut lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    while let Some((first, line)) = lines.next() {
        if first.trim_end().contains('\r') {
            return Err((line, "a line ends in a bare CR: save the file with LF or CRLF"));
        }
        let mut whole = first.trim_start().to_owned();
        if whole.is_empty() || whole.starts_with(['#', ';']) {
            continue;
        }
        while has_continuation(&whole)
            && let Some((next, _)) = lines.next()
        {
            whole.pop();
            whole.push_str(next);
        }
        if let Some(header) = whole.strip_prefix('[') {
            let (name, _) = header.split_once(']').ok_or((line, "a section's name needs its ]"))?;
            // As in Ceph, `[ osd ]` and `[osd]` are different sections.
            section = name.to_owned();
        } else {
            let (name, value) = whole.split_once('=').ok_or((line, "expected name = value"))?;
            let value =
                unquote(value.trim()).ok_or((line, "a quote must enclose the whole value"))?;
            entries.push(Entry {
                section: section.clone(),
                name: normalize_name(name),
                value,
                line,
            });
        }
    }
    Ok(entries)
}

/// Returns whether a line ends with a backslash that is not part of a comment.
fn has_continuation(line: &str) -> bool {
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_start());
    let mut chars = value.chars();
    while let Some(next) = chars.next() {
        match next {
            '\\' if chars.next().is_none() => return true,
            '#' | ';' if !value.starts_with(['"', '\'']) => break,
            _ => {}
        }
    }
    false
}

/// Replaces the spaces and dashes in an option's name with underscores.
pub(super) fn normalize_name(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").replace('-', "_")
}

/// Strips the quotes, escapes and trailing comment from a value. Returns `None` if a quote is not
/// closed, or if more text follows it.
fn unquote(text: &str) -> Option<String> {
    let quote = text.chars().next().filter(|first| matches!(first, '"' | '\''));
    let mut chars = text[quote.map_or(0, char::len_utf8)..].chars();
    let mut value = String::new();
    while let Some(next) = chars.next() {
        match next {
            '\\' => value.extend(chars.next()),
            '#' | ';' if quote.is_none() => break,
            _ if Some(next) == quote => {
                let rest = chars.as_str().trim_start();
                return (rest.is_empty() || rest.starts_with(['#', ';'])).then_some(value);
            }
            _ => value.push(next),
        }
    }
    quote.is_none().then(|| value.trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_operators_write() {
        let text = "\u{feff}# top\r\n[osd.1] ; note\r\n\tms  max-backoff = 3 # why\r\n\
                    a = \"x # y\" ; z\r\nb = one \\\r\ntwo\r\nc =\r\n";
        let entries = parse(text).unwrap();
        assert!(entries.iter().all(|entry| entry.section == "osd.1"));
        let read: Vec<_> = entries.iter().map(|it| (&*it.name, &*it.value, it.line)).collect();
        assert_eq!(
            read,
            [("ms_max_backoff", "3", 3), ("a", "x # y", 4), ("b", "one two", 5), ("c", "", 7)]
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for text in ["\n[global", "\nno value", "\na = \"open", "\na = 'x' y", "\n[osd]\ra = 1\r"] {
            assert_eq!(parse(text).unwrap_err().0, 2, "{text}");
        }
    }
}
