use std::fmt;

use bytes::Bytes;

/// A message's data: a chain of shared buffers that is never copied on its way.
///
/// A received payload shares the messenger's read buffers. To keep a small one for long, copy
/// it with [`to_vec`](Self::to_vec), so that the rest of its buffer can be reused.
#[derive(Clone, Default)]
pub struct Payload {
    // Most payloads are one buffer, which then needs no list.
    first: Bytes,
    rest: Vec<Bytes>,
    len: usize,
}

impl Payload {
    /// An empty payload.
    pub const fn new() -> Self {
        Self { first: Bytes::new(), rest: Vec::new(), len: 0 }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a buffer at the end.
    pub fn push(&mut self, chunk: Bytes) {
        if chunk.is_empty() {
            return;
        }
        self.len += chunk.len();
        if self.first.is_empty() {
            self.first = chunk;
        } else {
            self.rest.push(chunk);
        }
    }

    /// Adds another payload at the end.
    pub fn append(&mut self, other: Payload) {
        self.push(other.first);
        self.extend(other.rest);
    }

    /// The buffers, in order. None is empty.
    pub fn chunks(&self) -> impl Iterator<Item = &Bytes> {
        std::iter::once(&self.first).filter(|first| !first.is_empty()).chain(&self.rest)
    }

    /// Removes and returns the first `count` bytes, or all of them if there are fewer.
    pub fn take_front(&mut self, count: usize) -> Payload {
        if count == 0 {
            return Payload::new();
        }
        if count < self.first.len() {
            self.len -= count;
            return self.first.split_to(count).into();
        }
        let whole = std::mem::take(self);
        if count >= whole.len {
            return whole;
        }
        let mut front = Payload::new();
        for mut chunk in std::iter::once(whole.first).chain(whole.rest) {
            front.push(chunk.split_to(chunk.len().min(count - front.len)));
            self.push(chunk);
        }
        front
    }

    /// A copy of the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.len);
        self.chunks().for_each(|chunk| copy.extend_from_slice(chunk));
        copy
    }

    /// The bytes as one buffer. It copies only if the chain has several.
    pub fn into_bytes(self) -> Bytes {
        if self.rest.is_empty() { self.first } else { self.to_vec().into() }
    }
}

impl From<Bytes> for Payload {
    fn from(first: Bytes) -> Self {
        Self { len: first.len(), first, rest: Vec::new() }
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<&'static str> for Payload {
    fn from(text: &'static str) -> Self {
        Bytes::from(text).into()
    }
}

impl Extend<Bytes> for Payload {
    fn extend<I: IntoIterator<Item = Bytes>>(&mut self, chunks: I) {
        chunks.into_iter().for_each(|chunk| self.push(chunk));
    }
}

impl FromIterator<Bytes> for Payload {
    fn from_iter<I: IntoIterator<Item = Bytes>>(chunks: I) -> Self {
        let mut payload = Self::new();
        payload.extend(chunks);
        payload
    }
}

/// Payloads are equal if their bytes are, however they are cut into buffers.
impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        let mut others = other.chunks();
        let mut theirs: &[u8] = &[];
        self.len == other.len
            && self.chunks().all(|chunk| {
                let mut ours = &chunk[..];
                while !ours.is_empty() {
                    if theirs.is_empty() {
                        let Some(next) = others.next() else { return false };
                        theirs = next;
                    }
                    let common = ours.len().min(theirs.len());
                    if ours[..common] != theirs[..common] {
                        return false;
                    }
                    (ours, theirs) = (&ours[common..], &theirs[common..]);
                }
                true
            })
    }
}

impl Eq for Payload {}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(parts: &[&'static str]) -> Payload {
        parts.iter().copied().map(Bytes::from).collect()
    }

    #[test]
    fn equality_ignores_where_the_buffers_are_cut() {
        assert_eq!(chain(&["ab", "", "cde"]), chain(&["a", "bcd", "e"]));
        assert_ne!(chain(&["ab", "cde"]), chain(&["a", "bcd", "f"]));
        assert_ne!(chain(&["ab"]), chain(&["ab", "c"]));
    }

    #[test]
    fn take_front_cuts_at_any_offset() {
        for count in 0..8 {
            let mut rest = chain(&["ab", "cde", "f"]);
            let front = rest.take_front(count);
            let (head, tail) = b"abcdef".split_at(count.min(6));
            assert_eq!((&front.to_vec()[..], &rest.to_vec()[..]), (head, tail));
            assert_eq!((front.len(), rest.len()), (head.len(), tail.len()));
        }
    }
}
