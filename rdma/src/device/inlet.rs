//! The queue from the polling thread to one queue pair's task.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use parking_lot::Mutex;

use super::lender::LARGEST_LEASE;
use crate::dispatcher::Site;
use crate::verbs::Done;

pub(crate) struct Inlet {
    /// The port and address that the pair depends on.
    pub site: Site,
    pub has_datagrams: bool,
    state: Mutex<(News, Option<Waker>)>,
    last_receive: AtomicBool,
}

/// What has happened to a pair since its task last looked.
#[derive(Default)]
pub(crate) struct News {
    pub done: Vec<Done>,
    pub failure: Option<String>,
    /// Other peers are short of credits.
    pub recall: bool,
    arrivals: usize,
}

impl Inlet {
    pub fn new(site: Site) -> Self {
        Self {
            site,
            has_datagrams: false,
            state: Mutex::default(),
            last_receive: AtomicBool::new(false),
        }
    }

    pub fn for_datagrams(self) -> Self {
        Self { has_datagrams: true, ..self }
    }

    /// Swaps the news for `empty`, and has `waker` woken by the next.
    pub fn collect(&self, empty: &mut News, waker: &Waker) {
        let (news, registered) = &mut *self.state.lock();
        std::mem::swap(news, empty);
        news.arrivals = 0;
        if !registered.as_ref().is_some_and(|it| it.will_wake(waker)) {
            *registered = Some(waker.clone());
        }
    }

    /// Gives the waker to wake, unless that has been given already.
    pub fn push(&self, done: Done) -> Option<Waker> {
        self.tell(|news| {
            // The task checks credits, but only when it runs. Others need these buffers now.
            news.arrivals += usize::from(matches!(done, Done::Arrived(_)));
            if news.arrivals > LARGEST_LEASE && matches!(done, Done::Arrived(_)) {
                news.done.retain(|done| !matches!(done, Done::Arrived(_)));
                news.failure.get_or_insert_with(|| "the peer ignores its credits".into());
            } else {
                news.done.push(done);
            }
        })
    }

    pub fn fail(&self, reason: String) {
        self.tell(|news| _ = news.failure.get_or_insert(reason)).into_iter().for_each(Waker::wake);
    }

    pub fn recall(&self) {
        self.tell(|news| news.recall = true).into_iter().for_each(Waker::wake);
    }

    pub fn note_last_receive(&self) {
        self.last_receive.store(true, Ordering::Release);
    }

    pub fn saw_last_receive(&self) -> bool {
        self.last_receive.load(Ordering::Acquire)
    }

    fn tell(&self, add: impl FnOnce(&mut News)) -> Option<Waker> {
        let (news, waker) = &mut *self.state.lock();
        add(news);
        waker.take()
    }
}
