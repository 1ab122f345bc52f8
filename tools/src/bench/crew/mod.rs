//! [`Crew`], the hosts that run one job together.
//!
//! Each host measures by itself, with objects of its own. The first of `--hosts` leads: it starts all at one moment,
//! stops them if it is stopped, and adds up their figures. Without `--hosts`, the crew is this host alone.

mod follower;
pub(super) mod fuzzing;
mod leader;
mod protocol;

use std::sync::Arc;
use std::time::Duration;

use osd_net::{Config, EntityName, Messenger, Network, Policy};

use self::follower::Follower;
use self::leader::Leader;
use super::hosts;
use super::results::Figures;
use super::stop::StopFlag;

pub(super) struct Crew {
    role: Role,
    size: u64,
    /// Every host listens, so that several copies on one machine each find their own place in the list.
    _listener: Option<Arc<dyn Messenger>>,
}

enum Role {
    Alone,
    Leader(Arc<Leader>),
    Follower(Follower),
}

impl Crew {
    pub(super) const ALONE: Self = Self { role: Role::Alone, size: 1, _listener: None };

    /// Finds this host's place in the list, and waits for the others. `job` describes all that they must agree on.
    ///
    /// # Errors
    ///
    /// Fails if this host is not on the list, or if it follows and the leader does not take it within `wait`.
    pub(super) async fn gather(
        list: &str,
        job: &str,
        wait: Duration,
        config: &Config,
        stop: &StopFlag,
    ) -> anyhow::Result<Self> {
        let hosts = hosts::resolve(list).await?;
        // A network of its own keeps the crew apart from the load, and from the monitors' tickets.
        let config = hosts::config_between_hosts(config)?
            .with("ms_async_op_threads", "1")?
            .with("ms_async_spin", "false")?;
        let network =
            Network::new(&config.with("ms_max_message_size", protocol::MAX_MESSAGE_SIZE)?)?;
        let (job, size) = (hosts::flags_hash(&hosts, job), hosts.len() as u64);
        // A host learns its place only by listening, so each is ready to lead.
        let leader = Arc::new(Leader::new(&hosts, job, stop));
        let listener = network
            .messenger(EntityName::osd(0))
            .default_policy(Policy::stateless_server())
            .build(leader.clone());
        let role = match hosts::bind(&*listener, &hosts, network.config()).await? {
            0 => Role::Leader(leader.gather(wait).await),
            me => Role::Follower(Follower::join(&network, &hosts, (me, job), wait, stop).await?),
        };
        Ok(Self { role, size, _listener: Some(listener) })
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn is_first(&self) -> bool {
        !matches!(self.role, Role::Follower(_))
    }

    /// Says that this host is ready, and waits until all are, or until the run is stopped.
    pub(super) async fn wait_for_all(&self) {
        match &self.role {
            Role::Alone => {}
            Role::Leader(leader) => leader.start().await,
            Role::Follower(follower) => follower.wait_for_start().await,
        }
    }

    /// Waits until all have measured. The first host then adds the others' figures to its own, and returns each host's by
    /// its name. Any other goes on waiting until it is [released](Self::release).
    pub(super) async fn exchange(&self, figures: &mut Figures) -> Vec<(String, Figures)> {
        match &self.role {
            Role::Alone => {}
            Role::Leader(leader) => return leader.collect(figures).await,
            Role::Follower(follower) => follower.hand_in(Ok(figures.clone())).await,
        }
        Vec::new()
    }

    /// Lets the other hosts remove their objects.
    pub(super) fn release(&self) {
        if let Role::Leader(leader) = &self.role {
            leader.release();
        }
    }

    /// Tells the others why this host cannot run the job.
    pub(super) async fn give_up(&self, why: String) {
        match &self.role {
            Role::Alone => {}
            Role::Leader(leader) => leader.dismiss(why).await,
            Role::Follower(follower) => follower.hand_in(Err(why)).await,
        }
    }

    /// Returns the name of the host that has this one's figures, unless this is the first.
    ///
    /// # Errors
    ///
    /// Fails if that host has not got them.
    pub(super) fn reporter(&self) -> Option<anyhow::Result<&str>> {
        match &self.role {
            Role::Follower(follower) => Some(follower.outcome()),
            _ => None,
        }
    }
}
