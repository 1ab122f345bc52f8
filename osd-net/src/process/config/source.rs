//! Where an option's value comes from.

/// The sources of a value, in Ceph's order: a later one overrides an earlier one. `as i32` gives
/// Ceph's number for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    #[default]
    Default,
    /// The monitors' configuration database, which `ceph config set` changes.
    Mon,
    File,
    /// The variables `CEPH_ARGS` and `CEPH_KEYRING`.
    Env,
    /// A flag, or a call of [`Config::set`].
    Cmdline,
    /// The admin command `config set`.
    Override,
}

impl Source {
    /// Returns the word that `ceph config show` has for this source.
    pub(crate) fn name(self) -> &'static str {
        ["default", "mon", "file", "env", "cmdline", "override"][self as usize]
    }
}
