//! A standalone OSD runs a write once, however often its client sends it.

use std::sync::Arc;

use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Output, Request, Requests};
use osd_net::{Config, EntityAddr, EntityName, EntityType, Inbox, Messenger, Network, Received};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::wait::{block_on, with_timeout};

/// One process of a client.
struct Client {
    messenger: Arc<dyn Messenger>,
    inbox: Inbox,
    addr: EntityAddr,
}

impl Client {
    fn new(addr: EntityAddr) -> Self {
        let (network, (handler, inbox)) = (Network::new(&Config::new()).unwrap(), Inbox::new());
        Self { messenger: network.messenger(EntityName::client(7)).build(handler), inbox, addr }
    }

    /// Sends the requests at once on a new connection, and cuts that when all are answered.
    async fn run(&self, requests: impl IntoIterator<Item = OsdOp>) -> Vec<OsdOpReply> {
        let connection = self.messenger.connection(EntityType::OSD, self.addr);
        let sent = requests.into_iter().map(|it| connection.try_send(it.encode()).unwrap()).count();
        let mut replies = Vec::new();
        while replies.len() < sent {
            if let Some(Received::Message(_, it)) = with_timeout("a reply", self.inbox.recv()).await
            {
                replies.push(OsdOpReply::decode(it).unwrap());
            }
        }
        connection.mark_down();
        connection.closed().await;
        replies
    }

    async fn read(&self) -> Vec<u8> {
        let reply =
            self.run([OsdOp::with_operations(1, "log", [Operation::read(0, 0)])]).await.remove(0);
        reply.into_data().unwrap().to_vec()
    }
}

fn append(tid: u64) -> OsdOp {
    OsdOp::with_operations(1, "log", [Operation::Append { data: "x".into() }]).with_tid(tid)
}

#[test]
fn no_other_clients_writes_make_a_resent_append_run_again() {
    block_on(async {
        for (depth, flags) in [(16, ""), (5000, ""), (16, "--dispatch queued")] {
            let daemon = Daemon::start(flags);
            let client = Client::new(daemon.addr);
            let first = client.run((1..=depth).map(append)).await;
            daemon.bench("--size 16 --depth 256 --ops 300000");
            let again = client.run((1..=depth).map(|tid| append(tid).with_attempt(1))).await;
            assert!(
                first.iter().map(OsdOpReply::version).eq(again.iter().map(OsdOpReply::version))
            );
            assert_eq!(client.read().await.len() as u64, depth);
        }
    });
}

#[test]
fn a_new_process_with_the_same_name_and_tids_loses_no_write() {
    block_on(async {
        let daemon = Daemon::start("");
        for runs in 1..=3 {
            let client = Client::new(daemon.addr);
            client.run([append(1), append(0), append(0)]).await;
            assert_eq!(client.read().await.len(), 3 * runs);
        }
    });
}

#[test]
fn a_write_that_was_told_to_try_again_runs_the_next_time() {
    block_on(async {
        let network = Network::new(&Config::new()).unwrap();
        let builder = network.osd(0);
        let clients = Requests::new(&builder.handle(), |request: Request| {
            let outcome = if request.op().attempt() == 0 { Err(Errno::TRY_AGAIN) } else { Ok(()) };
            let reply =
                OsdOpReply::performing(request.op(), |_| outcome.map(|()| Output::default()));
            request.reply(reply);
        });
        let osd = builder.start(clients, ()).await.unwrap();
        let replies =
            Client::new(osd.addrs().public).run([append(1), append(1).with_attempt(1)]).await;
        assert!(replies.iter().map(OsdOpReply::result).eq([Err(Errno::TRY_AGAIN), Ok(())]));
    });
}

#[test]
fn a_page_of_an_omap_is_cut_to_the_largest_message() {
    block_on(async {
        let daemon = Daemon::start("--ms-max-message-size 1M");
        let client = Client::new(daemon.addr);
        let request = |operation| OsdOp::with_operations(1, "omap", [operation]);
        let entry = |key: u8| (vec![b'a' + key].into(), vec![key; 400 << 10].into());
        client
            .run((0..8).map(|key| request(Operation::OmapSet { entries: vec![entry(key)] })))
            .await;
        let list = Operation::OmapGetValues { after: "".into(), max: 8, prefix: "".into() };
        let page = client.run([request(list)]).await.remove(0).into_data().unwrap();
        let expected = Output::omap_values(vec![entry(0), entry(1)], true);
        assert!(page.to_vec() == expected.payload().to_vec());
    });
}
