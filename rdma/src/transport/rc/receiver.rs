//! The receiving half of the RC transport. It posts the RDMA READs, and puts their results and the
//! received SENDs back into one ordered byte stream.
//!
//! Each `RemoteBuf` passes through three queues, in order:
//!
//! | Queue | Entered in | Holds |
//! | --- | --- | --- |
//! | `reads_to_post` | [`Receiver::on_data_send`] | The `RemoteBuf` |
//! | `reads_in_flight` | [`Receiver::push_reads`] | The kind of target, which the QP owns |
//! | `reads_completed` | [`Receiver::on_read_completed`] | The bytes |
//!
//! Meanwhile a [`StreamPart::Read`] keeps its place among the SENDs. [`Receiver::poll_read`] takes
//! the bytes when that place reaches the front.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::{Bytes, BytesMut};
use osd_net_msgr::Error;
use osd_net_msgr::transport::ReadBuffer;

use super::credits::Credits;
use super::imm_data::ImmData;
use super::limits::RESERVED_FOR_CONTROL;
use super::remote_buf;
use crate::device::{Device, Stat};
use crate::memory::Buffer;
use crate::transport::qp_handle::QpHandle;
use crate::verbs::{RecvBuf, RemoteBuf};

/// How many READs may be in flight or completed before the session has taken their bytes.
const MAX_READ_AHEAD: usize = 4;

#[derive(Default)]
pub(super) struct Receiver {
    /// The parts of the stream that the session has not read, in order.
    stream: VecDeque<StreamPart>,
    reads_to_post: VecDeque<RemoteBuf>,
    reads_in_flight: VecDeque<ReadTarget>,
    reads_completed: VecDeque<Bytes>,
    /// The total length of `reads_in_flight` and `reads_completed`.
    read_ahead_bytes: usize,
    /// A READ is posted only while `read_ahead_bytes` is below this. `poll_read` sets the limit and
    /// `push_reads` resets it to 0, so nothing more is fetched for a session that has paused.
    read_ahead_limit: usize,
    /// SENDs are copied into this. It reads into a chunk of memory that the worker's links share.
    read_buffer: ReadBuffer,
    /// Whether input has arrived since the last `poll_read` or `take_new_input`.
    has_new_input: bool,
    end_of_stream: bool,
    /// Whether `take_new_input` has reported the end of the stream.
    end_reported: bool,
}

enum StreamPart {
    /// A data SEND. Its first `data_len` bytes belong to the stream, and any others are a
    /// `RemoteBuf`.
    Send { buf: RecvBuf, data_len: usize, imm: ImmData },
    /// The bytes of the oldest READ that the session has not taken.
    Read,
}

/// The pool that a READ's target buffer came from.
enum ReadTarget {
    /// The buffer itself becomes part of the payload.
    Bulk,
    /// The bytes are copied to the heap, and the buffer is freed at once.
    Bounce,
}

impl Receiver {
    /// Appends a data SEND to the stream. An error is a protocol violation.
    ///
    /// The peer may have at most `max_unread` `RemoteBuf`s whose READs have not completed, each of
    /// at most `max_read_len` bytes.
    pub(super) fn on_data_send(
        &mut self,
        buf: RecvBuf,
        imm: ImmData,
        max_unread: usize,
        max_read_len: usize,
    ) -> Result<(), &'static str> {
        let (data_len, remote) = match buf.split_last_chunk() {
            _ if !imm.has_remote_buf => (buf.len(), None),
            Some((data, encoded)) => (data.len(), Some(remote_buf::decode(*encoded))),
            None => return Err("a SEND is too short for its remote buffer descriptor"),
        };
        self.stream.push_back(StreamPart::Send { buf, data_len, imm });
        self.has_new_input = true;
        if let Some(remote) = remote {
            if !(1..=max_read_len).contains(&(remote.length as usize)) {
                return Err("a remote buffer is empty or longer than agreed");
            }
            if self.reads_to_post.len() + self.reads_in_flight.len() >= max_unread {
                return Err("the peer has too many remote buffers outstanding");
            }
            self.stream.push_back(StreamPart::Read);
            self.reads_to_post.push_back(remote);
        }
        Ok(())
    }

    pub(super) fn on_end_of_stream(&mut self) {
        self.end_of_stream = true;
    }

    /// Pushes READs for the queued `RemoteBuf`s, as far as the read-ahead limits and the send queue
    /// allow. If both pools are full, the bounce pool wakes `waker` when it has room.
    pub(super) fn push_reads(&mut self, handle: &mut QpHandle, waker: &Waker) {
        let limit = std::mem::take(&mut self.read_ahead_limit);
        while let Some(&remote) = self.reads_to_post.front()
            && self.read_ahead_bytes < limit
            && self.reads_in_flight.len() + self.reads_completed.len() < MAX_READ_AHEAD
            && handle.qp.send_queue_space() > RESERVED_FOR_CONTROL
        {
            let (pools, len) = (&handle.device.pools, remote.length as usize);
            let (buffer, target) = if let Some(buffer) = pools.bulk.alloc(len, None) {
                (buffer, ReadTarget::Bulk)
            } else if let Some(buffer) = pools.bounce.alloc(len, Some(waker)) {
                (buffer, ReadTarget::Bounce)
            } else {
                break;
            };
            handle.device.stats.add(Stat::Reads, 1);
            handle.qp.push_rdma_read(buffer, remote);
            self.reads_to_post.pop_front();
            self.reads_in_flight.push_back(target);
            self.read_ahead_bytes += len;
        }
    }

    /// Takes the target buffer of the oldest READ in flight, which has completed.
    pub(super) fn on_read_completed(&mut self, buffer: Buffer, device: &Device) {
        self.has_new_input = true;
        self.reads_completed.push_back(match self.reads_in_flight.pop_front() {
            Some(ReadTarget::Bulk) => Bytes::from_owner(buffer),
            Some(ReadTarget::Bounce) | None => {
                device.stats.add(Stat::BulkBytesCopied, buffer.len());
                Bytes::copy_from_slice(&buffer)
            }
        });
    }

    /// Returns the next bytes of the stream. The session has no use for fewer than `wanted` bytes,
    /// and has room for `max`.
    ///
    /// This registers no waker. The caller has done so by taking the QP's events.
    pub(super) fn poll_read(
        &mut self,
        wanted: usize,
        max: usize,
        credits: &mut Credits,
        handle: &mut QpHandle,
    ) -> Poll<Result<Bytes, Error>> {
        self.read_ahead_limit = max;
        self.has_new_input = false;
        let stream = &mut self.stream;
        match stream.front() {
            None if self.end_of_stream => Poll::Ready(Err(Error::PeerClosed)),
            None => Poll::Pending,
            // Any bytes that `read_buffer` still holds come earlier in the stream.
            Some(StreamPart::Read) if !self.read_buffer.is_filling() => {
                let Some(piece) = self.reads_completed.pop_front() else { return Poll::Pending };
                stream.pop_front();
                self.read_ahead_bytes -= piece.len();
                // The piece uses up part of the room that the session offered.
                self.read_ahead_limit = max.saturating_sub(piece.len());
                Poll::Ready(Ok(piece))
            }
            Some(_) => {
                // The bytes before a READ must not wait for the chunk to fill, because what follows
                // them is not copied into it.
                let read_follows = stream.iter().any(|part| matches!(part, StreamPart::Read));
                let min_len = if read_follows { 0 } else { wanted };
                let filled = self.read_buffer.poll_fill(min_len, |chunk| {
                    if stream.is_empty() {
                        return Poll::Pending;
                    }
                    copy_sends(stream, chunk, credits, handle);
                    Poll::Ready(Ok(()))
                });
                // If those bytes are part of a long payload, they would keep a nearly empty chunk
                // alive for as long as the payload lives. So they get an allocation of their own.
                let would_pin_chunk = read_follows && wanted > 0;
                filled.map_ok(
                    |bytes| if would_pin_chunk { Bytes::copy_from_slice(&bytes) } else { bytes },
                )
            }
        }
    }

    /// Returns whether input, or the end of the stream, has arrived that the session has not been
    /// told about. Each arrival is reported once.
    pub(super) fn take_new_input(&mut self) -> bool {
        let newly_ended = self.end_of_stream && !std::mem::replace(&mut self.end_reported, true);
        std::mem::take(&mut self.has_new_input) || newly_ended
    }

    pub(super) fn has_input(&self) -> bool {
        !self.stream.is_empty()
    }

    /// Returns the memory that is held for bytes which the session has not read yet.
    pub(super) fn footprint(&self) -> usize {
        self.read_buffer.footprint() + self.read_ahead_bytes
    }

    /// Stops sharing the worker's chunk until the next read.
    pub(super) fn unshare(&mut self) {
        self.read_buffer.unshare();
    }
}

/// Copies whole SENDs from the front of `stream` into `chunk`, and grants their credits again.
///
/// SENDs are copied so that a handler which keeps its messages can never starve the SRQ.
fn copy_sends(
    stream: &mut VecDeque<StreamPart>,
    chunk: &mut BytesMut,
    credits: &mut Credits,
    handle: &mut QpHandle,
) {
    let start = chunk.len();
    let mut needs_recall = false;
    while let Some(&StreamPart::Send { ref buf, data_len, imm }) = stream.front()
        && data_len <= chunk.capacity() - chunk.len()
    {
        chunk.extend_from_slice(&buf[..data_len]);
        // Dropping the `RecvBuf` reposts it, which must happen before its credit is granted.
        stream.pop_front();
        needs_recall |= credits.on_data_consumed(imm, &mut handle.lease);
    }
    handle.device.stats.add(Stat::SendBytesCopied, chunk.len() - start);
    if needs_recall {
        handle.device.recall_credits();
    }
}
