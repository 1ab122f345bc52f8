//! Sends a [`PgMessage`] to another OSD, as Ceph's `send_message_osd_cluster` does.

use crate::osd::handle::OsdHandle;
use crate::rados::PgId;
use crate::rados::pg::PgMessage;
use crate::{Connection, Message, SendError};

/// The reason why a [`PgMessage`] has not been sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotSent {
    /// One of the two OSDs is down, or has been since the message's epoch. The PG then peers again, so nothing is lost.
    #[error("the message is out of date, since one of the two OSDs has been down")]
    Stale,
    /// The PG has split off in the message's epoch. A stock OSD would abort on that, so send it again for the next map.
    #[error("the PG has only just split off: wait for the next map")]
    JustSplit,
    /// The message is larger than `ms_max_message_size`.
    #[error("the message is too large: split it, or raise ms_max_message_size")]
    TooLarge,
}

impl From<SendError> for NotSent {
    fn from(error: SendError) -> Self {
        if matches!(error, SendError::TooLarge(_)) { Self::TooLarge } else { Self::Stale }
    }
}

impl OsdHandle {
    /// Sends another OSD a message about a PG, and waits while the session's queue is full. The message is encoded for that
    /// OSD's features, and follows any maps that the OSD lacks. That OSD gets heartbeats from then on.
    ///
    /// # Errors
    /// [`NotSent`] lists the causes.
    pub async fn send_to(&self, osd: u32, message: impl Into<PgMessage>) -> Result<(), NotSent> {
        let (session, message) = self.prepare(osd, &message.into())?;
        Ok(session.send(message).await?)
    }

    /// Sends a message as [`send_to`](Self::send_to) does, but never waits. It is for answers: while too many are queued, the
    /// other OSD is [pushed back](Connection::reply).
    ///
    /// # Errors
    /// [`NotSent`] lists the causes.
    pub fn reply_to(&self, osd: u32, message: impl Into<PgMessage>) -> Result<(), NotSent> {
        let (session, message) = self.prepare(osd, &message.into())?;
        Ok(session.reply(message)?)
    }

    fn prepare(&self, osd: u32, message: &PgMessage) -> Result<(Connection, Message), NotSent> {
        let (map, epoch) = (self.osd_map(), message.map_epoch());
        let has_just_split =
            |pg: PgId| map.pool(pg.pool).is_some_and(|it| it.has_split_off_at(pg, epoch));
        if message.may_begin_peering() && message.pg().is_some_and(has_just_split) {
            return Err(NotSent::JustSplit);
        }
        let has_stayed_up =
            |id| map.osd(id).filter(|it| it.up && it.up_from <= epoch).ok_or(NotSent::Stale);
        let (theirs, ours) = (has_stayed_up(osd)?, has_stayed_up(self.id())?);
        let session = self.peer(osd).and_then(|peer| peer.connection()).ok_or(NotSent::Stale)?;
        let features = session.features().unwrap_or(theirs.features & ours.features);
        self.running().inspect(|it| _ = it.map_sharing.share(&map, osd, 0, Some(features)));
        Ok((session, message.encode(features)))
    }
}
