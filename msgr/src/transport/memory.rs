//! Registered memory, as far as [`Connection::buffer`](crate::Connection::buffer) needs to know it.

use std::sync::Arc;

use crate::PooledBuffer;

/// A pool of memory that is registered with an RDMA device.
pub trait BufferPool: Send + Sync {
    /// Returns a buffer of exactly `len` bytes, or `None` if the pool has no room. The buffer still
    /// holds what its last user wrote, which [`Buffer`](crate::Buffer) hides.
    fn allocate(self: Arc<Self>, len: usize) -> Option<Box<dyn PooledBuffer>>;
}
