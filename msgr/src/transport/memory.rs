//! Registered memory, as far as [`Connection::buffer`](crate::Connection::buffer) needs to know it.

use std::sync::Arc;

/// A pool of memory that is registered with an RDMA device.
pub trait BufferPool: Send + Sync {
    /// Returns a buffer of exactly `len` bytes, or `None` if the pool has no room. The buffer still
    /// holds what its last user wrote, which [`Buffer`](crate::Buffer) hides.
    fn allocate(self: Arc<Self>, len: usize) -> Option<Box<dyn PooledBuffer>>;
}

/// A buffer that returns to its pool when it is dropped.
pub trait PooledBuffer: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + Sync> PooledBuffer for T {}
