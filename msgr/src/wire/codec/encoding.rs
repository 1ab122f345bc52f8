//! The encoder and the decoder.

use bytes::Bytes;

use crate::Error;

/// A longer list is refused. That is four times the PGs of the largest pool, and the omap keys of the largest request.
const MAX_LIST_LEN: u32 = 1 << 22;

/// The reason why some bytes cannot be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes end before the value does.
    #[error("the encoding ends too soon")]
    Truncated,
    /// The encoding is of a version that this release cannot read.
    #[error("version {1} of {0} is not supported")]
    Version(&'static str, u16),
    /// A field has a value that it cannot have.
    #[error("{0}")]
    Invalid(&'static str),
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::Protocol(error.to_string())
    }
}

/// A value that can be written in Ceph's encoding.
pub trait Encode {
    /// Appends the encoding.
    fn encode(&self, out: &mut Encoder);
}

/// A value that can be read from Ceph's encoding.
pub trait Decode: Sized {
    /// Reads one value.
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError>;
}

/// Builds an encoding.
#[derive(Debug)]
pub struct Encoder {
    bytes: Vec<u8>,
    features: u64,
}

/// The default gives each structure its newest version.
impl Default for Encoder {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl Encoder {
    /// Creates an encoder with capacity for `bytes`.
    #[inline]
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), features: u64::MAX }
    }

    /// Creates an encoder that gives each structure the version which a peer with these feature bits would send.
    pub fn for_features(features: u64) -> Self {
        Self { features, ..Self::default() }
    }

    /// Returns the feature bits of the reader.
    pub fn features(&self) -> u64 {
        self.features
    }

    /// Appends a value.
    #[inline]
    pub fn put(&mut self, value: impl Encode) -> &mut Self {
        value.encode(self);
        self
    }

    /// Appends bytes with no length before them.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// Appends a string or a buffer: its length, then its bytes.
    #[inline]
    pub fn blob(&mut self, bytes: &[u8]) -> &mut Self {
        self.put(bytes.len() as u32).raw(bytes)
    }

    /// Appends a structure that readers from version `compat` on can decode, as Ceph's
    /// `ENCODE_START` and `ENCODE_FINISH` do.
    #[inline]
    pub fn versioned(
        &mut self,
        version: u8,
        compat: u8,
        body: impl FnOnce(&mut Self),
    ) -> &mut Self {
        self.put(version).put(compat).put(0u32);
        let start = self.bytes.len();
        body(self);
        let len = (self.bytes.len() - start) as u32;
        self.bytes[start - 4..start].copy_from_slice(&len.to_le_bytes());
        self
    }

    /// Returns the encoding, and leaves the encoder empty.
    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

/// Reads an encoding. Each length is checked against the bytes that are left before it is used.
#[derive(Debug)]
pub struct Decoder<'a> {
    whole: &'a Bytes,
    rest: &'a [u8],
    copies_below: usize,
}

impl<'a> Decoder<'a> {
    /// Creates a decoder at the start of `bytes`. Each `Bytes` that it reads shares their memory.
    pub fn new(bytes: &'a Bytes) -> Self {
        Self { whole: bytes, rest: bytes, copies_below: 0 }
    }

    /// Makes the decoder copy each buffer under this length. A name that is kept then keeps no whole message alive.
    #[must_use]
    pub fn copying_below(self, len: usize) -> Self {
        Self { copies_below: len, ..self }
    }

    /// Returns a part of the input as a buffer that can outlive the decoder.
    #[inline]
    pub(super) fn keep(&self, part: &[u8]) -> Bytes {
        if part.len() < self.copies_below {
            Bytes::copy_from_slice(part)
        } else {
            self.whole.slice_ref(part)
        }
    }

    /// Reads the count of a list whose items have at least one byte each. It may be up to 4,194,304.
    pub fn count(&mut self) -> Result<u32, DecodeError> {
        Self::check_count(self.get()?, self.remaining())
    }

    /// Returns a list's count, if it is within that limit and `remaining` bytes can hold its items.
    #[doc(hidden)]
    pub fn check_count(count: u32, remaining: usize) -> Result<u32, DecodeError> {
        match count {
            _ if count as usize > remaining => Err(DecodeError::Truncated),
            0..=MAX_LIST_LEN => Ok(count),
            _ => Err(DecodeError::Invalid("a list has over 4,194,304 items")),
        }
    }

    /// Reads a value.
    #[inline]
    pub fn get<T: Decode>(&mut self) -> Result<T, DecodeError> {
        T::decode(self)
    }

    /// Reads `count` values that have no count before them.
    pub fn get_many<T: Decode>(&mut self, count: usize) -> Result<Vec<T>, DecodeError> {
        // Collecting results reserves nothing, so a false count allocates nothing.
        (0..count).map(|_| self.get()).collect()
    }

    /// Reads `len` bytes that have no length before them.
    #[inline]
    pub fn raw(&mut self, len: usize) -> Result<&'a [u8], DecodeError> {
        let (head, rest) = self.rest.split_at_checked(len).ok_or(DecodeError::Truncated)?;
        self.rest = rest;
        Ok(head)
    }

    /// Reads a string or a buffer.
    #[inline]
    pub fn blob(&mut self) -> Result<&'a [u8], DecodeError> {
        let len: u32 = self.get()?;
        self.raw(len as usize)
    }

    /// Enters a structure, as Ceph's `DECODE_START` does. Returns its version and a decoder for its
    /// body. Fields of later versions may be left unread.
    ///
    /// It fails if the structure cannot be read by a decoder that knows only version `known`.
    #[inline]
    pub fn versioned(&mut self, what: &'static str, known: u8) -> Result<(u8, Self), DecodeError> {
        let (version, compat): (u8, u8) = self.get()?;
        if compat > known {
            return Err(DecodeError::Version(what, version.into()));
        }
        Ok((version, self.nested()?))
    }

    /// Reads a buffer, and returns a decoder for its content.
    #[inline]
    pub fn nested(&mut self) -> Result<Self, DecodeError> {
        Ok(Self { rest: self.blob()?, ..*self })
    }

    /// Returns the bytes that are left.
    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Returns how many bytes are left.
    pub fn remaining(&self) -> usize {
        self.rest.len()
    }
}

/// Implements [`Encode`] and [`Decode`] for a struct, as its fields in the given order.
#[macro_export]
macro_rules! encoded_as_fields {
    ($name:ident { $($field:ident),+ $(,)? }) => {
        impl $crate::wire::codec::Encode for $name {
            fn encode(&self, out: &mut $crate::wire::codec::Encoder) {
                $(out.put(&self.$field);)+
            }
        }

        impl $crate::wire::codec::Decode for $name {
            fn decode(
                input: &mut $crate::wire::codec::Decoder<'_>,
            ) -> Result<Self, $crate::wire::codec::DecodeError> {
                Ok(Self { $($field: input.get()?),+ })
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_beyond_the_bytes_is_an_error() {
        let bytes = Encoder::default().put(u32::MAX).put(1u64).finish();
        assert_eq!(Decoder::new(&bytes).get::<Vec<u64>>(), Err(DecodeError::Truncated));
        assert_eq!(Decoder::new(&bytes).get::<Bytes>(), Err(DecodeError::Truncated));
    }

    #[test]
    fn a_list_over_the_limit_is_refused_before_it_is_read() {
        let list = |len| Encoder::default().blob(&vec![0; len as usize]).finish();
        assert!(Decoder::new(&list(MAX_LIST_LEN)).get::<Vec<u8>>().is_ok());
        let error = Decoder::new(&list(MAX_LIST_LEN + 1)).get::<Vec<u8>>().unwrap_err();
        assert!(error.to_string().contains("4,194,304"), "{error}");
    }

    #[test]
    fn fields_of_a_later_version_are_skipped_unless_it_is_incompatible() {
        let bytes =
            Encoder::default().versioned(3, 2, |out| _ = out.put((7u8, 8u8))).put(9u8).finish();
        let mut input = Decoder::new(&bytes);
        assert_eq!(input.versioned("it", 2).unwrap().1.get(), Ok(7u8));
        assert_eq!(input.get(), Ok(9u8));
        assert_eq!(
            Decoder::new(&bytes).versioned("it", 1).err(),
            Some(DecodeError::Version("it", 3))
        );
    }
}
