//! Runs two OSDs in one process, with heartbeats, a message between them, and an admin command.

use osd_net::serde_json::json;
use osd_net::{Config, Connection, Inbox, Message, Network, PeerEvent, Received};

/// The type of this program's message. Embedders take their types from 0x7000 up.
const GREETING: u16 = 0x7000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    // A real daemon would read a ceph.conf, and would run only one OSD.
    let network = Network::new(&Config::new())?;
    let no_clients = |_: &Connection, _: Message| ();

    let (from_osds, inbox) = Inbox::new();
    let second = network.osd(1).start(no_clients, from_osds).await?;

    let first = network.osd(0).on_peer_event(|peer, event| {
        println!("osd.{} is {event}", peer.id());
        if let (PeerEvent::Up, Some(session)) = (event, peer.connection()) {
            let _ = session.try_send(Message::new(GREETING).with_data("hello"));
        }
    });
    let first = first.start(no_clients, |_: &Connection, _: Message| ()).await?;
    first.add_peer(1, second.addrs().public)?;

    // The OSD has an admin socket only if the option `admin_socket` is set.
    if let Some(admin) = first.admin_socket() {
        admin.register("double <n>", "double a number", |arguments| {
            Ok(json!({ "result": 2.0 * arguments.parse::<f64>("n")? }))
        });
    }

    while let Some(received) = inbox.recv().await {
        if let Received::Message(_, message) = received {
            println!("osd.1 got {}", message.data.to_vec().escape_ascii());
            break;
        }
    }
    first.shutdown().await?;
    Ok(second.shutdown().await?)
}
