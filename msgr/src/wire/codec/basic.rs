//! The encodings of numbers, strings, lists and times.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use uuid::Uuid;

use super::{Decode, DecodeError, Decoder, Encode, Encoder};

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl Encode for $number {
            #[inline]
            fn encode(&self, out: &mut Encoder) {
                out.raw(&self.to_le_bytes());
            }
        }

        impl Decode for $number {
            #[inline]
            fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
                input.get().map(Self::from_le_bytes)
            }
        }
    )+};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f64);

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
        input.blob().map(|blob| input.keep(blob))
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

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.is_some());
        self.iter().for_each(|value| value.encode(out));
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.get::<bool>()?.then(|| input.get()).transpose()
    }
}

/// Each of these is a count, followed by that many items.
macro_rules! lists {
    ($($list:ident<$($item:ident $(: $order:ident)?),+>),+) => {$(
        impl<$($item: Encode),+> Encode for $list<$($item),+> {
            fn encode(&self, out: &mut Encoder) {
                out.put(self.len() as u32);
                self.iter().for_each(|item| _ = out.put(item));
            }
        }

        impl<$($item: Decode $(+ $order)?),+> Decode for $list<$($item),+> {
            fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
                // Collecting results reserves nothing, so a false count allocates nothing.
                (0..input.count()?).map(|_| input.get()).collect()
            }
        }
    )+};
}

lists!(Vec<T>, VecDeque<T>, BTreeSet<T: Ord>, BTreeMap<K: Ord, V>);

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

/// This is Ceph's `signedspan`.
impl Encode for Duration {
    fn encode(&self, out: &mut Encoder) {
        out.put(i32::try_from(self.as_secs()).unwrap_or(i32::MAX)).put(self.subsec_nanos());
    }
}

/// A negative span is read as none.
impl Decode for Duration {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (seconds, nanos): (i32, i32) = input.get()?;
        let nanos = i64::from(seconds) * 1_000_000_000 + i64::from(nanos);
        Ok(Self::from_nanos(nanos.max(0) as u64))
    }
}

/// Ceph's `utime_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UTime(pub SystemTime);

/// The default is the time 0, which stands for "never".
impl Default for UTime {
    fn default() -> Self {
        Self(SystemTime::UNIX_EPOCH)
    }
}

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
