//! Ceph's encoding, for your own messages and stored records: little-endian numbers, counted lists, and
//! structures with a version.
//!
//! [`encoded!`](crate::encoded) declares a structure with its encoder and its decoder. Every id and every type of
//! [`pg`](crate::pg) can be one of its fields.
//!
//! ```
//! use osd_net::codec;
//! use osd_net::osd::ObjectId;
//! use osd_net::pg::EVersion;
//!
//! osd_net::encoded! {
//!     /// A store's record of one object. Version 2 has added a field, and version 1 can still read it.
//!     struct Record [version 1, compat 1, 0 => 2] {
//!         object: ObjectId,
//!         version: EVersion,
//!         extents: Vec<(u64, u64)> [since 2],
//!     }
//! }
//!
//! let record = Record { extents: vec![(0, 4096)], ..Record::default() };
//! assert_eq!(codec::decode(&codec::encode(&record)), Ok(record));
//! ```

use bytes::Bytes;
pub use osd_net_msgr::proto::{SERVER_QUINCY, SERVER_SQUID, SERVER_TENTACLE};
pub use osd_net_msgr::wire::codec::{AddrVec, AnyAddr, Decode, Decoder, Encode, Encoder, UTime};

use crate::DecodeError;

/// A shorter buffer is copied when it is decoded. The messenger has the same bound for payloads.
const COPIED_BELOW: usize = 32 << 10;

/// Encodes a value in its newest version.
pub fn encode(value: &impl Encode) -> Bytes {
    Encoder::default().put(value).finish()
}

/// Decodes a value from the start of `bytes`. It keeps them alive only if it has a buffer of 32 KiB or more.
///
/// # Errors
/// Fails if the bytes end too soon, if a version is unknown, or if a list has over 4,194,304 items.
pub fn decode<T: Decode>(bytes: &Bytes) -> Result<T, DecodeError> {
    decoder(bytes).get()
}

pub(crate) fn decoder(bytes: &Bytes) -> Decoder<'_> {
    Decoder::new(bytes).copying_below(COPIED_BELOW)
}

/// The versions of one structure or message, as [`encoded!`](crate::encoded) is given them.
#[doc(hidden)]
pub struct Versions {
    pub name: &'static str,
    pub oldest: u8,
    pub compat: u8,
    /// The later versions in ascending order, each with the feature bits of the peers that send it.
    pub later: &'static [(u64, u8)],
}

impl Versions {
    pub fn for_features(&self, features: u64) -> u8 {
        let known = self.later.iter().rfind(|(needed, _)| features & needed == *needed);
        known.map_or(self.oldest, |(_, version)| *version)
    }

    /// Returns `version`, if it can be read.
    pub fn check(&self, version: u16, compat: u16) -> Result<u8, DecodeError> {
        if version < self.oldest.into() || compat > self.for_features(u64::MAX).into() {
            return Err(DecodeError::Version(self.name, version));
        }
        Ok(version.try_into().unwrap_or(u8::MAX))
    }
}

/// Declares structures, each with its encoder and its decoder. The fields are written once, in the order of the
/// encoding, so that the two cannot drift apart. The module [`codec`](crate::codec) has an example.
///
/// | Syntax | Meaning |
/// | --- | --- |
/// | `struct Name [version 3, compat 2]` | It has the header of Ceph's `ENCODE_START`. An older version is refused. |
/// | `[version 3, compat 2, BITS => 4]` | A reader that has the feature `BITS` gets version 4. |
/// | `field: Type,` | The next field. It has the structure's visibility. |
/// | `field: Type [since 4],` | Older versions lack the field. |
/// | `field: Type [if \|it\| …],` | The field is there only if the earlier ones say so. |
/// | `field: Type = value,` | Its value in `Default`, and where the encoding lacks it |
/// | `_: Type = \|it\| …,` | A value that is written, and is skipped when it is read |
/// | `_: Type = \|it\| … => \|it, value\| …,` | A value that is written, and goes to the second function when it is read |
/// | `{ … } + { field: Type, }` | Fields that have no place of their own in the encoding |
///
/// Each structure is `Clone`, `Debug`, `Default` and `PartialEq`.
#[macro_export]
macro_rules! encoded {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident $([$($versions:tt)+])? {$($fields:tt)+} $(+ {$($apart:tt)+})?)+) => {$(
        $crate::encoded!(@fields $(#[$meta])* $vis struct $name {$($fields)+} {$($($apart)+)?});
        $crate::encoded!(@traits $name $($($versions)+)?);
    )+};

    (@versions $name:ident version $oldest:literal, compat $compat:literal $(, $bits:expr => $later:literal)*) => {
        $crate::codec::Versions { name: stringify!($name), oldest: $oldest, compat: $compat, later: &[$(($bits, $later)),*] }
    };

    (@traits $name:ident) => {
        impl $crate::codec::Encode for $name {
            fn encode(&self, out: &mut $crate::codec::Encoder) {
                self.put_fields(out, 0);
            }
        }

        impl $crate::codec::Decode for $name {
            fn decode(input: &mut $crate::codec::Decoder<'_>) -> ::std::result::Result<Self, $crate::DecodeError> {
                Self::get_fields(input, 0)
            }
        }
    };

    (@traits $name:ident $($versions:tt)+) => {
        impl $crate::codec::Encode for $name {
            fn encode(&self, out: &mut $crate::codec::Encoder) {
                let versions = $crate::encoded!(@versions $name $($versions)+);
                let version = versions.for_features(out.features());
                out.versioned(version, versions.compat, |out| self.put_fields(out, version));
            }
        }

        impl $crate::codec::Decode for $name {
            fn decode(input: &mut $crate::codec::Decoder<'_>) -> ::std::result::Result<Self, $crate::DecodeError> {
                let (version, compat): (u8, u8) = input.get()?;
                let version = $crate::encoded!(@versions $name $($versions)+).check(version.into(), compat.into())?;
                Self::get_fields(&mut input.nested()?, version)
            }
        }
    };

    (@default) => { ::std::default::Default::default() };
    (@default $value:expr) => { $value };

    (@fields $(#[$meta:meta])* $vis:vis struct $name:ident {$(
        $(#[$field_meta:meta])* $field:ident: $type:ty $([since $since:literal])? $([if $is_there:expr])? $(= $default:expr)?,
        $(_: $other:ty $([since $other_since:literal])? $([if $other_is_there:expr])? = $make:expr $(=> $take:expr)?,)*
    )+} {$($(#[$apart_meta:meta])* $apart:ident: $apart_type:ty $(= $apart_default:expr)?,)*}) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs, reason = "a field without a comment has its name and its meaning from Ceph")]
        $vis struct $name {
            $($(#[$field_meta])* $vis $field: $type,)+
            $($(#[$apart_meta])* $vis $apart: $apart_type,)*
        }

        impl ::std::default::Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $crate::encoded!(@default $($default)?),)+
                    $($apart: $crate::encoded!(@default $($apart_default)?),)*
                }
            }
        }

        impl $name {
            fn put_fields(&self, out: &mut $crate::codec::Encoder, _version: u8) {
                $(
                    if true $(&& _version >= $since)? $(&& ($is_there as fn(&Self) -> bool)(self))? {
                        out.put(&self.$field);
                    }
                    $(if true $(&& _version >= $other_since)? $(&& ($other_is_there as fn(&Self) -> bool)(self))? {
                        out.put(($make as fn(&Self) -> $other)(self));
                    })*
                )+
            }

            fn get_fields(
                input: &mut $crate::codec::Decoder<'_>,
                _version: u8,
            ) -> ::std::result::Result<Self, $crate::DecodeError> {
                let mut it = <Self as ::std::default::Default>::default();
                $(
                    if true $(&& _version >= $since)? $(&& ($is_there as fn(&Self) -> bool)(&it))? {
                        it.$field = input.get()?;
                    }
                    $(if true $(&& _version >= $other_since)? $(&& ($other_is_there as fn(&Self) -> bool)(&it))? {
                        let _value: $other = input.get()?;
                        $(($take as fn(&mut Self, $other))(&mut it, _value);)?
                    })*
                )+
                Ok(it)
            }
        }
    };
}

/// Declares enums that are encoded as a number. The first variant is the default, and an unknown number is an error.
macro_rules! codes {
    ($($(#[$meta:meta])+ $vis:vis enum $name:ident: $int:ty { $($(#[$doc:meta])+ $variant:ident = $code:literal,)+ })+) => {$(
        $(#[$meta])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        $vis enum $name {
            $($(#[$doc])+ $variant = $code,)+
        }

        impl Default for $name {
            fn default() -> Self {
                [$(Self::$variant),+][0]
            }
        }

        impl $crate::codec::Encode for $name {
            fn encode(&self, out: &mut $crate::codec::Encoder) {
                out.put(*self as $int);
            }
        }

        impl $crate::codec::Decode for $name {
            fn decode(input: &mut $crate::codec::Decoder<'_>) -> Result<Self, $crate::DecodeError> {
                match input.get::<$int>()? {
                    $($code => Ok(Self::$variant),)+
                    _ => Err($crate::DecodeError::Invalid(concat!("a code is no known ", stringify!($name)))),
                }
            }
        }
    )+};
}

pub(crate) use codes;

#[cfg(test)]
mod tests {
    use super::*;

    const NEWER: u64 = 1 << 7;

    encoded! {
        struct Sample [version 2, compat 1, NEWER => 3] {
            has_extra: bool,
            _: u8 = |_| 9,
            extra: u8 [if |it| it.has_extra],
            later: u8 [since 3] = 5,
        }
    }

    #[test]
    fn the_readers_features_choose_the_version_and_its_fields() {
        let sample = Sample { has_extra: true, extra: 7, later: 8 };
        let [old, new] = [0, NEWER].map(|it| Encoder::for_features(it).put(&sample).finish());
        assert_eq!(old[..], [2, 1, 3, 0, 0, 0, 1, 9, 7]);
        assert_eq!(new[..], [3, 1, 4, 0, 0, 0, 1, 9, 7, 8]);
        assert_eq!(decode(&old), Ok(Sample { later: 5, ..sample }));
        assert_eq!(decode(&new), Ok(sample));
    }

    #[test]
    fn a_later_version_is_read_if_it_is_compatible_and_an_earlier_one_is_not() {
        let with = |version, compat| {
            decode::<Sample>(&vec![version, compat, 4, 0, 0, 0, 0, 9, 8, 1].into())
        };
        assert_eq!(with(4, 3), Ok(Sample { later: 8, ..Sample::default() }));
        assert_eq!(with(4, 4), Err(DecodeError::Version("Sample", 4)));
        assert_eq!(with(1, 1), Err(DecodeError::Version("Sample", 1)));
    }
}
