//! Names and tickets, in cephx's encodings. Each structure begins with one byte for its version.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::Key;
use crate::wire::codec::{Decode, DecodeError, Decoder, Encode, Encoder, UTime};
use crate::{EntityName, EntityType};

/// Every ticket has this in place of the `auid` that Ceph no longer uses.
const NO_USER: u64 = u64::MAX;

/// No ticket is valid for longer. Ceph's default is an hour.
pub(super) const MAX_LIFETIME: Duration = Duration::from_secs(366 * 86_400);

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

/// The identity that a peer has proved with cephx.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal {
    pub(crate) name: AuthName,
    pub(super) global_id: u64,
    pub(super) caps: String,
}

impl Principal {
    /// Returns the name of the peer's key, such as `client.admin`.
    pub fn name(&self) -> String {
        self.name.to_string()
    }

    /// Returns the global id that the monitors gave the peer's process, or 0 without monitors.
    pub fn global_id(&self) -> u64 {
        self.global_id
    }

    /// Returns the peer's capabilities with this type of service, such as `allow rw pool=images`.
    pub fn capabilities(&self) -> &str {
        &self.caps
    }

    /// Returns the peer's true name, or `None` if its key may not use the name that it `claims`.
    ///
    /// Any key may act as a client, as a manager's does through librados.
    pub(crate) fn verify_name(&self, claims: EntityName) -> Option<EntityName> {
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

/// A ticket as its holder has it, which is Ceph's `CephXTicketHandler`.
#[derive(Clone)]
pub(super) struct Ticket {
    pub blob: TicketBlob,
    pub session_key: Key,
    pub received: Instant,
    pub validity: Duration,
}

/// The part of a ticket that only the service can decrypt, which is Ceph's `CephXTicketBlob`.
#[derive(Clone, Default)]
pub(super) struct TicketBlob {
    pub secret_id: u64,
    pub ciphertext: Bytes,
}

impl Encode for TicketBlob {
    fn encode(&self, out: &mut Encoder) {
        out.put(1u8).put(self.secret_id).put(&self.ciphertext);
    }
}

impl Decode for TicketBlob {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_version, secret_id): (u8, _) = input.get()?;
        Ok(Self { secret_id, ciphertext: Bytes::copy_from_slice(input.blob()?) })
    }
}

/// The plaintext of a [`TicketBlob`], which is Ceph's `CephXServiceTicketInfo`.
pub(super) struct ServiceTicketInfo {
    pub principal: Principal,
    pub created: SystemTime,
    pub expires: SystemTime,
    pub session_key: Key,
}

impl Encode for ServiceTicketInfo {
    fn encode(&self, out: &mut Encoder) {
        let Principal { name, global_id, caps } = &self.principal;
        out.put((1u8, 2u8)).put(name).put(global_id).put(NO_USER);
        out.put(UTime(self.created)).put(UTime(self.expires));
        out.put((1u8, false)).put(Encoder::default().blob(caps.as_bytes()).finish()).put(0u32);
        out.put(&self.session_key);
    }
}

/// An aes key adds no MAC, but any change to the ciphertext garbles a whole block. So every field
/// must have a value that a monitor would write, and a garbled block is most unlikely to pass.
impl Decode for ServiceTicketInfo {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        const CHANGED: DecodeError = DecodeError::Invalid("a ticket has been changed");
        let ((_, version), (name, global_id)): ((u8, u8), _) = input.get()?;
        let user = if version >= 2 { input.get()? } else { NO_USER };
        let mut time = || match input.get::<(u32, u32)>()? {
            (seconds, nanos @ ..1_000_000_000) => {
                Ok(SystemTime::UNIX_EPOCH + Duration::new(seconds.into(), nanos))
            }
            _ => Err(CHANGED),
        };
        let (created, expires) = (time()?, time()?);
        let ((caps_version, allow_all), (caps, flags)): ((u8, u8), (Bytes, u32)) = input.get()?;
        let caps = match (allow_all, caps.is_empty()) {
            (1, true) => "allow *".into(),
            (0, true) => String::new(),
            (0, false) => {
                let text = Decoder::new(&caps).blob()?;
                let text = str::from_utf8(text).ok().filter(|it| it.len() + 4 == caps.len());
                text.ok_or(CHANGED)?.into()
            }
            _ => return Err(CHANGED),
        };
        let session_key: Key = input.get()?;
        let is_valid = (user, caps_version, flags) == (NO_USER, 1, 0)
            && expires <= created + MAX_LIFETIME
            && created <= expires + MAX_LIFETIME
            && session_key.has_exact_length();
        let principal = Principal { name, global_id, caps };
        is_valid.then_some(Self { principal, created, expires, session_key }).ok_or(CHANGED)
    }
}
