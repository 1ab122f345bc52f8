//! Turns a link's output into SENDs and adverts.

use std::task::Waker;

use bytes::Bytes;
use osd_net_msgr::wire::Outgoing;

use super::{ADVERT_LEN, CreditChannel, RESERVED_ROOM, encode_advert};
use crate::device::Stat;
use crate::memory::Span;

impl CreditChannel {
    /// Adds SENDs to the chain until the output, the credits, the queue or the buffers run out.
    pub(super) fn send_data(&mut self, waker: &Waker, out: &mut Outgoing) {
        // An advert takes two requests: the bind and the SEND.
        while !out.is_empty()
            && self.credits.can_send_data()
            && self.conduit.pair.room() >= 2 + RESERVED_ROOM
        {
            let bulk = self.find_bulk(out);
            let has_window = self.conduit.pair.has_unbound_window();
            if matches!(bulk, Some((0, _))) && !has_window {
                break;
            }
            let Some(mut buffer) = self.conduit.device.sends.take(self.peer.slot_len, Some(waker))
            else {
                break;
            };
            let (copied, piece) = match bulk {
                Some((before, _)) if !has_window => (before, None),
                Some((before, bytes)) => match self.make_readable(bytes) {
                    Some(piece) => (before, Some(piece)),
                    None => (buffer.len(), None),
                },
                None => (buffer.len(), None),
            };
            let mut len = out.move_to(&mut buffer[..copied]);
            self.conduit.device.stats.add(Stat::SendBytesCopied, len);
            let advert = piece.and_then(|piece| self.conduit.pair.expose(piece));
            if let Some(advert) = advert {
                out.advance(advert.span.len as usize);
                buffer[len..][..ADVERT_LEN].copy_from_slice(&encode_advert(advert));
                len += ADVERT_LEN;
                self.conduit.device.stats.add(Stat::WindowBinds, 1);
            }
            buffer.truncate(len);
            let stamp = self.credits.stamp_data(advert.is_some());
            self.conduit.pair.send(Some(buffer), Some(stamp.pack()));
            self.conduit.device.stats.add(Stat::Sends, 1);
            if stamp.hungry {
                self.conduit.device.stats.add(Stat::CreditStalls, 1);
            }
        }
    }

    /// The next piece to advertise, if the bytes before it fit into the same SEND, and their count.
    fn find_bulk(&self, out: &Outgoing) -> Option<(usize, Bytes)> {
        if self.peer.piece_len < self.peer.slot_len || !self.conduit.device.nic.abilities().windows
        {
            return None;
        }
        let horizon = self.peer.slot_len - ADVERT_LEN;
        let (before, bytes) = out.find_shared(self.conduit.settings.bulk_threshold, horizon)?;
        // Equal pieces, so that no short end is left over to be copied.
        let pieces = bytes.len().div_ceil(self.peer.piece_len);
        Some((before, bytes.slice(..bytes.len().div_ceil(pieces))))
    }

    /// The bytes in registered memory, which costs a copy unless they are there already.
    /// If there is no room for that, they go as SENDs.
    fn make_readable(&self, bytes: Bytes) -> Option<Bytes> {
        let device = &self.conduit.device;
        if device.region.contains(Span::of(&bytes)) {
            return Some(bytes);
        }
        let mut copy = device.bulk.take(bytes.len(), None)?;
        copy.copy_from_slice(&bytes);
        device.stats.add(Stat::BulkBytesCopied, bytes.len());
        Some(Bytes::from_owner(copy))
    }
}
