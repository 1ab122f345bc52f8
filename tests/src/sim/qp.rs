//! The model of the RC queue pairs that a link upgrades to. Each slow step of their set-up ends only
//! when the simulation says so, and may fail or hang.

use std::collections::VecDeque;

use osd_net::Error;
use osd_net_msgr::proto::{Side, UpgradeAction, UpgradeOutcome};

use super::network::EndId;
use super::world::World;

pub(super) struct Qp {
    /// The queue pair's number, which is all that its endpoint holds.
    qpn: u32,
    dest_qpn: Option<u32>,
    step: Option<Step>,
    /// The current step never ends.
    pub hangs: bool,
    has_probe: bool,
    pub input: VecDeque<u8>,
}

#[derive(Clone, Copy)]
enum Step {
    Create,
    Connect { dest_qpn: u32 },
    Probe(Side),
}

impl Qp {
    pub(super) fn is_connected_to(&self, other: &Option<Qp>) -> bool {
        other
            .as_ref()
            .is_some_and(|it| (it.dest_qpn, self.dest_qpn) == (Some(self.qpn), Some(it.qpn)))
    }
}

impl World {
    /// Begins the step that a session asks for.
    pub(super) fn handle_upgrade(&mut self, id: EndId, action: UpgradeAction) {
        match action {
            UpgradeAction::CreateQp => {
                self.latest_qpn += 1;
                self.end_mut(id).qp = Some(Qp {
                    qpn: self.latest_qpn,
                    dest_qpn: None,
                    step: Some(Step::Create),
                    hangs: false,
                    has_probe: false,
                    input: VecDeque::new(),
                });
            }
            UpgradeAction::ConnectQp(endpoint) => {
                let dest_qpn = u32::from_le_bytes(endpoint[..].try_into().unwrap());
                self.idle_qp(id).step = Some(Step::Connect { dest_qpn });
            }
            UpgradeAction::Probe(side) => {
                self.idle_qp(id).step = Some(Step::Probe(side));
                if side == Side::Connecting {
                    self.send_probe(id);
                }
            }
            UpgradeAction::DestroyQp => {
                assert!(!self.end(id).writes_to_qp, "a queue pair was destroyed while in use");
                self.end_mut(id).qp = None;
            }
            UpgradeAction::SwitchWrites(last_on_tcp) => {
                assert!(self.idle_qp(id).has_probe, "writes switched before the probe");
                self.write_to_wire(id, &last_on_tcp.slices().collect::<Vec<_>>().concat());
                self.end_mut(id).writes_to_qp = true;
            }
            UpgradeAction::SwitchReads => {
                assert!(self.end(id).writes_to_qp, "reads switched before writes");
                self.end_mut(id).reads_from_qp = true;
                self.checker.totals.upgrades += 1;
            }
        }
    }

    fn idle_qp(&mut self, id: EndId) -> &mut Qp {
        let qp = self.end_mut(id).qp.as_mut().filter(|qp| qp.step.is_none());
        qp.expect("a step began before the previous one had ended")
    }

    fn send_probe(&mut self, from: EndId) {
        let wire = &mut self.wires[from.wire];
        let [sender, receiver] = wire.ends.get_disjoint_mut([from.end, 1 - from.end]).unwrap();
        if let Some(qp) = receiver.qp.as_mut().filter(|it| it.is_connected_to(&sender.qp)) {
            qp.has_probe |= !wire.is_silent && !self.rdma_path_is_down;
        }
    }

    /// Returns whether the end's queue pair has a step that could succeed now.
    pub(super) fn can_finish_qp_step(&self, id: EndId) -> bool {
        self.end(id).qp.as_ref().is_some_and(|qp| match qp.step {
            Some(Step::Probe(_)) => qp.has_probe && !qp.hangs,
            step => step.is_some() && !qp.hangs,
        })
    }

    /// Ends the step of the end's queue pair, if it has one, and tells the session.
    pub(super) fn finish_qp_step(&mut self, id: EndId, fails: bool) {
        let end = self.end_mut(id);
        let Some(qp) = &mut end.qp else { return };
        let Some(step) = qp.step.take() else { return };
        let outcome = match step {
            _ if fails => {
                end.qp = None;
                UpgradeOutcome::Failed(Error::rdma("a verbs call failed"))
            }
            Step::Create => UpgradeOutcome::Created(qp.qpn.to_le_bytes().to_vec().into()),
            Step::Connect { dest_qpn } => {
                qp.dest_qpn = Some(dest_qpn);
                UpgradeOutcome::Connected
            }
            Step::Probe(side) => {
                if side == Side::Accepting {
                    self.send_probe(id);
                }
                UpgradeOutcome::Probed
            }
        };
        let (session, now) = (self.end(id).session.unwrap(), self.now);
        self.trace(format_args!("session {session}: {outcome:?}"));
        self.session(session).handle_upgrade_outcome(outcome, now);
        self.turn(session);
    }
}
