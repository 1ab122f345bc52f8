//! Heartbeats over unreliable-datagram queue pairs.
//!
//! Each local address has a small fixed set of pairs, whatever the number of peers. A peer is
//! assigned to one, and its address handle is made, when it is added. A datagram begins with a
//! token that names its reader.

mod carrier;

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use osd_net_msgr::driver::{DatagramEndpoint, DatagramFabric, Outlet};
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use osd_net_msgr::{Error, encoded_as_fields};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use self::carrier::{Carrier, Seat, TOKEN_LEN};
use crate::device::Device;
use crate::dispatcher::{Setup, Site};
use crate::verbs::{AddressHandle, PairAddr, Route};
use crate::{Dispatcher, Settings};

const PAIRS_PER_ADDRESS: usize = 2;
const VERSION: u8 = 1;

/// The pairs of all addresses. Each lives for as long as its task does.
#[derive(Default)]
pub(crate) struct Carriers(Mutex<Vec<Weak<Carrier>>>);

impl Carriers {
    /// The site's pair with the fewest peers. A slow call, if the set has yet to be made.
    fn lightest(
        &self,
        device: &Arc<Device>,
        site: &Site,
        on: &Handle,
    ) -> Result<Arc<Carrier>, Error> {
        let mut all = self.0.lock();
        all.retain(|carrier| carrier.strong_count() > 0);
        let mut set: Vec<_> =
            all.iter().filter_map(Weak::upgrade).filter(|it| it.serves(site)).collect();
        while set.len() < PAIRS_PER_ADDRESS {
            let carrier = Carrier::new(device.clone(), site.clone()).map_err(|error| {
                Error::Rdma(format!("{} cannot make a datagram queue pair: {error}", device.name))
            })?;
            on.spawn(carrier.clone().serve());
            all.push(Arc::downgrade(&carrier));
            set.push(carrier);
        }
        set.sort_by_key(|carrier| carrier.seats_taken());
        Ok(set.swap_remove(0))
    }
}

#[async_trait]
impl DatagramFabric for Dispatcher {
    async fn endpoint(&self, local: IpAddr) -> Result<Box<dyn DatagramEndpoint>, Error> {
        let (carriers, settings, worker) =
            (self.carriers.clone(), self.settings.clone(), Handle::current());
        self.at_site(local, move |device, site, setup| {
            let (seat, arrivals) = carriers.lightest(&device, &site, &worker)?.seat();
            Ok(Box::new(Unaimed { seat, arrivals, site, setup, settings }) as _)
        })
        .await
    }
}

struct Description {
    network: u8,
    gid: [u8; 16],
    lid: u16,
    number: u32,
    mtu: u16,
    token: u64,
}

encoded_as_fields!(Description { network, gid, lid, number, mtu, token });

struct Unaimed {
    seat: Seat,
    arrivals: mpsc::Receiver<Bytes>,
    site: Site,
    setup: Setup,
    settings: Arc<Settings>,
}

#[async_trait]
impl DatagramEndpoint for Unaimed {
    fn describe(&self) -> Bytes {
        let Self { site, seat, .. } = self;
        let description = Description {
            network: site.roce_version(),
            gid: site.gid.value.octets(),
            lid: site.lid,
            number: seat.pair,
            mtu: site.mtu,
            token: seat.token,
        };
        Encoder::default().versioned(VERSION, 1, |out| _ = out.put(description)).finish()
    }

    async fn aim(
        self: Box<Self>,
        peer: Bytes,
    ) -> Result<(Arc<dyn Outlet>, mpsc::Receiver<Bytes>), Error> {
        let Self { seat, arrivals, site, setup, settings } = *self;
        let Description { network, gid, lid, number, mtu, token } =
            Decoder::new(&peer).versioned("a datagram endpoint", VERSION)?.1.get()?;
        site.check_peer(network, mtu)?;
        let peer = PairAddr { gid: gid.into(), lid, number, first_psn: 0 };
        let route = Route { mtu: mtu.min(site.mtu), ..site.route_to(peer, &settings) };
        let aim = move || {
            let address =
                seat.address_handle(&route).map_err(|error| site.no_path(&route, &error))?;
            let longest = usize::from(route.mtu) - TOKEN_LEN;
            Ok((Arc::new(Aimed { seat, address, number, token, longest }) as _, arrivals))
        };
        setup.run_aside(aim).await
    }
}

/// All that is kept for a peer.
struct Aimed {
    seat: Seat,
    address: Arc<dyn AddressHandle>,
    number: u32,
    token: u64,
    longest: usize,
}

impl Outlet for Aimed {
    fn longest(&self) -> usize {
        self.longest
    }

    fn send(&self, datagram: &[u8]) {
        if datagram.len() <= self.longest {
            self.seat.send((&self.address, self.number), self.token, datagram);
        }
    }
}
