//! Tells a message's sender when the message has left the send queue.

use std::fmt;
use std::sync::Arc;

/// The sender of messages that have a [`Receipt`].
pub trait ReceiptHolder: Send + Sync {
    /// Takes word that the message with this key has been written, acknowledged or discarded.
    fn message_has_left(&self, key: usize);
}

/// Calls its holder when it is dropped. The default has no holder.
///
/// A receipt is no part of a message's value. So a clone has no holder, and any two are equal.
#[derive(Default)]
pub struct Receipt(Option<(Arc<dyn ReceiptHolder>, usize)>);

impl Receipt {
    /// Makes a receipt that gives `holder` this key.
    #[inline]
    pub fn new(holder: Arc<dyn ReceiptHolder>, key: usize) -> Self {
        Self(Some((holder, key)))
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        if let Some((holder, key)) = &self.0 {
            holder.message_has_left(*key);
        }
    }
}

impl Clone for Receipt {
    fn clone(&self) -> Self {
        Self(None)
    }
}

impl PartialEq for Receipt {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Receipt {}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Receipt")
    }
}
