//! The admin commands that show an OSD's place in its cluster.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::AdminSocket;
use crate::osd::membership::Member;
use crate::osd::pgs::View;

pub(crate) fn register_membership_commands(admin: &AdminSocket, member: &Arc<Member>) {
    let register = |usage, help, run: fn(&Member) -> Value| {
        let member = Arc::downgrade(member);
        admin.register(usage, help, move |_| {
            Ok(run(&*member.upgrade().ok_or("the OSD has shut down")?))
        });
    };
    register("status", "show the OSD's state in the cluster", status);
    register("pgs", "list the OSD's placement groups, and why any is not served", list_pgs);
}

/// The keys are those of Ceph's OSD, and `reason`.
fn status(member: &Member) -> Value {
    let (View { map, pgs, .. }, state) = (&*member.view(), member.state.get());
    let oldest_epoch = member.monitor.state().read(|state| state.oldest_epoch);
    json!({
        "cluster_fsid": map.fsid().to_string(),
        "osd_fsid": member.identity.uuid.to_string(),
        "whoami": member.identity.id,
        "state": state.name(),
        "reason": state.reason(),
        "oldest_map": oldest_epoch,
        "newest_map": map.epoch(),
        "cluster_osdmap_trim_lower_bound": oldest_epoch,
        "num_pgs": pgs.by_id.len(),
    })
}

fn list_pgs(member: &Member) -> Value {
    let View { map, pgs, .. } = &*member.view();
    let pgs = pgs.by_id.iter().map(|(id, pg)| {
        json!({
            "pgid": id.to_string(),
            "served": pg.role.is_served(),
            "reason": map.pool(id.pool).and_then(|pool| pg.role.reason(pool, member.support)),
            "up": pg.mapping.up,
            "acting": pg.mapping.acting,
        })
    });
    json!({ "epoch": map.epoch(), "pgs": pgs.collect::<Value>() })
}
