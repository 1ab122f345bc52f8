//! A queue pair with all that it holds of its device, from its making to its retirement.

use std::sync::Arc;

use osd_net_msgr::Error;

use crate::Settings;
use crate::device::{Device, Inlet, Lease, Stat};
use crate::dispatcher::{Setup, Site};
use crate::memory::Buffer;
use crate::verbs::{Pair, PairAddr, Route, Shape};

const PSN_MASK: u32 = 0xff_ffff;

/// What a queue pair is to have.
pub(crate) struct Needs {
    pub sends: u32,
    pub windows: usize,
    /// Its own receive buffers. With none it uses the shared queue.
    pub slots: Vec<Buffer>,
}

/// What must stay alive until a queue pair has drained.
pub(crate) struct Holdings {
    pub pair: Pair,
    pub lease: Lease,
    pub inlet: Arc<Inlet>,
    pub device: Arc<Device>,
    pub connected: bool,
}

/// Dropping it hands the pair to the set-up thread, to be drained and destroyed.
pub(crate) struct Conduit {
    holdings: Option<Holdings>,
    pub setup: Setup,
    pub settings: Arc<Settings>,
    first_psn: u32,
}

impl Conduit {
    /// A slow call, for the set-up thread.
    pub fn new(
        Needs { sends, windows, slots }: Needs,
        device: Arc<Device>,
        site: Site,
        setup: Setup,
        settings: Arc<Settings>,
    ) -> Result<Self, Error> {
        let name = &device.name;
        let lease = device.lender.lease().ok_or_else(|| {
            device.recall_credits();
            Error::Rdma(format!(
                "{name} has no receive buffers left for another peer: raise \
                 ms_async_rdma_pinned_bytes, and memlock with it"
            ))
        })?;
        let shape = Shape { port: site.port, sends, own_receives: slots.len() as u32, windows };
        let made = device
            .nic
            .clone()
            .queue_pair(shape)
            .and_then(|raw| Pair::new(raw, sends as usize - 1, slots));
        let pair = made.map_err(|error| {
            Error::Rdma(format!(
                "{name} cannot make a queue pair ({error}): check `ulimit -l`, and the card's \
                 limits in `ibv_devinfo -v`"
            ))
        })?;
        let inlet = Arc::new(Inlet::new(site));
        device.inlets.insert(pair.number(), inlet.clone());
        let holdings = Some(Holdings { pair, lease, inlet, device, connected: false });
        Ok(Self { holdings, setup, settings, first_psn: fastrand::u32(..) & PSN_MASK })
    }

    pub fn addr(&self) -> PairAddr {
        let site = &self.inlet.site;
        PairAddr {
            gid: site.gid.value,
            lid: site.lid,
            number: self.pair.number(),
            first_psn: self.first_psn,
        }
    }

    /// The route to `peer` for SENDs with credits, at this port's own MTU.
    pub fn route_to(&self, peer: PairAddr) -> Route {
        let peer = PairAddr { first_psn: peer.first_psn & PSN_MASK, ..peer };
        Route { first_psn: self.first_psn, ..self.inlet.site.route_to(peer, &self.settings) }
    }

    pub async fn connect(mut self, route: Route) -> Result<Self, Error> {
        let setup = self.setup.clone();
        let connect = move || {
            self.connected = true;
            self.pair.connect(&route).map_err(|error| self.inlet.site.no_path(&route, &error))?;
            Ok(self)
        };
        setup.run_aside(connect).await
    }

    /// Posts the requests that have been gathered.
    pub fn ring(&mut self) -> Result<(), Error> {
        // Unsignalled buffers stay with an idle pair, so they may take only half of the pool.
        if self.device.sends.free_bytes() < self.device.sends.size() / 2 {
            self.pair.signal();
        }
        let rang = self.pair.ring().map_err(|error| self.fault(format!("cannot post: {error}")))?;
        if rang {
            self.device.stats.add(Stat::Doorbells, 1);
        }
        Ok(())
    }

    pub fn fault(&self, what: impl std::fmt::Display) -> Error {
        Error::Rdma(format!("RDMA on {}: {what}", self.device.name))
    }
}

impl std::ops::Deref for Conduit {
    type Target = Holdings;

    fn deref(&self) -> &Holdings {
        self.holdings.as_ref().expect("taken only on drop")
    }
}

impl std::ops::DerefMut for Conduit {
    fn deref_mut(&mut self) -> &mut Holdings {
        self.holdings.as_mut().expect("taken only on drop")
    }
}

impl Drop for Conduit {
    fn drop(&mut self) {
        self.holdings.take().into_iter().for_each(|holdings| self.setup.retire(holdings));
    }
}
