//! Names and tickets, in cephx's encodings. Each structure begins with one byte for its version.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::Key;
use crate::wire::codec::{Decode, DecodeError, Decoder, Encode, Encoder, Timestamp};
use crate::{EntityName, EntityType};

/// What every ticket has in place of the user id that Ceph no longer uses.
const NO_USER: u64 = u64::MAX;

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
        let code = u8::try_from(input.get::<u32>()?);
        let code = code.map_err(|_| DecodeError::Invalid("a name has an unknown type"))?;
        Ok(Self { kind: EntityType::from_code(code), id: input.blob()?.to_vec() })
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

    /// The name of the peer, given the one that it `claims`, or `None` if its key may not claim that.
    ///
    /// Any key may act as a client, as a manager's does through librados.
    pub(crate) fn vouch_for(&self, claims: EntityName) -> Option<EntityName> {
        match claims.kind() {
            EntityType::CLIENT if self.global_id != 0 => {
                Some(EntityName::client(self.global_id as i64))
            }
            EntityType::CLIENT => Some(claims),
            kind if kind != self.name.kind => None,
            EntityType::OSD => {
                (self.name.id == claims.id().to_string().as_bytes()).then_some(claims)
            }
            // The keys of other daemons are named after hosts, and say nothing of their numbers.
            _ => Some(claims),
        }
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
        out.put((1u8, 2u8)).put(name).put(global_id).put(NO_USER);
        out.put(Timestamp(SystemTime::now())).put(Timestamp(self.expires));
        out.put((1u8, false)).put(Encoder::default().blob(caps.as_bytes()).finish()).put(0u32);
        out.put(&self.session_key);
    }
}

impl Decode for Grant {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let ((_, version), (name, global_id)): ((u8, u8), _) = input.get()?;
        // AES has no checksum. A holder who changes the expiry garbles the block before it, here.
        if version >= 2 && input.get::<u64>()? != NO_USER {
            return Err(DecodeError::Invalid("a ticket has been changed"));
        }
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
