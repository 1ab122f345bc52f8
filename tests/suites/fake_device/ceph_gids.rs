//! The GIDs that we send to a stock Ceph peer, which aborts on one that does not fit its own.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use osd_net::EntityType;
use osd_net_tests::fake::{Card, FakeFabric};
use osd_net_tests::rig::Rig;
use osd_net_tests::wait::with_timeout;

use crate::support::{default_host, host};

fn link_local_line(peer_qpn: &str) -> String {
    format!("0000:00000011:00000001:{peer_qpn}:fe800000000000000000000000000001\0")
}

/// Dials a listener that answers as Ceph does on its default GID, which the fake cards cannot reach.
/// Returns the first byte of each GID that the listener was sent, in hex.
async fn dial(rig: &Rig) -> Vec<String> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (addr, (tell, gids)) = (listener.local_addr().unwrap(), mpsc::channel());
    let serve = move |mut socket: TcpStream| {
        let mut bytes = [0; 65];
        // Ceph closes a socket that brings anything shorter, such as a banner.
        if socket.read(&mut bytes).is_ok_and(|len| len == bytes.len()) {
            let text = String::from_utf8_lossy(&bytes);
            tell.send(text[32..34].to_owned()).unwrap();
            socket.write_all(link_local_line(&text[5..13]).as_bytes()).unwrap();
        }
    };
    std::thread::spawn(move || {
        for socket in listener.incoming().take(3) {
            let serve = serve.clone();
            std::thread::spawn(move || serve(socket.unwrap()));
        }
    });
    let client = rig.client().start();
    let error = with_timeout("the dial fails", client.connect(EntityType::OSD, addr.into()))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("ms_async_rdma_gid_idx"), "{error}");
    gids.try_iter().collect()
}

#[tokio::test]
async fn a_listener_is_sent_no_gid_that_may_not_fit() {
    let fabric = FakeFabric::new(1);
    assert!(dial(&default_host(&fabric)).await.is_empty());
    assert!(dial(&host(&fabric, Card::HFI1, |_| ())).await.is_empty());
    let probing = |card| host(&fabric, card, |it| it.ceph_gid_probe = true);
    assert_eq!(dial(&probing(Card::default())).await, ["ff"]);
    let refuses_multicast = Card { takes_multicast_gid: false, ..Card::default() };
    assert!(dial(&probing(refuses_multicast)).await.is_empty());
}

#[tokio::test]
async fn a_dialler_whose_gid_we_cannot_reach_gets_no_answer() {
    let fabric = FakeFabric::new(2);
    let server = default_host(&fabric).osd(0).listen().await;
    let (mut socket, mut answer) =
        (TcpStream::connect(server.addr().socket()).unwrap(), Vec::new());
    socket.write_all(link_local_line("00000000").as_bytes()).unwrap();
    assert_eq!(socket.read_to_end(&mut answer).unwrap(), 0);
}
