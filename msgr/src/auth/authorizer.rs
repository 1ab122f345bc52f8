//! The client's side of an authorizer, which presents a ticket to a service such as an OSD.

use bytes::Bytes;
use zeroize::Zeroizing;

use super::key::Usage;
use super::ticket::Ticket;
use super::{Proof, Prover, random, refused};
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
    pub fn begin(
        ticket: Ticket,
        global_id: u64,
        service: EntityType,
    ) -> Result<(Box<dyn Prover>, Bytes), Error> {
        let authorizer = Self { ticket, global_id, service, nonce: u64::from_le_bytes(random()?) };
        let first = authorizer.encode(None)?;
        Ok((Box::new(authorizer), first))
    }

    fn encode(&self, answer: Option<u64>) -> Result<Bytes, Error> {
        let sealed = self.ticket.session_key.seal(Usage::Authorize, |out| {
            out.put(2u8).put(self.nonce).put(answer.is_some()).put(answer.unwrap_or(0));
        })?;
        let mut out = Encoder::default();
        out.put(VERSION).put(self.global_id).put(u32::from(self.service.code()));
        Ok(out.put(&self.ticket.blob).put(sealed).finish())
    }

    fn open(&self, usage: Usage, sealed: &[u8]) -> Result<Bytes, Error> {
        self.ticket.session_key.open(usage, sealed).ok_or_else(impostor)
    }
}

fn impostor() -> Error {
    refused("the peer cannot show that it has opened our ticket")
}

impl Prover for Authorizer {
    fn answer(&mut self, challenge: &Bytes) -> Result<Bytes, Error> {
        let (_version, challenge): (u8, u64) =
            Decoder::new(&self.open(Usage::Challenge, challenge)?).get()?;
        self.encode(Some(challenge.wrapping_add(1)))
    }

    fn finish(&mut self, _: u64, last_word: &Bytes) -> Result<Proof, Error> {
        let plain = self.open(Usage::AuthorizeReply, Decoder::new(last_word).blob()?)?;
        let mut input = Decoder::new(&plain);
        let (version, nonce): (u8, u64) = input.get()?;
        if nonce != self.nonce.wrapping_add(1) {
            return Err(impostor());
        }
        let secret = Zeroizing::new(if version >= 2 { input.blob()?.to_vec() } else { Vec::new() });
        Ok(Proof { session_key: self.ticket.session_key.clone(), secret, commit: None })
    }
}
