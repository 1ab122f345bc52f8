//! Reads the messages out of what `lab/capture.c` has recorded. It shares no code with the messenger.

use osd_net::{Bytes, Message, Priority};

const BANNER: &[u8] = b"ceph v2\n";
const MESSAGE_TAG: u8 = 17;

fn take(stream: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= stream.len()).then(|| stream.split_to(len))
}

fn number(bytes: &[u8], at: usize, len: usize) -> u64 {
    bytes[at..at + len].iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// Returns the tag and the four segments of the next frame of msgr2.1 in crc mode.
fn next_frame(stream: &mut Bytes) -> Option<(u8, [Bytes; 4])> {
    let (preamble, mut segments) = (take(stream, 32)?, <[Bytes; 4]>::default());
    for (index, segment) in segments.iter_mut().enumerate() {
        *segment = take(stream, number(&preamble, 2 + 6 * index, 4) as usize)?;
        take(stream, if index == 0 && !segment.is_empty() { 4 } else { 0 })?;
    }
    take(stream, if preamble[1] > 1 { 13 } else { 0 })?;
    Some((preamble[0], segments))
}

/// Returns the whole messages that one socket has sent.
pub(crate) fn messages(mut stream: Bytes) -> Vec<Message> {
    let Some(banner) = take(&mut stream, BANNER.len() + 2).filter(|it| it.starts_with(BANNER))
    else {
        return Vec::new();
    };
    take(&mut stream, number(&banner, BANNER.len(), 2) as usize);
    let frames =
        std::iter::from_fn(|| next_frame(&mut stream)).filter(|(tag, _)| *tag == MESSAGE_TAG);
    let message = |(_, [header, front, middle, data]): (_, [Bytes; 4])| {
        let short = |at| number(&header, at, 2) as u16;
        let mut message = Message::new(short(16))
            .with_tid(number(&header, 8, 8))
            .with_priority(Priority(short(18)));
        (message.version, message.data_offset, message.compat_version, message.middle) =
            (short(20), short(26), short(37), middle);
        message.with_front(front).with_data(data)
    };
    frames.map(message).collect()
}
