//! Where a request's time went, as the admin socket tells it.

use osd_net::osd::{Operation, OsdOp, OsdOpReply, Output, Request, Requests};
use osd_net::{Config, Connection, EntityName, EntityType, Messenger, Network, OsdNetwork};
use osd_net_tests::daemon::admin_request;
use osd_net_tests::wait::until;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// An OSD whose requests the test answers, and one client.
struct Setting {
    requests: UnboundedReceiver<Request>,
    connection: Connection,
    folder: tempfile::TempDir,
    _running: (OsdNetwork, std::sync::Arc<dyn Messenger>),
}

impl Setting {
    async fn new(options: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut config = Config::new()
            .with("admin_socket", folder.path().join("asok").to_str().unwrap())
            .unwrap();
        options.iter().for_each(|(name, value)| config.set(name, value).unwrap());
        let (network, (sender, requests)) = (Network::new(&config).unwrap(), unbounded_channel());
        let builder = network.osd(0);
        let clients = Requests::new(&builder.handle(), move |request| _ = sender.send(request));
        let osd = builder.start(clients, ()).await.unwrap();
        let client =
            Network::new(&Config::new()).unwrap().messenger(EntityName::client(7)).build(());
        let connection = client.connect(EntityType::OSD, osd.addrs().public).await.unwrap();
        Self { requests, connection, folder, _running: (osd, client) }
    }

    fn admin(&self, command: &str) -> Value {
        admin_request(
            &self.folder.path().join("asok"),
            format!("{}\0", json!({ "prefix": command })).as_bytes(),
        )
    }

    fn read(&self, tid: u64, name: &'static str, len: u64) {
        let op = OsdOp::with_operations(1, name, [Operation::read(0, len)]);
        self.connection.try_send(op.with_tid(tid).encode()).unwrap();
    }

    fn until_flag_points_are(&self, expected: &[&str]) {
        until(&format!("the requests are {expected:?}"), || {
            let dump = self.admin("dump_ops_in_flight");
            dump["ops"]
                .as_array()
                .unwrap()
                .iter()
                .map(|op| &op["type_data"]["flag_point"])
                .eq(expected)
        });
    }

    async fn answer(&mut self, len: usize) {
        let request = self.requests.recv().await.unwrap();
        let reply = OsdOpReply::performing(request.op(), |_| Ok(Output::data(vec![0; len])));
        request.reply(reply);
    }
}

fn wait_of(op: &Value, name: &str) -> f64 {
    op["type_data"]["waits"][name].as_f64().unwrap()
}

#[tokio::test]
async fn a_request_is_followed_through_the_throttle_and_the_store() {
    let mut it = Setting::new(&[("osd_client_message_cap", "1")]).await;
    let before = std::time::Instant::now();
    it.read(1, "first\n", 10);
    it.read(2, "second", 10);
    it.until_flag_points_are(&["waiting for the store", "waiting for the throttle"]);
    let first = it.requests.recv().await.unwrap();
    assert!(first.arrived_at() >= before && first.trace_context().is_none());
    (0..100).for_each(|step| first.mark_event(format!("step {step}")));
    it.until_flag_points_are(&["step 99", "waiting for the throttle"]);
    let count = |filter| it.admin(&format!("dump_ops_in_flight {filter}"))["num_ops"].take();
    assert_eq!(["client.7", "127.0.0.1", "client.8"].map(count), [2, 2, 0]);
    let held_for = wait_of(&it.admin("ops")["ops"][1], "throttle");

    let reply = OsdOpReply::performing(first.op(), |_| Ok(Output::data(vec![0; 10])));
    first.reply(reply);
    it.answer(10).await;
    it.until_flag_points_are(&[]);
    let history = it.admin("dump_historic_ops");
    let [first, second] = &history["ops"].as_array().unwrap()[..] else { panic!("{history}") };
    assert_eq!(
        first["description"],
        "osd_op(client.7.0:1 1.0 1:00000000:::first\\n:head [read 0~10] e0)"
    );
    assert_eq!(first["type_data"]["events"].as_array().unwrap().len(), 64 + 6);
    assert!(
        held_for > 0.0
            && wait_of(second, "throttle") > held_for
            && wait_of(first, "store") > held_for,
        "{history}"
    );
    assert_eq!(
        [wait_of(first, "throttle"), wait_of(second, "map"), wait_of(second, "memory")],
        [0.0; 3]
    );
    let counters = it.admin("perf dump osd")["osd"].take();
    assert_eq!(
        ["op_r", "op_w", "op_out_bytes", "op_wip"].map(|name| &counters[name]),
        [2, 0, 20, 0]
    );
}

#[tokio::test]
async fn a_reply_is_followed_until_its_client_reads_it() {
    const LEN: usize = 32 << 20;
    let mut it = Setting::new(&[("osd_op_history_size", "1"), ("ms_send_queue_bytes", "1M")]).await;
    it.connection.pause();
    for (tid, len) in [(1, 1), (2, LEN)] {
        it.read(tid, "name", len as u64);
        it.answer(len).await;
    }
    it.read(3, "name", 1);
    it.until_flag_points_are(&["waiting in the send queue", "waiting for memory"]);
    let queued_for = wait_of(&it.admin("ops")["ops"][0], "send_queue");

    it.connection.resume();
    it.until_flag_points_are(&["waiting for the store"]);
    let history = it.admin("dump_historic_ops");
    assert!(
        history["ops"][1].is_null() && wait_of(&history["ops"][0], "send_queue") > queued_for,
        "{history}"
    );
    assert!(wait_of(&it.admin("ops")["ops"][0], "memory") > 0.0);
    drop(it.requests.recv().await);
    it.until_flag_points_are(&[]);
}

#[tokio::test]
async fn without_the_tracker_requests_are_still_counted() {
    let mut it = Setting::new(&[("osd_enable_op_tracker", "false")]).await;
    it.read(1, "name", 1);
    until("it is in progress", || it.admin("perf dump osd")["osd"]["op_wip"] == 1);
    assert_eq!(it.admin("ops")["num_ops"], 0);
    it.answer(1).await;
    assert_eq!(
        (&it.admin("perf dump osd")["osd"]["op"], &it.admin("dump_historic_ops")["ops"]),
        (&json!(1), &json!([]))
    );
}
