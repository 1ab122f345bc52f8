//! The RDMA stack against a peer that describes any endpoint, and then SENDs anything.

use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::task::{Poll, ready};

use bytes::Bytes;
use osd_net::Error;
use osd_net_msgr::driver::Fabric as _;
use osd_net_msgr::wire::Outgoing;
use osd_net_msgr::wire::codec::Encoder;
use osd_net_rdma::memory::{Arena, Region, Span};
use osd_net_rdma::verbs::{Nic, PairAddr, Request, Route, Shape, Sizes, Verbs, Work};
use osd_net_rdma::{Dispatcher, Line, Settings};

use super::Input;
use crate::fake::{Card, Fabric};

const MOST_SENDS: usize = 30;
const SLOT_LEN: usize = 16 << 10;
const SLOTS: usize = 4;

struct Bench {
    runtime: tokio::runtime::Runtime,
    dispatcher: Arc<Dispatcher>,
    nic: Arc<dyn Nic>,
    memory: Arc<Arena>,
    _fabric: Fabric,
}

static BENCH: LazyLock<Bench> = LazyLock::new(|| {
    let (fabric, (region, extent)) = (Fabric::new(0), Region::map(1 << 20).unwrap());
    let settings =
        Settings { pinned_bytes: 8 << 20, bulk_threshold: SLOT_LEN, ..Settings::default() };
    let host = || fabric.host([Card::default()]);
    Bench {
        runtime: tokio::runtime::Builder::new_current_thread().build().unwrap(),
        dispatcher: Dispatcher::new(host(), settings).unwrap(),
        nic: host()
            .open(Card::default().name, region, Sizes { receives: 0, completions: 1000 })
            .unwrap(),
        memory: Arena::new(extent, SLOT_LEN),
        _fabric: fabric,
    }
});

pub fn rdma_peer(bytes: &[u8]) {
    let _ = Line::parse(bytes);
    let _ = BENCH.runtime.block_on(converse(&BENCH, Input(bytes)));
}

async fn converse(bench: &Bench, mut input: Input<'_>) -> Result<(), Error> {
    let endpoint = bench.dispatcher.open(Ipv4Addr::LOCALHOST.into()).await?;
    if input.byte() == 0 {
        return endpoint.connect(Bytes::copy_from_slice(input.0)).await.map(drop);
    }
    // Made before the pair, so that they are dropped after it.
    let slots: Vec<_> = (0..SLOTS).map(|_| bench.memory.take(SLOT_LEN, None).unwrap()).collect();
    let shape =
        Shape { port: 1, sends: MOST_SENDS as u32 + 1, own_receives: SLOTS as u32, windows: 0 };
    let mut pair = bench.nic.clone().queue_pair(shape)?;

    let described = endpoint.describe();
    let [number, first_psn] = [25, 29].map(|at| Input(&described[at..]).word());
    let gid = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
    pair.connect(&Route {
        port: 1,
        gid_index: 0,
        service_level: 0,
        traffic_class: 0,
        mtu: 4096,
        first_psn: 0,
        reads: 4,
        waits_for_buffers: true,
        peer: PairAddr { gid, lid: 0, number, first_psn },
    })?;
    // SAFETY: nothing else touches the slots, and they outlive the pair.
    slots.iter().try_for_each(|slot| unsafe { pair.post_receive(0, slot.span()) })?;
    let ours = Encoder::default()
        .versioned(1, 1, |out| {
            out.put(2u8).put(gid.octets()).put(0u16).put(pair.number()).put(0u32).put(4096u16);
            out.put(input.word()).put(input.byte()).put(input.word());
        })
        .finish();
    let mut channel = endpoint.connect(ours).await?;

    // The last has no stamp, which ends the conversation if nothing else has.
    let stamped =
        std::iter::from_fn(|| (!input.0.is_empty()).then(|| (Some(input.word()), input.piece())));
    for (immediate, data) in stamped.take(MOST_SENDS).chain([(None, Bytes::new())]) {
        let span = Span::of(&data[..data.len().min(pair.inline_limit())]);
        let request =
            Request { id: 0, signalled: false, work: Work::Send { span, immediate, inline: true } };
        // SAFETY: an inline SEND needs its bytes only during the call.
        unsafe { pair.post(&[request]) }?;
    }
    let mut out = Outgoing::default();
    out.share(&Bytes::from_static(&[0; 5 * SLOT_LEN]));
    poll_fn(|cx| -> Poll<Result<(), Error>> {
        loop {
            let _ = channel.poll_write(cx, &mut out)?;
            ready!(channel.poll_read(cx, 0, usize::MAX))?;
        }
    })
    .await
}
