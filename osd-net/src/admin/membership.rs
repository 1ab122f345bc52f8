//! The admin commands that show an OSD's place in its cluster.

use serde_json::{Value, json};

use super::socket::AdminSocket;
use crate::membership::MembershipView;
use crate::monitor::View;

pub(crate) fn register_membership_commands(admin: &AdminSocket, view: &MembershipView) {
    let register = |usage, help, run: fn(&MembershipView) -> Value| {
        let view = view.clone();
        admin.register(usage, help, move |_| Ok(run(&view)));
    };
    register("status", "show the OSD's state in the cluster", status);
    register("pgs", "list the OSD's placement groups, and why any is not served", list_pgs);
}

/// The keys are those of Ceph's OSD, and `reason`.
fn status(view: &MembershipView) -> Value {
    let (View { map, pgs, .. }, state) = (&*view.monitor.view(), view.state.borrow().clone());
    let oldest_epoch = view.monitor.read(|state| state.oldest_epoch);
    json!({
        "cluster_fsid": map.fsid().to_string(),
        "osd_fsid": view.osd.uuid.to_string(),
        "whoami": view.osd.id,
        "state": state.name(),
        "reason": state.reason(),
        "oldest_map": oldest_epoch,
        "newest_map": map.epoch(),
        "cluster_osdmap_trim_lower_bound": oldest_epoch,
        "num_pgs": pgs.by_id.len(),
    })
}

fn list_pgs(view: &MembershipView) -> Value {
    let View { map, pgs, .. } = &*view.monitor.view();
    let pgs = pgs.by_id.iter().map(|(id, pg)| {
        json!({
            "pgid": id.to_string(),
            "served": pg.role.is_served(),
            "reason": map.pool(id.pool).and_then(|pool| pg.role.reason(pool, view.support)),
            "up": pg.mapping.up,
            "acting": pg.mapping.acting,
        })
    });
    json!({ "epoch": map.epoch(), "pgs": pgs.collect::<Value>() })
}
