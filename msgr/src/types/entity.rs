//! The type and name of a Ceph process, which are Ceph's `entity_type_t` and `entity_name_t`.

use std::fmt;

/// The kind of a Ceph process.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntityType(u8);

impl EntityType {
    /// A monitor.
    pub const MON: Self = Self(0x01);
    /// A metadata server.
    pub const MDS: Self = Self(0x02);
    /// An object storage daemon.
    pub const OSD: Self = Self(0x04);
    /// A client.
    pub const CLIENT: Self = Self(0x08);
    /// A manager.
    pub const MGR: Self = Self(0x10);

    /// Returns the type that has this number on the wire.
    pub const fn from_code(code: u8) -> Self {
        Self(code)
    }

    /// Returns the type's number on the wire.
    pub const fn code(self) -> u8 {
        self.0
    }
}

impl fmt::Display for EntityType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::MON => f.write_str("mon"),
            Self::MDS => f.write_str("mds"),
            Self::OSD => f.write_str("osd"),
            Self::CLIENT => f.write_str("client"),
            Self::MGR => f.write_str("mgr"),
            Self(code) => write!(f, "type{code}"),
        }
    }
}

impl std::str::FromStr for EntityType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = [Self::MON, Self::MDS, Self::OSD, Self::CLIENT, Self::MGR];
        known
            .into_iter()
            .find(|kind| kind.to_string() == text)
            .ok_or("expected mon, mds, osd, client or mgr")
    }
}

impl fmt::Debug for EntityType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A process's type and number, such as `osd.3`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntityName {
    kind: EntityType,
    id: i64,
}

impl EntityName {
    /// Creates the name `kind.id`.
    pub const fn new(kind: EntityType, id: i64) -> Self {
        Self { kind, id }
    }

    /// Creates the name `osd.id`.
    pub const fn osd(id: u32) -> Self {
        Self::new(EntityType::OSD, id as i64)
    }

    /// Creates the name `client.id`.
    pub const fn client(id: i64) -> Self {
        Self::new(EntityType::CLIENT, id)
    }

    /// Returns the type, which is the part before the dot.
    pub const fn kind(&self) -> EntityType {
        self.kind
    }

    /// Returns the number, which is the part after the dot.
    pub const fn id(&self) -> i64 {
        self.id
    }
}

impl fmt::Display for EntityName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.kind, self.id)
    }
}

impl fmt::Debug for EntityName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
