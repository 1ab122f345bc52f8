//! The client's side of an authorizer, which presents a ticket to a service such as an OSD.

use bytes::Bytes;
use zeroize::Zeroizing;

use super::key::{Usage, random};
use super::ticket::Ticket;
use super::{AuthClient, AuthConnectionMeta};
use crate::wire::codec::{Decoder, Encoder};
use crate::{EntityType, Error};

pub(super) const VERSION: u8 = 1;

/// This does the job of Ceph's `CephXAuthorizer`.
pub(super) struct Authorizer {
    ticket: Ticket,
    global_id: u64,
    service: EntityType,
    nonce: u64,
}

impl Authorizer {
    /// Returns the client, and the payload of its `AUTH_REQUEST`.
    pub(super) fn begin(
        ticket: Ticket,
        global_id: u64,
        service: EntityType,
    ) -> Result<(Box<dyn AuthClient>, Bytes), Error> {
        let authorizer = Self { ticket, global_id, service, nonce: u64::from_le_bytes(random()?) };
        let first = authorizer.encode(None)?;
        Ok((Box::new(authorizer), first))
    }

    fn encode(&self, answer: Option<u64>) -> Result<Bytes, Error> {
        let ciphertext = self.ticket.session_key.encrypt(Usage::Authorize, |out| {
            out.put(2u8).put(self.nonce).put(answer.is_some()).put(answer.unwrap_or(0));
        })?;
        let mut out = Encoder::default();
        out.put(VERSION).put(self.global_id).put(u32::from(self.service.code()));
        Ok(out.put(&self.ticket.blob).put(ciphertext).finish())
    }

    fn decrypt(&self, usage: Usage, ciphertext: &[u8]) -> Result<Bytes, Error> {
        self.ticket.session_key.decrypt(usage, ciphertext).ok_or_else(impostor)
    }
}

fn impostor() -> Error {
    Error::auth("the peer cannot show that it has decrypted our ticket")
}

impl AuthClient for Authorizer {
    fn handle_challenge(&mut self, challenge: &Bytes) -> Result<Bytes, Error> {
        let (_version, challenge): (u8, u64) =
            Decoder::new(&self.decrypt(Usage::Challenge, challenge)?).get()?;
        self.encode(Some(challenge.wrapping_add(1)))
    }

    fn handle_auth_done(
        &mut self,
        _: u64,
        auth_done_payload: &Bytes,
    ) -> Result<AuthConnectionMeta, Error> {
        let plain = self.decrypt(Usage::AuthorizeReply, Decoder::new(auth_done_payload).blob()?)?;
        let mut input = Decoder::new(&plain);
        let (version, nonce): (u8, u64) = input.get()?;
        if nonce != self.nonce.wrapping_add(1) {
            return Err(impostor());
        }
        let secret = Zeroizing::new(if version >= 2 { input.blob()?.to_vec() } else { Vec::new() });
        Ok(AuthConnectionMeta {
            session_key: self.ticket.session_key.clone(),
            connection_secret: secret,
            store_tickets: None,
        })
    }
}
