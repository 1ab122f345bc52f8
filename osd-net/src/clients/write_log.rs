//! Remembers the results of recent writes, so that one which is sent again does not run again.
//!
//! Ceph keeps the same in each PG's log. This log is in memory, so it ends with the process.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

use super::dispatch::send_reply;
use crate::Connection;
use crate::messages::{KeptReply, OsdOp, OsdOpReply, RequestId};

/// An object's writes all fall into one shard, which holds about as many as a PG's log in Ceph: 3,000.
const SHARDS: usize = 64;
const SHARD_BYTES: usize = 640 << 10;

/// The bytes that an entry takes besides its reply.
const ENTRY_OVERHEAD: usize = 144;

pub(super) struct WriteLog([Mutex<Shard>; SHARDS]);

/// A client chooses its ids, so the pool and the hash keep one from matching another object's write.
type Key = (i64, u32, RequestId);

fn key(id: RequestId, request: &OsdOp) -> Key {
    (request.pool(), request.hash(), id)
}

#[derive(Default)]
struct Shard {
    writes: HashMap<Key, Write>,
    /// The writes that are done, oldest first.
    done: VecDeque<Key>,
    bytes: usize,
}

enum Write {
    /// This holds the latest attempt that has arrived meanwhile. Its client awaits only that one.
    Running(Option<Box<(Connection, OsdOp)>>),
    Done(KeptReply),
}

impl WriteLog {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    fn shard(&self, request: &OsdOp) -> &Mutex<Shard> {
        &self.0[request.hash() as usize % SHARDS]
    }

    /// Returns the request if it is new. Otherwise it gets the first attempt's reply, now or later.
    pub(super) fn begin(
        &self,
        id: RequestId,
        connection: &Connection,
        request: OsdOp,
    ) -> Option<OsdOp> {
        match self.shard(&request).lock().writes.entry(key(id, &request)) {
            Entry::Vacant(entry) => {
                entry.insert(Write::Running(None));
                return Some(request);
            }
            Entry::Occupied(mut entry) => match entry.get_mut() {
                Write::Done(kept) => {
                    send_reply(connection, &request, OsdOpReply::repeating(&request, kept))
                }
                Write::Running(Some(latest)) if latest.1.attempt() > request.attempt() => {}
                Write::Running(latest) => *latest = Some(Box::new((connection.clone(), request))),
            },
        }
        None
    }

    /// Records a write's reply, and gives it to an attempt that waits.
    pub(super) fn finish(&self, id: RequestId, request: &OsdOp, reply: &OsdOpReply) {
        let (kept, mut shard) = (reply.to_kept(), self.shard(request).lock());
        shard.bytes += ENTRY_OVERHEAD + kept.cost();
        shard.done.push_back(key(id, request));
        if let Some(Write::Running(Some(latest))) =
            shard.writes.insert(key(id, request), Write::Done(kept.clone()))
        {
            send_reply(&latest.0, &latest.1, OsdOpReply::repeating(&latest.1, &kept));
        }
        while shard.bytes > SHARD_BYTES
            && let Some(oldest) = shard.done.pop_front()
        {
            if let Some(Write::Done(kept)) = shard.writes.remove(&oldest) {
                shard.bytes -= ENTRY_OVERHEAD + kept.cost();
            }
        }
    }

    /// Forgets a write that has not run. An attempt that waits for it must be sent again.
    pub(super) fn abandon(&self, id: RequestId, request: &OsdOp) {
        if let Some(Write::Running(Some(latest))) =
            self.shard(request).lock().writes.remove(&key(id, request))
        {
            latest.0.mark_down();
        }
    }
}
