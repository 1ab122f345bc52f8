//! Names and tickets, in cephx's encodings. Each structure begins with one byte for its version.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::Key;
use crate::EntityType;
use crate::wire::codec::{Decode, DecodeError, Decoder, Encode, Encoder, Timestamp};

/// The name that a key belongs to, such as `client.admin`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthName {
    pub(crate) kind: EntityType,
    id: Vec<u8>,
}

impl FromStr for AuthName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.split_once('.').and_then(|(kind, id)| Some((kind.parse().ok()?, id.into())));
        parts
            .map(|(kind, id)| Self { kind, id })
            .ok_or("expected a name such as client.admin or osd.3")
    }
}

impl fmt::Display for AuthName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.kind, self.id.escape_ascii())
    }
}

impl Encode for AuthName {
    fn encode(&self, out: &mut Encoder) {
        out.put(u32::from(self.kind.code())).blob(&self.id);
    }
}

impl Decode for AuthName {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            kind: EntityType::from_code(input.get::<u32>()? as u8),
            id: input.blob()?.to_vec(),
        })
    }
}

/// Who a peer has proved to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal {
    pub(crate) name: AuthName,
    pub(super) global_id: u64,
    pub(super) caps: String,
}

impl Principal {
    /// The name of its key, such as `client.admin`.
    pub fn name(&self) -> String {
        self.name.to_string()
    }

    /// The number that the monitors gave this instance of it, or 0 without monitors.
    pub fn global_id(&self) -> u64 {
        self.global_id
    }

    /// Its capabilities with this type of service, such as `allow rw pool=images`.
    pub fn capabilities(&self) -> &str {
        &self.caps
    }
}

/// A ticket as its holder has it.
#[derive(Clone)]
pub(super) struct Ticket {
    pub blob: Blob,
    pub session_key: Key,
    pub received: Instant,
    pub validity: Duration,
}

/// What only the service can open.
#[derive(Clone, Default)]
pub(super) struct Blob {
    pub secret_id: u64,
    pub sealed: Bytes,
}

impl Encode for Blob {
    fn encode(&self, out: &mut Encoder) {
        out.put(1u8).put(self.secret_id).put(&self.sealed);
    }
}

impl Decode for Blob {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_version, secret_id): (u8, _) = input.get()?;
        Ok(Self { secret_id, sealed: Bytes::copy_from_slice(input.blob()?) })
    }
}

/// What is inside a blob.
pub(super) struct Grant {
    pub principal: Principal,
    pub expires: SystemTime,
    pub session_key: Key,
}

impl Encode for Grant {
    fn encode(&self, out: &mut Encoder) {
        let Principal { name, global_id, caps } = &self.principal;
        out.put((1u8, 2u8)).put(name).put(global_id).put(u64::MAX);
        out.put(Timestamp(SystemTime::now())).put(Timestamp(self.expires));
        out.put((1u8, false)).put(Encoder::default().blob(caps.as_bytes()).finish()).put(0u32);
        out.put(&self.session_key);
    }
}

impl Decode for Grant {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let ((_, version), (name, global_id)): ((u8, u8), _) = input.get()?;
        input.raw(if version >= 2 { 8 } else { 0 })?; // A user id that Ceph no longer has.
        let (Timestamp(_created), Timestamp(expires)) = input.get()?;
        let ((_, allow_all), (caps, _flags)): ((u8, bool), (Bytes, u32)) = input.get()?;
        let caps = match (allow_all, caps.is_empty()) {
            (true, _) => "allow *".into(),
            (_, true) => String::new(),
            _ => String::from_utf8_lossy(Decoder::new(&caps).blob()?).into_owned(),
        };
        Ok(Self {
            principal: Principal { name, global_id, caps },
            expires,
            session_key: input.get()?,
        })
    }
}
