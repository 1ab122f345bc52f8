//! A third process that claims the name and address of one node, and connects to the other.

use std::sync::Arc;

use osd_net::{EntityName, EntityType, Mode, Policy};
use osd_net_msgr::Policies;
use osd_net_msgr::auth::AuthConfig;
use osd_net_msgr::proto::{LocalEntity, Registry, ServerHandshake, Settings, SocketAddrs};

use super::network::take_output;
use super::setup::cephx;
use super::world::World;
use crate::keys;

/// A handshake is over after fewer round trips than this.
const ROUND_TRIPS: usize = 8;

/// Runs the intruder's handshake with `node`, which demands cephx in `mode`. It panics if the
/// handshake gets as far as a request for a session.
pub(super) fn intrude(world: &mut World, node: usize, mode: Mode) {
    let (name, now) = (EntityName::osd(1 - node as u32), world.now);
    let (what, auth) = match world.rng.u8(..3) {
        0 => ("no key", AuthConfig::default()),
        1 => ("a wrong key", cephx(keys::credentials(&name.to_string(), keys::OTHER_KEY), mode)),
        _ => ("another OSD's key", cephx(keys::credentials("osd.2", world.setup.key()), mode)),
    };
    world.trace(format_args!("FAULT an intruder with {what} claims to be {name}"));
    let (target, claimed_addr) = (&world.nodes[node], world.nodes[1 - node].addr);
    let mut local = LocalEntity::new(name, Settings { auth, ..Settings::default() }, 0, 1);
    assert!(local.set_addrs(claimed_addr.into()));
    local.enable_rdma();
    let registry = Registry::new(Arc::new(local), Policies::new(Policy::lossy_client()));
    let mut intruder = registry.connect((EntityType::OSD, target.addr), 1, now);

    let (local, remote) = (claimed_addr.socket(), target.addr.socket());
    intruder.handle_timeout(now);
    intruder.handle_connected(SocketAddrs { local, remote, starts_on_rdma: false });
    let addrs = SocketAddrs { local: remote, remote: local, starts_on_rdma: false };
    let mut handshake = ServerHandshake::new(&target.local, addrs, now);
    for _ in 0..ROUND_TRIPS {
        let Some(link) = intruder.link() else { break };
        handshake.link.feed(take_output(link, usize::MAX).into());
        if handshake.advance(&target.local, now).is_err() {
            break;
        }
        link.feed(take_output(&mut handshake.link, usize::MAX).into());
        while intruder.poll_action(now).is_some() {}
        handshake = handshake.finish().err().unwrap_or_else(|| panic!("{what} got in as {name}"));
    }
    world.checker.totals.intruders += 1;
}
