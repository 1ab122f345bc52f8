//! A value whose changes tasks can wait for.

use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// A shared value whose changes tasks can wait for. They are woken in a fixed order. tokio's `watch` wakes
/// them in a random one, which no seed controls, so a simulation could not be repeated with it.
#[derive(Default)]
pub struct Watched<T> {
    value: RwLock<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    /// Makes one with this first value.
    pub fn new(value: T) -> Self {
        Self { value: value.into(), changed: Notify::new() }
    }

    /// Looks at the value, which cannot change meanwhile.
    #[inline]
    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.value.read())
    }

    /// Returns a copy of the value.
    #[inline]
    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.read(T::clone)
    }

    /// Changes the value, and wakes the tasks that wait for that.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.write());
        self.changed.notify_waiters();
        result
    }

    /// Replaces the value. The old one is dropped with no lock held.
    pub fn set(&self, value: T) {
        drop(self.update(|old| std::mem::replace(old, value)));
    }

    /// Returns a future that ends at the first change after this call. Call it before you read the value.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Waits until `find` gives a result for the value.
    pub async fn wait_for<R>(&self, mut find: impl FnMut(&T) -> Option<R>) -> R {
        loop {
            let changed = self.changed();
            if let Some(found) = self.read(&mut find) {
                return found;
            }
            changed.await;
        }
    }
}
