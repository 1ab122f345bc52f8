//! Memory for a payload that a disk can fill, and that RDMA can send without a copy.
//!
//! The memory still holds the payloads of other peers when it is allocated. A [`Buffer`]
//! therefore shows and sends only its first `len` bytes, and `len` grows only over bytes that have
//! just been written.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;

use crate::transport::BufferPool;
use crate::types::pages::{PAGE, Pages};
use crate::{Payload, PooledBuffer};

/// Writable memory for a payload, with a fixed capacity. From 4 KiB on it begins at a page boundary, so `O_DIRECT`
/// can read into it.
///
/// [`Connection::buffer`](crate::Connection::buffer) returns one that is full of zeros, to be used as
/// a slice. [`Connection::buffer_with_capacity`](crate::Connection::buffer_with_capacity) returns an
/// empty one, to which [`io::Write`] and [`read_from`](Self::read_from) append.
///
/// Turn it into a [`Payload`] or [`Bytes`] to send it. A registered buffer returns to the device's
/// pool only when the last clone of those is dropped.
pub struct Buffer {
    memory: Memory,
    len: usize,
}

enum Memory {
    Heap(Vec<u8>),
    Aligned(Pages),
    Registered(Box<dyn PooledBuffer>),
}

impl Buffer {
    pub(super) fn empty(pool: Option<Arc<dyn BufferPool>>, capacity: usize) -> Self {
        let pooled = pool.and_then(|pool| pool.allocate(capacity));
        let memory = match pooled {
            Some(pooled) => Memory::Registered(pooled),
            None if capacity >= PAGE => Memory::Aligned(Pages::new(capacity)),
            None => Memory::Heap(vec![0; capacity]),
        };
        Self { memory, len: 0 }
    }

    /// Extends the buffer to its capacity with zeros.
    pub(super) fn padded(mut self) -> Self {
        self.spare().fill(0);
        Self { len: self.capacity(), ..self }
    }

    /// Returns whether the buffer lies in a memory region that is registered with an RDMA device.
    pub fn is_registered(&self) -> bool {
        matches!(self.memory, Memory::Registered(_))
    }

    /// Returns the most bytes that the buffer can hold.
    pub fn capacity(&self) -> usize {
        self.memory.as_ref().len()
    }

    /// Appends from a file, pipe or socket until the buffer is full or the input ends, and returns
    /// the number of bytes appended. The kernel writes them straight into the buffer.
    ///
    /// # Errors
    /// Fails as `read(2)` does. What was read before the error stays in the buffer.
    pub fn read_from(&mut self, input: impl AsFd) -> io::Result<usize> {
        self.append_with(|spare, _| rustix::io::read(&input, spare))
    }

    /// Appends a file's bytes from `offset` on, until the buffer is full or the file ends, and
    /// returns the number of bytes appended. The file's position does not move.
    ///
    /// # Errors
    /// Fails as `pread(2)` does. What was read before the error stays in the buffer.
    pub fn read_at(&mut self, file: impl AsFd, offset: u64) -> io::Result<usize> {
        self.append_with(|spare, done| {
            rustix::io::pread(&file, spare, offset.saturating_add(done as u64))
        })
    }

    /// Returns the address of the first byte that has not been written, for a disk that fills the buffer by itself. The
    /// address stays the same when the buffer is moved. Do not read there: the bytes may be another peer's.
    pub fn spare_ptr(&mut self) -> *mut u8 {
        self.spare().as_mut_ptr()
    }

    /// Appends the `count` bytes that have been written to [`spare_ptr`](Self::spare_ptr).
    ///
    /// # Safety
    /// All those bytes must have been written, or the buffer shows what its last user wrote.
    ///
    /// # Panics
    /// Panics if the buffer has no room for so many.
    #[allow(unsafe_code, reason = "on a Zen 5, clearing first costs a quarter to half of a copy")]
    pub unsafe fn assume_written(&mut self, count: usize) {
        self.len += self.spare()[..count].len();
    }

    /// Only a system call may serve as `read`, because it is trusted to write the bytes that it counts.
    fn append_with(
        &mut self,
        read: impl Fn(&mut [u8], usize) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        let start = self.len;
        while self.len < self.capacity() {
            let done = self.len - start;
            match rustix::io::retry_on_intr(|| read(self.spare(), done))? {
                0 => break,
                count => self.len += count,
            }
        }
        Ok(self.len - start)
    }

    fn spare(&mut self) -> &mut [u8] {
        &mut self.memory.as_mut()[self.len..]
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Aligned(pages) => pages.as_ref(),
            Self::Registered(pooled) => (**pooled).as_ref(),
        }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Aligned(pages) => pages.as_mut(),
            Self::Registered(pooled) => (**pooled).as_mut(),
        }
    }
}

/// A write appends as many bytes as fit, and so returns 0 once the buffer is full.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.spare().write(bytes)?;
        self.len += count;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.as_ref()[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.as_mut()[..self.len]
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        let mut bytes = match buffer.memory {
            Memory::Heap(bytes) => bytes.into(),
            pooled => Bytes::from_owner(pooled),
        };
        bytes.truncate(buffer.len);
        bytes
    }
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Self {
        let mut payload = Self::new();
        match &buffer.memory {
            Memory::Aligned(pages) if buffer.len > 0 => {
                let footprint = pages.footprint();
                payload.push_part_of(buffer.into(), footprint);
            }
            _ => payload.push(buffer.into()),
        }
        payload
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
