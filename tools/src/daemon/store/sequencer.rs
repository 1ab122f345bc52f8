//! Runs one object's jobs one at a time and in their order, as Ceph's `OpSequencer` does. It blocks no thread.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use osd_net::osd::OsdOp;
use parking_lot::Mutex;
use tokio::sync::oneshot;

const SHARDS: usize = 32;

#[derive(Default)]
pub(super) struct Sequencer {
    /// Each object that has a job has an entry, by a hash of its name. It holds those that wait behind that job.
    waiting: [Mutex<HashMap<u64, VecDeque<oneshot::Sender<()>>>>; SHARDS],
    hasher: RandomState,
}

/// A job's place in its object's order. Dropping it lets the next job run.
pub(super) struct Turn {
    sequencer: Arc<Sequencer>,
    object: u64,
    /// This is set while an earlier job has the object.
    earlier: Option<oneshot::Receiver<()>>,
}

impl Sequencer {
    fn hash(&self, op: &OsdOp) -> u64 {
        self.hasher.hash_one((op.pool(), op.namespace(), op.object()))
    }

    /// Returns whether the request's object has a job.
    pub(super) fn is_busy(&self, op: &OsdOp) -> bool {
        let object = self.hash(op);
        self.waiting[object as usize % SHARDS].lock().contains_key(&object)
    }

    /// Puts a job behind all earlier ones for its object.
    pub(super) fn enter(self: &Arc<Self>, op: &OsdOp) -> Turn {
        let object = self.hash(op);
        let earlier = match self.waiting[object as usize % SHARDS].lock().entry(object) {
            Entry::Vacant(entry) => {
                entry.insert(VecDeque::new());
                None
            }
            Entry::Occupied(mut entry) => {
                let (sender, receiver) = oneshot::channel();
                entry.get_mut().push_back(sender);
                Some(receiver)
            }
        };
        Turn { sequencer: self.clone(), object, earlier }
    }
}

impl Turn {
    pub(super) fn has_come(&self) -> bool {
        self.earlier.is_none()
    }

    pub(super) async fn wait(&mut self) {
        if let Some(earlier) = &mut self.earlier {
            let _ = earlier.await;
            self.earlier = None;
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut shard = self.sequencer.waiting[self.object as usize % SHARDS].lock();
        // A job that is dropped before its turn only leaves a sender that fails.
        if self.earlier.take().is_some_and(|mut earlier| earlier.try_recv().is_err()) {
            return;
        }
        let Entry::Occupied(mut entry) = shard.entry(self.object) else { return };
        if !std::iter::from_fn(|| entry.get_mut().pop_front()).any(|next| next.send(()).is_ok()) {
            entry.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use osd_net::osd::Operation;

    use super::*;

    #[test]
    fn turns_pass_in_order_over_jobs_that_were_dropped() {
        let sequencer = Arc::new(Sequencer::default());
        let enter = |name| sequencer.enter(&OsdOp::with_operations(1, name, [Operation::Stat]));
        let is_next = |turn: &Turn| turn.earlier.as_ref().is_some_and(|it| !it.is_empty());
        let [first, second, third, fourth, other] = ["a", "a", "a", "a", "b"].map(enter);
        assert!(first.has_come() && other.has_come() && !second.has_come());
        drop((second, first));
        assert!(is_next(&third) && !is_next(&fourth));
        drop(third);
        assert!(is_next(&fourth));
        drop((fourth, other));
        assert!(sequencer.waiting.iter().all(|shard| shard.lock().is_empty()));
    }
}
