//! The admin commands that show an OSD's place in its cluster.

use std::sync::Arc;

use osd_net_msgr::auth::Key;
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
    register(
        "flush_pg_stats",
        "report to the manager now, and show that report's number",
        |member| member.flush_stats().into(),
    );

    let credentials = member.monitor.network.credentials().cloned();
    admin.register("rotate-key", "use the key that `ceph tell -i FILE` sends along", move |arguments| {
        let text = arguments.get("input").ok_or("send the new key along, with `ceph tell -i FILE`")?;
        let key = Key::from_base64(text.trim()).map_err(|why| format!("the key cannot be read: {why}"))?;
        credentials.as_ref().ok_or("this OSD uses no key")?.rotate_key(key);
        Ok(json!({ "success": "the key is used from the next handshake on: put it into the keyring too" }))
    });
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
