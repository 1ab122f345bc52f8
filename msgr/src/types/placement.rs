//! What the embedder asks of the payloads that a messenger receives.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

/// Memory that goes back to its owner when it is dropped.
pub trait PooledBuffer: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + Sync> PooledBuffer for T {}

/// Gives the embedder's own memory for about this many bytes, if it has any.
pub type Lender = Arc<dyn Fn(usize) -> Option<Box<dyn PooledBuffer>> + Send + Sync>;

/// Gives the offset to place a message's data for, out of the message's type and its middle, which are not verified yet.
pub type Locator = fn(u16, &Bytes) -> Option<u64>;

/// Where large payloads go, and which checksums they keep.
#[derive(Clone, Default)]
pub struct Placement {
    /// Without this, or if it has nothing, the memory is the worker's.
    pub(crate) lender: Option<Lender>,
    /// Whether the pass that checks a frame also makes a checksum for each block.
    pub block_checksums: bool,
    /// This is asked where a message has a middle, and its header gives no offset.
    pub locator: Option<Locator>,
}

impl Placement {
    /// Sets the lender.
    pub fn lend_with<B: PooledBuffer + 'static>(
        &mut self,
        lend: impl Fn(usize) -> Option<B> + Send + Sync + 'static,
    ) {
        self.lender = Some(Arc::new(move |len| Some(Box::new(lend(len)?))));
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Placement")
            .field("lender", &self.lender.is_some())
            .field("block_checksums", &self.block_checksums)
            .finish()
    }
}
