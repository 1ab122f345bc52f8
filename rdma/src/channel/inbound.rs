//! Turns SENDs and adverts back into a byte stream.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::{Bytes, BytesMut};
use osd_net_msgr::Error;
use osd_net_msgr::driver::ReadBuffer;

use super::credits::{Credits, Stamp};
use super::{Conduit, RESERVED_ROOM, decode_advert};
use crate::device::{Device, Stat};
use crate::memory::Buffer;
use crate::verbs::{Advert, Arrival};

/// How many pieces are pulled ahead of the reader.
const PULL_AHEAD: usize = 4;

#[derive(Default)]
pub(super) struct Inbound {
    stream: VecDeque<Part>,
    /// Each advert passes through these three, in order.
    advertised: VecDeque<Advert>,
    reading: VecDeque<Landing>,
    pulled: VecDeque<Bytes>,
    /// The bytes of `reading` and `pulled`.
    ahead: usize,
    /// Pulls start only while `ahead` is less. Each read sets it anew, so that nothing more is
    /// pulled for a reader that has paused.
    pub room: usize,
    pub buffer: ReadBuffer,
    unseen: bool,
    pub ended: bool,
    end_seen: bool,
}

enum Part {
    /// The first so many bytes of a SEND.
    Sent(Arrival, usize, Stamp),
    /// The next piece that is pulled.
    Advertised,
}

enum Landing {
    /// The handler gets this very buffer.
    Final,
    Transit,
}

impl Inbound {
    /// Takes a data SEND, of which the peer may have `allowed` with an advert under way.
    pub fn push(
        &mut self,
        arrival: Arrival,
        stamp: Stamp,
        allowed: usize,
        piece_len: usize,
    ) -> Result<(), &'static str> {
        let (len, advert) = match arrival.split_last_chunk() {
            _ if !stamp.advert => (arrival.len(), None),
            Some((data, advert)) => (data.len(), Some(decode_advert(*advert))),
            None => return Err("an advert is cut short"),
        };
        self.stream.push_back(Part::Sent(arrival, len, stamp));
        self.unseen = true;
        if let Some(advert) = advert {
            if !(1..=piece_len).contains(&(advert.span.len as usize)) {
                return Err("an advert is empty or longer than agreed");
            }
            if self.advertised.len() + self.reading.len() >= allowed {
                return Err("the peer has too many adverts out");
            }
            self.stream.push_back(Part::Advertised);
            self.advertised.push_back(advert);
        }
        Ok(())
    }

    /// Whether there is news for the reader since this or a read last looked.
    pub fn has_unseen(&mut self) -> bool {
        let newly_ended = self.ended && !std::mem::replace(&mut self.end_seen, true);
        std::mem::take(&mut self.unseen) || newly_ended
    }

    pub fn has_input(&self) -> bool {
        !self.stream.is_empty()
    }

    pub fn footprint(&self) -> usize {
        self.buffer.footprint() + self.ahead
    }

    pub fn start_pulls(&mut self, conduit: &mut Conduit, waker: &Waker) {
        let room = std::mem::take(&mut self.room);
        while let Some(&advert) = self.advertised.front()
            && self.ahead < room
            && self.reading.len() + self.pulled.len() < PULL_AHEAD
            && conduit.pair.room() > RESERVED_ROOM
        {
            let (device, len) = (&conduit.device, advert.span.len as usize);
            let (buffer, landing) = match device.bulk.take(len, None) {
                Some(buffer) => (buffer, Landing::Final),
                None => match device.transit.take(len, Some(waker)) {
                    Some(buffer) => (buffer, Landing::Transit),
                    None => break,
                },
            };
            device.stats.add(Stat::Reads, 1);
            conduit.pair.read(buffer, advert);
            self.advertised.pop_front();
            self.reading.push_back(landing);
            self.ahead += len;
        }
    }

    pub fn finish_pull(&mut self, buffer: Buffer, device: &Device) {
        self.unseen = true;
        self.pulled.push_back(match self.reading.pop_front() {
            Some(Landing::Final) => Bytes::from_owner(buffer),
            _ => {
                device.stats.add(Stat::BulkBytesCopied, buffer.len());
                Bytes::copy_from_slice(&buffer)
            }
        });
    }

    pub fn poll_read(
        &mut self,
        wanted: usize,
        credits: &mut Credits,
        conduit: &mut Conduit,
    ) -> Poll<Result<Bytes, Error>> {
        self.unseen = false;
        let stream = &mut self.stream;
        match stream.front() {
            None if self.ended => Poll::Ready(Err(Error::PeerClosed)),
            None => Poll::Pending,
            Some(Part::Advertised) if !self.buffer.is_filling() => {
                let Some(piece) = self.pulled.pop_front() else { return Poll::Pending };
                stream.pop_front();
                // The piece uses up room that the reader had counted on.
                (self.ahead, self.room) =
                    (self.ahead - piece.len(), self.room.saturating_sub(piece.len()));
                Poll::Ready(Ok(piece))
            }
            Some(_) => {
                // What comes before a pulled piece can't wait for more to join it.
                let has_adverts = stream.iter().any(|part| matches!(part, Part::Advertised));
                let read = self.buffer.poll_fill(if has_adverts { 0 } else { wanted }, |chunk| {
                    if stream.is_empty() {
                        return Poll::Pending;
                    }
                    copy_out(stream, chunk, credits, conduit);
                    Poll::Ready(Ok(()))
                });
                // Such a part of a long payload would keep a chunk alive that it does not fill.
                let is_sparse = has_adverts && wanted > 0;
                read.map_ok(|bytes| if is_sparse { Bytes::copy_from_slice(&bytes) } else { bytes })
            }
        }
    }
}

/// SENDs are copied, so that what the handler keeps can never starve the receive queue.
fn copy_out(
    stream: &mut VecDeque<Part>,
    chunk: &mut BytesMut,
    credits: &mut Credits,
    conduit: &mut Conduit,
) {
    let start = chunk.len();
    let mut crowded = false;
    while let Some(&Part::Sent(ref arrival, len, stamp)) = stream.front()
        && len <= chunk.capacity() - chunk.len()
    {
        chunk.extend_from_slice(&arrival[..len]);
        // This posts the buffer again, which must come before its credit.
        stream.pop_front();
        crowded |= credits.consumed(stamp, &mut conduit.lease);
    }
    conduit.device.stats.add(Stat::SendBytesCopied, chunk.len() - start);
    if crowded {
        conduit.device.recall_credits();
    }
}
