//! Feeds the reader frames that are cut and damaged in every way.

use super::*;
use crate::perf::{Shard, Stat};
use crate::types::chunks::CHUNK;
use crate::wire::FrameWriter;

fn random_frame(rng: &mut fastrand::Rng, longest: usize) -> Frame {
    let mut segment = || {
        let len = if rng.bool() { 0 } else { rng.usize(..longest) };
        (0..len).map(|_| rng.u8(..)).collect::<Bytes>()
    };
    Frame { tag: 17, head: [segment(), segment(), segment()], data: segment().into() }
}

fn encode(frames: &[Frame], revision: Revision) -> Vec<u8> {
    let mut writer = FrameWriter::new(revision);
    for Frame { tag, head: [first, front, middle], data } in frames {
        writer.frame(*tag, first, [front, middle], data);
    }
    writer.out.slices().flatten().copied().collect()
}

fn drain(reader: &mut FrameReader) -> Result<Vec<Body>, Error> {
    let mut bodies = Vec::new();
    while reader.preamble()?.is_some()
        && let Some(body) = reader.body()?
    {
        bodies.push(body);
    }
    Ok(bodies)
}

#[test]
fn frames_survive_any_cutting_of_the_stream() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let revision = [Revision::V20, Revision::V21][seed as usize % 2];
        let frames: Vec<_> = (0..4).map(|_| random_frame(&mut rng, 90_000)).collect();
        let mut stream = Bytes::from(encode(&frames, revision));
        let mut reader = FrameReader { revision, ..FrameReader::default() };
        let mut read = Vec::new();
        while !stream.is_empty() {
            let longest = [3, 100, 5000, 50_000][rng.usize(..4)];
            reader.feed(stream.split_to(rng.usize(1..=longest).min(stream.len())));
            read.extend(drain(&mut reader).unwrap());
        }
        assert_eq!(read, frames.into_iter().map(Body::Complete).collect::<Vec<_>>(), "seed {seed}");
        assert!(!reader.is_mid_frame());
    }
}

#[test]
fn no_flipped_bit_changes_or_hides_a_frame() {
    for seed in 0..20 {
        let frame = || random_frame(&mut fastrand::Rng::with_seed(seed), 20);
        let revision = [Revision::V20, Revision::V21][seed as usize % 2];
        let stream = encode(&[frame()], revision);
        for bit in 0..stream.len() * 8 {
            let mut damaged = stream.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let mut reader = FrameReader { revision, ..FrameReader::default() };
            reader.feed(damaged.into());
            if let Ok(read) = drain(&mut reader) {
                assert_eq!(read, [Body::Complete(frame())], "seed {seed}, bit {bit}");
            }
        }
    }
}

#[test]
fn discarded_data_is_verified_and_takes_no_memory() {
    const LEN: usize = 20 * CHUNK + 5;
    let head = ["header", "front", "middle"].map(Bytes::from);
    let frame = |len| Frame { tag: 17, head: head.clone(), data: vec![7; len].into() };
    for (is_secure, is_damaged) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut writer, mut reader) = (FrameWriter::default(), FrameReader::default());
        if is_secure {
            let ciphers = |is_connecting| Cipher::pair(&[1; 40], is_connecting).unwrap();
            let ([_, sending], [receiving, _]) = (ciphers(true), ciphers(false));
            writer.cipher = Some(Box::new(sending));
            reader.enter_secure_mode(receiving);
        }
        for len in [LEN, 9] {
            writer.frame(17, &head[0], [&head[1], &head[2]], &frame(len).data);
            while writer.is_mid_frame() {
                writer.continue_frame();
            }
        }
        let mut stream: Vec<u8> = writer.out.slices().flatten().copied().collect();
        stream[LEN / 2] ^= u8::from(is_damaged);
        let (mut stream, mut rng) = (Bytes::from(stream), fastrand::Rng::with_seed(1));
        let mut read_all = || {
            let mut bodies = Vec::new();
            while !stream.is_empty() {
                let longest = [3, 100, 5000, 100_000][rng.usize(..4)];
                reader.feed(stream.split_to(rng.usize(1..=longest).min(stream.len())));
                while reader.preamble()?.is_some() {
                    if bodies.is_empty() {
                        reader.discard_data();
                    }
                    let Some(body) = reader.body()? else { break };
                    bodies.push(body);
                }
                assert!(reader.footprint() + reader.missing() < 5 * CHUNK);
            }
            Ok::<_, Error>(bodies)
        };
        let expected = Vec::from([0, 9].map(|len| Body::Complete(frame(len))));
        assert_eq!(read_all().ok(), Some(expected).filter(|_| !is_damaged));
    }
}

#[test]
fn received_data_is_sent_on_without_a_second_checksum() {
    let frame = Frame { tag: 17, data: vec![7; 100_000].into(), ..Frame::default() };
    let stream = encode(&[frame], Revision::V21);
    let mut reader = FrameReader::default();
    reader.feed(stream.clone().into());
    let Some(Body::Complete(frame)) = reader.body().unwrap() else { panic!("no frame") };
    let shard = Shard::new();
    shard.clone().set_current();
    assert_eq!(encode(&[frame], Revision::V21), stream);
    assert_eq!(shard.stats[Stat::ChecksummedBytes as usize].get(), 0);
}

#[test]
fn short_data_that_spans_two_reads_needs_no_allocation_of_its_own() {
    let frame = Frame { tag: 17, data: vec![7; 4096].into(), ..Frame::default() };
    let mut reader = FrameReader::default();
    let bodies = encode(&[frame], Revision::V21)
        .chunks(3000)
        .flat_map(|read| {
            reader.feed(Bytes::copy_from_slice(read));
            drain(&mut reader).unwrap()
        })
        .collect::<Vec<_>>();
    let [Body::Complete(frame)] = &bodies[..] else { panic!("no frame") };
    assert_eq!(frame.data.to_vec(), [7; 4096]);
    assert!(frame.data.chunks().all(|chunk| crate::types::chunks::is_permanent(chunk)));
}

#[test]
fn a_transport_that_follows_the_readers_limits_has_little_copied() {
    let frames = [100_000, 64 << 10, 9, 1 << 20].map(|len| Frame {
        tag: 17,
        head: [41, 250, 0].map(|len| vec![0; len].into()),
        data: vec![7; len].into(),
    });
    let mut stream = Bytes::from(encode(&frames, Revision::V21));
    let (mut reader, mut bodies, shard) = (FrameReader::default(), Vec::new(), Shard::new());
    shard.clone().set_current();
    while !stream.is_empty() {
        if let Some(data) = reader.destination().0 {
            let room = data.room();
            let count = room.len().min(50_000);
            room[..count].copy_from_slice(&stream.split_to(count));
            data.advance(count);
        } else {
            reader.feed(stream.split_to(reader.bytes_before_data().min(stream.len())));
        }
        bodies.extend(drain(&mut reader).unwrap());
    }
    assert!(shard.stats[Stat::CopiedBytes as usize].get() < 4000);
    let is_aligned = |it: &Body| matches!(it, Body::Complete(it) if it.data.is_aligned(0));
    assert!([0, 1, 3].iter().all(|n| is_aligned(&bodies[*n])));
    assert_eq!(bodies, frames.map(Body::Complete));
}

#[test]
fn long_data_of_msgr1_is_placed_and_keeps_its_checksum() {
    let mut sent = crate::Message::new(42).with_front("front").with_data(vec![7; 100_000]);
    sent.data_offset = 512;
    let mut out = crate::wire::OutBuffer::default();
    msgr1::Msgr1Writer { source: crate::EntityName::client(1), signer: None }
        .message(&sent, 1, &mut out);
    let mut reader =
        FrameReader { msgr1: Some(Box::new(Msgr1Reader::new(None))), ..Default::default() };
    let stream: Bytes = out.slices().flatten().copied().collect();
    assert_eq!(le32(&stream, stream.len() - 13), crc32c(0, &sent.data.to_vec()));
    reader.feed(stream);
    let Some(Body::Complete(frame)) = reader.body().unwrap() else { panic!("no frame") };
    assert!(frame.data.is_aligned(512) && frame.data == sent.data);
    assert_eq!(frame.data.crc(), crc32c(SEED, &sent.data.to_vec()));
}

#[test]
fn blank_checksums_pass_only_where_the_option_allows_and_damage_never_does() {
    let frame = Frame {
        tag: 17,
        head: [vec![1; 41].into(), Bytes::new(), Bytes::new()],
        data: vec![7; 99].into(),
    };
    let mut stream = encode(&[frame], Revision::V21);
    let read = |stream: &[u8], accepts_blank_crcs| {
        let mut reader = FrameReader { accepts_blank_crcs, ..FrameReader::default() };
        reader.feed(Bytes::copy_from_slice(stream));
        drain(&mut reader).map(|bodies| bodies.len())
    };
    let len = stream.len();
    stream[len - 4..].fill(0);
    assert!(
        [false, true]
            .iter()
            .all(|accepts| matches!(read(&stream, *accepts), Err(Error::Corrupt("data"))))
    );
    stream[len - 12..].fill(0);
    stream[PREAMBLE_LEN + 41..][..4].fill(0);
    assert!(matches!((read(&stream, false), read(&stream, true)), (Err(Error::NoChecksum), Ok(1))));
}
