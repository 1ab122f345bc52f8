//! Uses each name that the latest release's manual shows for an OSD that peers, in the way that it shows them.
//! `make compat` builds this against that release too.

use std::time::Duration;

use osd_net::cluster::{EncodedMap, MonRequest, OsdInfo, PgId, Pool, fetch_config};
use osd_net::osd::{Errno, Operation, OsdOpReply, Output, Request, Requests};
use osd_net::serde_json::json;
use osd_net::{Config, Connection, Message, Network, OsdHandle};

const COPY: u16 = 0x7000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let uuid = std::env::args().nth(1).unwrap_or_default().parse()?;
    let config = fetch_config(&Config::load(None, Some("osd.3"))?).await?;
    let network = Network::new(&config)?;
    let builder = network.osd(3).join(uuid).with_own_peering().with_store_usage(1 << 30, || 0);
    let (osd, for_maps) = (builder.handle(), builder.handle());
    let builder = builder
        .on_osd_map(move |map, encoded| {
            let (EncodedMap::Full(_bytes) | EncodedMap::Incremental(_bytes)) = encoded;
            for Pool { id, pg_num, .. } in map.pools() {
                let pgs = (0..*pg_num).map(|seed| PgId::new(*id, seed));
                let is_ours =
                    |pg: &PgId| map.pg_mapping(*pg).is_ok_and(|it| it.acting_primary == Some(3));
                pgs.filter(is_ours).for_each(|pg| activate(&for_maps, pg, map.epoch()));
            }
            let _past_intervals =
                map.osd(3).map(|OsdInfo { up_from, up_thru, .. }| (up_from, up_thru));
        })
        .on_monitor(|_: &Connection, _: Message| ())
        .on_manager(|_: &Connection, _: Message| ())
        .on_peer_event(|peer, event| println!("osd.{} is {event}", peer.id()));

    let (queue, mut requests) = tokio::sync::mpsc::unbounded_channel();
    let clients = Requests::new(&builder.handle(), move |it: Request| _ = queue.send(it));
    let replica = |primary: &Connection, copy: Message| {
        _ = primary.reply(Message::new(COPY).with_tid(copy.tid))
    };
    let running = builder.start(clients, replica).await?;
    if let Some(admin) = running.admin_socket() {
        let handle = osd.clone();
        admin.register_async("await epoch <epoch>", "wait for an OSD map", move |arguments| {
            let osd = handle.clone();
            async move { Ok(json!(osd.wait_for_epoch(arguments.parse("epoch")?).await.is_some())) }
        });
    }
    loop {
        tokio::select! {
            Some(request) = requests.recv() => serve(&osd, request).await,
            why = running.must_stop() => break eprintln!("stopping: {why}"),
        }
    }
    Ok(running.shutdown().await?)
}

fn activate(osd: &OsdHandle, pg: PgId, epoch: u32) {
    for request in
        [MonRequest::Alive(epoch), MonRequest::PgTemp(pg, vec![]), MonRequest::PgCreated(pg)]
    {
        let _ = osd.monitor_session().map(|session| session.try_send(request.encode(epoch)));
    }
    osd.report_pg(pg, 0b110, osd.osd_map().epoch());
    let _lease = (osd.peer_clock_at(4, osd.clock()), osd.manager_session());
    osd.set_healthy(true);
}

async fn serve(osd: &OsdHandle, request: Request) {
    if request.is_void() {
        return request.discard();
    }
    let reply = OsdOpReply::performing(request.op(), |operation| match operation {
        Operation::Write { truncation: None, .. } => Ok(Output::default()),
        _ => Err(Errno::NOT_SUPPORTED),
    });
    match replicate(osd, Message::new(COPY)).await {
        Ok(_) => request.reply(reply.with_version(1)),
        Err(_) => request.fail(Errno::HOST_DOWN),
    }
}

async fn replicate(osd: &OsdHandle, message: Message) -> anyhow::Result<Message> {
    let session = osd.peer(4).and_then(|peer| peer.connection()).ok_or(Errno::HOST_DOWN)?;
    let answer = osd.ask(&session, message, Duration::from_secs(30)).await?;
    Ok(answer.await?)
}
