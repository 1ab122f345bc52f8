//! The syntax of ceph.conf.

/// One `name = value` line.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub section: String,
    /// With underscores for spaces and dashes.
    pub name: String,
    pub value: String,
    pub line: usize,
}

/// The entries of a file, or the number of a bad line and what is wrong with it.
pub(super) fn parse(text: &str) -> Result<Vec<Entry>, (usize, &'static str)> {
    let mut entries = Vec::new();
    let mut section = String::from("global");
    let mut lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    while let Some((first, line)) = lines.next() {
        let mut whole = first.trim_start().to_owned();
        if whole.is_empty() || whole.starts_with(['#', ';']) {
            continue;
        }
        while whole.ends_with('\\')
            && let Some((next, _)) = lines.next()
        {
            whole.pop();
            whole.push_str(next);
        }
        if let Some(header) = whole.strip_prefix('[') {
            let (name, _) = header.split_once(']').ok_or((line, "a section's name needs its ]"))?;
            section = name.trim().to_owned();
        } else {
            let (name, value) = whole.split_once('=').ok_or((line, "expected name = value"))?;
            let value =
                unquote(value.trim()).ok_or((line, "a quote must enclose the whole value"))?;
            entries.push(Entry { section: section.clone(), name: normal_name(name), value, line });
        }
    }
    Ok(entries)
}

/// Spaces, dashes and underscores in a name are all the same.
pub(super) fn normal_name(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").replace('-', "_")
}

/// A value without its quotes, its escapes and the comment after it.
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
        let text = "\u{feff}# top\r\n[ osd.1 ] ; note\r\n\tms  max-backoff = 3 # why\r\n\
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
        for text in ["\n[global", "\nno value", "\na = \"open", "\na = 'x' y"] {
            assert_eq!(parse(text).unwrap_err().0, 2, "{text}");
        }
    }
}
