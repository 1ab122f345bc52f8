//! A keyring in memory. The `osd-net` crate parses the file.

use super::{AuthName, Key};
use crate::EntityType;

/// Entities with their keys and capabilities.
#[derive(Clone, Debug, Default)]
pub struct Keyring(Vec<Entry>);

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub name: AuthName,
    pub key: Option<Key>,
    pub caps: Vec<(String, String)>,
}

impl Keyring {
    /// Gives an entity its key.
    pub fn set_key(&mut self, name: &AuthName, key: Key) {
        self.entry(name).key = Some(key);
    }

    /// Gives an entity its capabilities with one type of service, such as `osd`.
    pub fn set_caps(&mut self, name: &AuthName, service: &str, caps: &str) {
        self.entry(name).caps.insert(0, (service.into(), caps.into()));
    }

    /// Returns whether the keyring has a key for this entity.
    pub fn has(&self, name: &AuthName) -> bool {
        self.find(|it| it == name).is_some()
    }

    pub(super) fn find(&self, wanted: impl Fn(&AuthName) -> bool) -> Option<(&Entry, &Key)> {
        self.0.iter().filter(|it| wanted(&it.name)).find_map(|it| Some((it, it.key.as_ref()?)))
    }

    fn entry(&mut self, name: &AuthName) -> &mut Entry {
        let at = self.0.iter().position(|it| it.name == *name).unwrap_or_else(|| {
            self.0.push(Entry { name: name.clone(), key: None, caps: Vec::new() });
            self.0.len() - 1
        });
        &mut self.0[at]
    }
}

impl Entry {
    pub(super) fn caps_with(&self, service: EntityType) -> &str {
        self.caps.iter().find(|(it, _)| *it == service.to_string()).map_or("", |(_, caps)| caps)
    }
}
