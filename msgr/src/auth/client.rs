//! Chooses the connecting side's exchange for a peer.

use std::sync::Arc;

use bytes::Bytes;

use super::authorizer::Authorizer;
use super::monitor::MonitorAuth;
use super::{AuthClient, Credentials};
use crate::{EntityType, Error};

/// Begins an exchange with a peer. A monitor gets proof of our key, and any other service gets a
/// ticket. Returns the client, and the payload of its `AUTH_REQUEST`.
///
/// It fails if the monitors have given us no ticket for that type of service.
pub(crate) fn auth_client(
    credentials: &Arc<Credentials>,
    peer: EntityType,
) -> Result<(Box<dyn AuthClient>, Bytes), Error> {
    if peer == EntityType::MON {
        return Ok(MonitorAuth::begin(credentials.clone()));
    }
    let (ticket, global_id) = credentials.ticket_for(peer)?;
    Authorizer::begin(ticket, global_id, peer)
}
