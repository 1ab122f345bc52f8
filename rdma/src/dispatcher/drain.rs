//! A queue pair on its way out. Destroying it at once could swallow completions, and with them
//! buffers of the shared receive queue.

use std::task::Waker;
use std::time::{Duration, Instant};

use crate::channel::Holdings;
use crate::device::{News, Stat};
use crate::verbs::Done;

/// A pair is destroyed after this long, whatever has or hasn't come.
const DEADLINE: Duration = Duration::from_secs(2);

/// How long to wait for the last-receive event, which some devices never send.
const LAST_RECEIVE_GRACE: Duration = Duration::from_millis(100);

/// It is failed, takes its last receive, and then gets a marker whose completion is its last.
pub(super) struct Draining {
    holdings: Box<Holdings>,
    began: Instant,
    marked: bool,
}

impl Draining {
    pub fn new(mut holdings: Box<Holdings>) -> Self {
        if holdings.connected
            && let Err(error) = holdings.pair.fail()
        {
            tracing::debug!("cannot fail a queue pair: {error}");
        }
        Self { holdings, began: Instant::now(), marked: false }
    }

    /// Takes a step, and says whether the pair can be dropped.
    pub fn is_over(&mut self) -> bool {
        let Holdings { pair, inlet, device, connected, .. } = &mut *self.holdings;
        let mut news = News::default();
        inlet.collect(&mut news, Waker::noop());
        for done in news.done {
            if let Done::Finished(receipt) | Done::Failed { receipt: Some(receipt), .. } = done {
                pair.finish(&receipt).for_each(drop);
            }
        }
        let waited = self.began.elapsed();
        if *connected && !device.is_lost() && !(self.marked && pair.is_idle()) {
            if !self.marked && (inlet.saw_last_receive() || waited >= LAST_RECEIVE_GRACE) {
                self.marked = true;
                pair.drain()
                    .unwrap_or_else(|error| tracing::debug!("cannot drain a queue pair: {error}"));
            }
            if waited < DEADLINE {
                return false;
            }
            device.stats.add(Stat::DrainTimeouts, 1);
        }
        device.inlets.remove(&pair.number());
        true
    }
}
