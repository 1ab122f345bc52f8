//! Measures framing, CRC and encryption, on one thread and with no I/O.

use std::hint::black_box;
use std::time::{Duration, Instant};

use bytes::Bytes;
use osd_net_msgr::wire::{self, FrameReader, FrameWriter};

use crate::echo::message;
use crate::{medians, rounds};

const HEADER: [u8; 41] = [0; 41];

pub(crate) fn run() {
    println!(
        "One frame, in ns (GB/s)\n     size {}",
        ["crc32c", "write, crc", "read, crc", "write, secure", "read, secure"]
            .map(|it| format!("{it:>17}"))
            .concat()
    );
    for len in [0, 4 << 10, 64 << 10, 4 << 20] {
        let data = vec![1; len];
        let times = medians(rounds(5), || {
            let ([write, read], [encrypt, decrypt]) = (framing(len, false), framing(len, true));
            [
                mean(len, || timed(|| _ = black_box(wire::crc32c(0, black_box(&data))))),
                write,
                read,
                encrypt,
                decrypt,
            ]
        });
        let cells =
            times.map(|nanos| format!("{:>17}", format!("{nanos:.0} ({:.1})", len as f64 / nanos)));
        println!("{:5} KiB {}", len >> 10, cells.concat());
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// Returns the mean time of `step` in nanoseconds, without the cost of reading the clock.
fn mean(len: usize, mut step: impl FnMut() -> Duration) -> f64 {
    let count = (64 << 20) / (len as u32 + 4096);
    let total: Duration = (0..count).map(|_| step()).sum();
    total.saturating_sub((0..count).map(|_| timed(|| ())).sum()).as_nanos() as f64
        / f64::from(count)
}

/// Returns the nanoseconds that it takes to write one frame, and to read one.
fn framing(len: usize, secure: bool) -> [f64; 2] {
    let message = message(len);
    let ends = || {
        if secure { wire::secure_pair() } else { (FrameWriter::default(), FrameReader::default()) }
    };
    let write = |writer: &mut FrameWriter| {
        // The payload is built anew, or only its first write would compute the checksum.
        let data = message.data.chunks().cloned().collect();
        writer.frame(17, &HEADER, [&message.front, &message.middle], &data)
    };

    let (mut writer, _) = ends();
    let writing = mean(len, || {
        timed(|| {
            write(&mut writer);
            while !writer.out.is_empty() {
                writer.out.advance(writer.out.len());
                writer.continue_frame();
            }
        })
    });
    let (mut writer, mut reader) = ends();
    let reading = mean(len, || {
        write(&mut writer);
        while writer.is_mid_frame() {
            writer.continue_frame();
        }
        let mut bytes = vec![0; writer.out.len()];
        writer.out.move_to(&mut bytes);
        let bytes = Bytes::from(bytes);
        let pieces: Vec<_> = bytes.chunks(256 << 10).map(|piece| bytes.slice_ref(piece)).collect();
        timed(|| {
            let frames = pieces.into_iter().filter_map(|piece| {
                reader.feed(piece);
                reader.body().unwrap()
            });
            assert_eq!(frames.count(), 1);
        })
    });
    [writing, reading]
}
