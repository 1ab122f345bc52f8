//! Builds an OSD's four messengers, and has them listen.

use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::runtime::ListenPlan;
use osd_net_msgr::wire::codec::AddrVec;

use super::dispatch::{FromClients, FromOsds};
use super::heartbeat::{HeartbeatMessenger, MapSharing};
use super::peers::{PeerContext, PeerEventCallback, PeerTable};
use crate::process::config::NoAddress;
use crate::process::network::Network;
use crate::rados::{OsdAddrs, OsdOp};
use crate::{EntityAddr, EntityName, EntityType, Error, Messenger, Policy};

/// How often an OSD that waits for a network looks at this host's addresses.
const NETWORK_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Listening {
    pub(super) public: Arc<dyn Messenger>,
    /// This has the other three messengers, and no peer yet.
    pub(super) table: Arc<PeerTable>,
    /// Each messenger's addresses, in the order of the fields of [`OsdAddrs`].
    pub(super) addr_vecs: [AddrVec; 4],
    pub(super) map_sharing: Arc<MapSharing>,
}

/// Chooses the addresses. An OSD of a cluster waits up to `client_mount_timeout` for a network that is not up yet.
pub(super) async fn plan(
    network: &Network,
    monitors: &[EntityAddr],
) -> Result<[ListenPlan; 4], NoAddress> {
    let (config, began) = (network.config(), osd_net_msgr::clock::now());
    let patience =
        if monitors.is_empty() { Duration::ZERO } else { config.options.client_mount_timeout.0 };
    let mut logged = None;
    loop {
        match config.listen_plans(monitors) {
            Err(NoAddress::NotYet(why)) if osd_net_msgr::clock::now() - began < patience => {
                if logged.replace(why.clone()).as_ref() != Some(&why) {
                    tracing::warn!("waiting for the network: {why}");
                }
                // The caller's runtime may have no timers.
                let _ = network
                    .workers
                    .spawn(async { tokio::time::sleep(NETWORK_POLL_INTERVAL).await })
                    .await;
            }
            outcome => return outcome,
        }
    }
}

pub(super) async fn listen(
    network: &Network,
    plans @ [.., front_plan, back_plan]: &[ListenPlan; 4],
    (from_clients, from_osds): (FromClients, FromOsds),
    on_peer_event: PeerEventCallback,
) -> Result<Listening, Error> {
    let (osd, config) = (from_clients.osd.clone(), network.config());
    let name = EntityName::osd(osd.id());
    let messenger = |label| network.messenger(name).label(label);
    let public = messenger("public")
        .default_policy(config.client_policy().discard_oversized_data(OsdOp::KIND))
        // OSDs get a throttle of their own, so that busy clients cannot delay an address lookup.
        .policy(EntityType::OSD, config.client_policy())
        .build(from_clients);
    let cluster = messenger("cluster")
        .on_cluster_network()
        .default_policy(config.client_policy())
        .policy(EntityType::OSD, Policy::lossless_peer())
        .build(from_osds);
    let map_sharing = MapSharing::new(&cluster);
    let for_heartbeats = network.on_heartbeat_worker()?;
    let heartbeats = [
        (for_heartbeats.messenger(name).label("heartbeat-front"), front_plan),
        (for_heartbeats.messenger(name).label("heartbeat-back").on_cluster_network(), back_plan),
    ];
    let [front, back] = heartbeats.map(|(builder, plan)| {
        let ip = plan.addrs[0].socket().ip();
        HeartbeatMessenger::new(builder, ip, osd.0.liveness.clone(), map_sharing.clone())
    });

    // A messenger whose port is given comes first, so that no other takes that port from the range.
    let mut order = [0, 1, 2, 3];
    order.sort_by_key(|index| plans[*index].addrs[0].socket().port() == 0);
    let messengers = [&public, &cluster, &front.messenger, &back.messenger];
    let mut addr_vecs = <[AddrVec; 4]>::default();
    for index in order {
        addr_vecs[index] = messengers[index].listen(&plans[index]).await?;
    }

    let health = osd.0.health.clone();
    let on_event: PeerEventCallback = Box::new(move |peer, event| {
        _ = health.guard("on_peer_event", || on_peer_event(peer, event))
    });
    let context = PeerContext::new((network, for_heartbeats), name, [front, back], on_event);
    let addrs = OsdAddrs::first_of(&addr_vecs).expect("each plan has a msgr2 address");
    let table = Arc::new(PeerTable::new(context, cluster, addrs, osd.0.view.clone()));
    Ok(Listening { public, table, addr_vecs, map_sharing })
}
