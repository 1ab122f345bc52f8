//! One page of an omap's listing: a count, the keys with or without values, and whether more follow.

use bytes::Bytes;
use osd_net_msgr::wire::codec::Encoder;

use crate::Payload;

/// A page ends before it has this many bytes, as it does at Ceph's `osd_max_omap_bytes_per_request`.
/// Some clients never ask for a second page, so it is nearly the default `ms_max_message_size`.
const MAX_PAGE_LEN: usize = 255 << 20;

/// A key or a value of this length is shared with the store. A shorter one is cheaper to copy.
const SHARED_LEN: usize = 16 << 10;

/// Encodes as many entries as fit a page. The first always does, so that a listing gets ahead.
pub(super) fn encode<const N: usize>(entries: Vec<[Bytes; N]>, has_more: bool) -> Payload {
    let mut len = 0;
    let fitting = entries.iter().take_while(|entry| {
        len += entry.iter().map(|field| 4 + field.len()).sum::<usize>();
        len < MAX_PAGE_LEN
    });
    let count = fitting.count().max(1).min(entries.len());
    let (mut page, mut copied) = (Payload::new(), Encoder::default());
    copied.put(count as u32);
    for field in entries[..count].as_flattened() {
        if field.len() < SHARED_LEN {
            copied.put(field);
        } else {
            page.push(copied.put(field.len() as u32).finish());
            page.push(field.clone());
        }
    }
    page.push(copied.put(has_more || count < entries.len()).finish());
    page
}

/// Returns a page with the first half of the entries, each of which has this many `fields`. Returns
/// `None` if that would leave no entry, or if the page is malformed.
pub(super) fn first_half(page: &Payload, fields: usize) -> Option<Payload> {
    let take = |from: &mut Payload, len| (len <= from.len()).then(|| from.take_front(len));
    let take_number =
        |from: &mut Payload| Some(u32::from_le_bytes(take(from, 4)?.to_vec().try_into().ok()?));
    let mut entries = page.clone();
    let count = Some(take_number(&mut entries)? / 2).filter(|count| *count > 0)?;
    let mut rest = entries.clone();
    for _ in 0..count as usize * fields {
        let len = take_number(&mut rest)?;
        take(&mut rest, len as usize)?;
    }
    let mut half = Payload::from(Encoder::default().put(count).finish());
    half.append(entries.take_front(entries.len() - rest.len()));
    half.push(Encoder::default().put(true).finish());
    Some(half)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_ends_at_its_limit_but_has_at_least_one_entry() {
        for (value_len, expected) in [(100 << 20, 2), (MAX_PAGE_LEN, 1)] {
            let page = encode(vec![["key".into(), vec![0; value_len].into()]; 3], false);
            assert_eq!(page.len(), 5 + expected * (11 + value_len));
            assert_eq!(page.chunks().last().unwrap()[..], [1]);
        }
    }

    #[test]
    fn half_a_page_has_the_first_entries_and_says_that_more_follow() {
        let entries =
            |count| (0..count).map(|n| [vec![n].into(), vec![n; 20_000].into()]).collect();
        let half = |count| first_half(&encode(entries(count), false), 2).map(|it| it.to_vec());
        assert_eq!(half(5), Some(encode(entries(2), true).to_vec()));
        assert_eq!(half(1), None);
    }
}
