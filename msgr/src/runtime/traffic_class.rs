//! [`Bandwidth`] and [`TrafficClass`], with which an embedder gives traffic a rate or a weight.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::clock;
use crate::fairness::{Class, Shaper};

/// A rate that classes of traffic share, across connections and workers. Clones are the same rate.
///
/// To limit one class, give it a bandwidth of its own. To weigh several against each other, give them one, with
/// the rate of whatever they compete for, such as the network card. Traffic without a class is not counted.
#[derive(Clone)]
pub struct Bandwidth(Arc<Mutex<Shaper>>);

impl Bandwidth {
    /// Makes a bandwidth. A rate of 0 counts as 1.
    pub fn new(bytes_per_second: u64) -> Self {
        Self(Arc::new(Shaper::new(bytes_per_second.max(1), clock::now()).into()))
    }

    /// Changes the rate, for all its classes.
    pub fn set_rate(&self, bytes_per_second: u64) {
        self.0.lock().set_rate(bytes_per_second.max(1), clock::now());
    }

    /// Makes a class. While the classes want more than the rate, they share it in proportion to their weights, and
    /// what one leaves goes to the others. A weight of 0 counts as 1.
    pub fn class(&self, weight: u32) -> TrafficClass {
        let class = self.0.lock().add_class(weight.max(1)).into();
        TrafficClass(Arc::new(Shared { bandwidth: self.clone(), class, first: Default::default() }))
    }
}

/// One class of a [`Bandwidth`], such as recovery or one tenant. Clones are the same class.
///
/// Either give it whole connections with [`Connection::set_class`](crate::Connection::set_class), or call
/// [`admit`](Self::admit) before you send each of its messages.
#[derive(Clone)]
pub struct TrafficClass(Arc<Shared>);

struct Shared {
    bandwidth: Bandwidth,
    class: Mutex<Class>,
    /// The class's first waiter holds this, and the others queue for it in order.
    first: tokio::sync::Mutex<()>,
}

impl TrafficClass {
    /// Waits until the class may send `bytes`, and counts them. Callers go in the order in which they came. The
    /// caller's runtime must have tokio's timers.
    pub async fn admit(&self, bytes: usize) {
        let _first = self.0.first.lock().await;
        while let Err(at) = self.with(|shaper, class| shaper.try_pass(class, bytes, clock::now())) {
            tokio::time::sleep_until(at.into()).await;
        }
    }

    /// Changes the class's weight.
    pub fn set_weight(&self, weight: u32) {
        self.0.class.lock().weight = weight.max(1);
    }

    /// Counts bytes that could not wait.
    pub(super) fn charge(&self, bytes: usize) {
        self.with(|shaper, class| shaper.charge(class, bytes, clock::now()));
    }

    fn with<T>(&self, work: impl FnOnce(&mut Shaper, &mut Class) -> T) -> T {
        work(&mut self.0.bandwidth.0.lock(), &mut self.0.class.lock())
    }
}

impl fmt::Debug for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bandwidth({} bytes per second)", self.0.lock().bytes_per_second)
    }
}

impl fmt::Debug for TrafficClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weight = self.0.class.lock().weight;
        write!(f, "TrafficClass(weight {weight} of {:?})", self.0.bandwidth)
    }
}
