//! The encoder, the decoder, and the encodings of the basic types.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use uuid::Uuid;

use crate::Error;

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
#[derive(Default)]
pub struct Encoder(Vec<u8>);

impl Encoder {
    /// Creates an encoder with capacity for `bytes`.
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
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
        self.0.extend_from_slice(bytes);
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
        let start = self.0.len();
        body(self);
        let len = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&len.to_le_bytes());
        self
    }

    /// Returns the encoding, and leaves the encoder empty.
    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.0).into()
    }
}

/// Reads an encoding. Each length is checked against the bytes that are left before it is used.
pub struct Decoder<'a> {
    whole: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> Decoder<'a> {
    /// Creates a decoder at the start of `bytes`.
    pub fn new(bytes: &'a Bytes) -> Self {
        Self { whole: bytes, rest: bytes }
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
    pub(super) fn nested(&mut self) -> Result<Self, DecodeError> {
        Ok(Self { whole: self.whole, rest: self.blob()? })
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

macro_rules! integers {
    ($($int:ty),+) => {$(
        impl Encode for $int {
            #[inline]
            fn encode(&self, out: &mut Encoder) {
                out.raw(&self.to_le_bytes());
            }
        }

        impl Decode for $int {
            #[inline]
            fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
                input.get().map(Self::from_le_bytes)
            }
        }
    )+};
}

integers!(u8, i8, u16, u32, i32, u64, i64);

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

impl<T: Encode + ?Sized> Encode for &T {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        (**self).encode(out);
    }
}

impl Encode for bool {
    fn encode(&self, out: &mut Encoder) {
        out.put(u8::from(*self));
    }
}

impl Decode for bool {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(input.get::<u8>()? != 0)
    }
}

impl<const N: usize> Encode for [u8; N] {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        out.raw(self);
    }
}

impl<const N: usize> Decode for [u8; N] {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.raw(N)?.try_into().map_err(|_| DecodeError::Truncated)
    }
}

impl Encode for Uuid {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.as_bytes());
    }
}

impl Decode for Uuid {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.get().map(Self::from_bytes)
    }
}

impl Encode for Bytes {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        out.blob(self);
    }
}

impl Decode for Bytes {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(input.whole.slice_ref(input.blob()?))
    }
}

impl<A: Encode, B: Encode> Encode for (A, B) {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.0).put(&self.1);
    }
}

impl<A: Decode, B: Decode> Decode for (A, B) {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok((input.get()?, input.get()?))
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.len() as u32);
        self.iter().for_each(|item| item.encode(out));
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let count: u32 = input.get()?;
        input.get_many(count as usize)
    }
}

impl Encode for str {
    fn encode(&self, out: &mut Encoder) {
        out.blob(self.as_bytes());
    }
}

impl Encode for String {
    fn encode(&self, out: &mut Encoder) {
        out.blob(self.as_bytes());
    }
}

/// Ceph's strings are any bytes. Those that are not UTF-8 are replaced.
impl Decode for String {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self::from_utf8_lossy(input.blob()?).into())
    }
}

impl<K: Decode + Ord, V: Decode> Decode for BTreeMap<K, V> {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        (0..input.get::<u32>()?).map(|_| input.get()).collect()
    }
}

/// Ceph's `utime_t`.
pub struct UTime(pub SystemTime);

impl Encode for UTime {
    fn encode(&self, out: &mut Encoder) {
        let since = self.0.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        out.put(since.as_secs() as u32).put(since.subsec_nanos());
    }
}

impl Decode for UTime {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (seconds, nanos): (u32, u32) = input.get()?;
        Ok(Self(SystemTime::UNIX_EPOCH + Duration::new(seconds.into(), nanos)))
    }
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
