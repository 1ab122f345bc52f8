//! Splits the variable `CEPH_ARGS` into options and their values.
//!
//! Options of Ceph's other programs are passed over. Any other word that is not understood is an
//! error, since it could be meant to choose a cluster or a key. No error quotes a value, which may be
//! a key.

use super::error::ConfigError;
use super::file::normalize_name;
use super::options::TABLE;
use super::unsupported;

/// These are the flags that stand for another, or are no option in a ceph.conf.
const ALIASES: [(&str, &str); 11] = [
    ("-c", "conf"),
    ("--conf", "conf"),
    ("-n", "name"),
    ("-i", "i"),
    ("--id", "id"),
    ("--user", "id"),
    ("-k", "keyring"),
    ("-K", "keyfile"),
    ("-m", "mon_host"),
    ("-M", "monmap"),
    ("--bind", "public_addr"),
];

/// Ceph's options have names of several words, apart from ours and these. So any other flag of one
/// word is a typing error, or belongs on one program's command line.
const FOREIGN_WORDS: [&str; 9] =
    ["d", "f", "chdir", "daemonize", "foreground", "host", "lockdep", "setgroup", "setuser"];

/// Returns each flag's long name with its value, in their order. As in Ceph, the text is split at
/// white space, and has no quoting.
pub(super) fn parse(text: &str) -> Result<Vec<(String, String)>, ConfigError> {
    let refuse = |what: String| Err(ConfigError(format!("in CEPH_ARGS, {what}")));
    let mut words = text.split_whitespace().zip(1..).peekable();
    let mut flags = Vec::new();
    while let Some((word, position)) = words.next() {
        if !word.starts_with('-') {
            return refuse(format!("word {position} is neither a flag nor its value: remove it"));
        }
        let (flag, attached) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
        let value = attached.or_else(|| Some(words.next_if(|it| !it.0.starts_with('-'))?.0));
        let alias = ALIASES.iter().find(|it| it.0 == flag).map(|it| it.1);
        let name = alias.map_or_else(|| normalize_name(flag.trim_start_matches('-')), String::from);
        let negated = name.strip_prefix("no_").filter(|it| is_switch(it) && value.is_none());
        let is_ours = alias.is_some() || known_names().any(|it| it == name);
        flags.push(match (negated, value) {
            (Some(switch), _) => (switch.into(), "false".into()),
            (_, None) if is_ours && !is_switch(&name) => {
                return refuse(format!("{flag} needs a value"));
            }
            _ if !is_ours && looks_mistyped(&name) => {
                // A value may follow a short flag's letter without a space.
                let shown =
                    if flag.starts_with("--") { flag.into() } else { format!("word {position}") };
                return refuse(format!("{shown} is no option of Ceph's: correct or remove it"));
            }
            _ => (name, value.unwrap_or("true").into()),
        });
    }
    Ok(flags)
}

fn known_names() -> impl Iterator<Item = &'static str> {
    TABLE.iter().map(|option| option.name).chain(unsupported::NAMES)
}

fn is_switch(name: &str) -> bool {
    name == "ms_bind_msgr2" || TABLE.iter().any(|it| it.name == name && it.placeholder == "BOOL")
}

fn looks_mistyped(name: &str) -> bool {
    if name.contains('_') {
        known_names().any(|known| known.replace('_', "") == name.replace('_', ""))
    } else {
        !FOREIGN_WORDS.contains(&name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_get_their_long_names_and_values() {
        let flags = parse("-K /k --no-ms-bind-msgr1 --no-mon-config -d --log_file=/a=b --user x");
        let shown: Vec<_> = flags.unwrap().iter().map(|(a, b)| format!("{a} {b}")).collect();
        assert_eq!(
            shown.join(", "),
            "keyfile /k, ms_bind_msgr1 false, no_mon_config true, d true, log_file /a=b, id x"
        );
    }

    #[test]
    fn a_word_that_is_not_understood_is_refused_and_not_quoted() {
        for (text, expected) in [
            ("--id x SECRET", "word 3 is neither"),
            ("--cluster --id x", "--cluster needs a value"),
            ("--clustr second", "--clustr is no option"),
            ("--key-file=SECRET", "--key-file is no option"),
            ("-KSECRET", "word 1 is no option"),
            ("-- --cluster second", "-- is no option"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("SECRET"), "{error}");
        }
    }
}
