//! Boots an OSD into the cluster, and has it marked down at the end. The CRUSH map is never changed.

use std::sync::Arc;
use std::time::Duration;

use osd_net_msgr::runtime::OwnThread;
use tokio::time::timeout;

use super::lifecycle::OsdState;
use super::member::Member;
use super::mgr_reports::MgrReporter;
use super::mon_reports::MonReporter;
use super::{census, failure_reporter, given_up, metadata, neighbours};
use crate::cluster::MgrClient;
use crate::osd::requests::Service;
use crate::process::network::TaskGuard;
use crate::rados::{ClusterError, ClusterErrorKind};

/// How long a stopping OSD waits for the monitors to mark it down. This is the default of Ceph's
/// `osd_mon_shutdown_timeout`.
const MARK_DOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps an OSD up in the map. If it is dropped without [`leave`](Self::leave), the OSD stays up
/// until its peers report it.
pub(crate) struct Membership {
    member: Arc<Member>,
    tasks: [TaskGuard; 5],
    _census_thread: OwnThread,
}

impl Membership {
    /// Boots, and waits until the map shows the OSD up. `ceph osd new` must have made the OSD with this UUID, and each address should
    /// have a nonce that differs from the last run's.
    ///
    /// # Errors
    /// Fails if no monitor answers, if the id is a stock OSD's, or if the cluster does not accept the OSD.
    pub(crate) async fn boot(
        member: Arc<Member>,
        service: Arc<dyn Service>,
        manager: Arc<MgrClient>,
    ) -> Result<Self, ClusterError> {
        let Member { monitor, identity, .. } = &*member;
        monitor.wait_until_ready().await?;
        metadata::check_id(monitor, &member.osd.osd_map(), identity.id).await?;
        given_up::load(&member).await;
        let metadata = metadata::collect(monitor, identity).await;

        let network = &monitor.network;
        let no_thread =
            |why| ClusterErrorKind::System.because(format!("cannot start a thread: {why}"));
        let mut census_thread =
            network.workers.start_own_thread("osd-pgs", "embedder").map_err(no_thread)?;
        census_thread.spawn(census::run(member.clone(), service));
        let (mut reporter, known_as) =
            (MgrReporter::new(member.clone()), (identity.id, identity.addr_vecs[0].clone()));
        let tasks = [
            network.spawn(MonReporter::new(member.clone(), metadata).run()),
            network.spawn(
                manager.run(monitor.clone(), known_as, move |wishes| reporter.encode(wishes)),
            ),
            network.spawn(failure_reporter::run(member.clone())),
            network.spawn(neighbours::run(member.clone())),
            network.spawn(given_up::save_changes(member.clone())),
        ];
        let membership = Self { member, tasks, _census_thread: census_thread };
        membership.booted().await.map(|()| membership)
    }

    /// Waits until the map shows the OSD up. The time limit does not hold under `noup` or while the OSD
    /// is misplaced, since only an operator ends those.
    async fn booted(&self) -> Result<(), ClusterError> {
        loop {
            let member = self.member.clone();
            let is_settled = |state: &OsdState| {
                matches!(state, OsdState::Active | OsdState::Stopping(_)).then_some(())
            };
            let settled = async move { member.state.wait_for(is_settled).await };
            let outcome =
                self.member.monitor.with_timeout("the OSD to be marked up", settled).await;
            if let Some(why) = self.member.osd.0.health.reason_to_stop() {
                return Err(why);
            }
            return match (outcome, self.member.state.get()) {
                (Ok(()), _) | (_, OsdState::Active) => Ok(()),
                (Err(_), OsdState::HeldByNoup | OsdState::Misplaced(_)) => continue,
                (Err(error), state) => {
                    let advice = state.reason().unwrap_or_default();
                    Err(error.kind().because(format!("{error}; {advice}")))
                }
            };
        }
    }

    /// Asks to be marked down, and waits until the map shows that. Clients then turn to other OSDs
    /// at once, and need not wait for a failure report.
    pub(crate) async fn leave(self) -> Result<(), ClusterError> {
        drop(self.tasks);
        let (member, id) = (self.member.clone(), self.member.identity.id);
        let marked_down = async move { timeout(MARK_DOWN_TIMEOUT, member.ask_until_down()).await };
        match self.member.monitor.network.workers.spawn(marked_down).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(ClusterErrorKind::TimedOut.because(format!(
                "no monitor has marked osd.{id} down within {MARK_DOWN_TIMEOUT:?}"
            ))),
        }
    }
}
