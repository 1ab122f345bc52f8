//! Runs an OSD that answers reads, and a client that sends it one.

use osd_net::osd::{Errno, Op, OsdOp, OsdOpReply, decode_request, send_reply};
use osd_net::{
    Config, Connection, EntityName, EntityType, Inbox, Message, Network, Payload, Received,
};

/// Answers one request. This runs on a `msgr-worker-N` thread, so it must not block.
fn serve(connection: &Connection, message: Message) {
    let Some(request) = decode_request(connection, message) else { return };
    let reply = OsdOpReply::answering(&request, |op| match op {
        Op::Read { .. } => Ok(Payload::from("hello from osd.0")),
        _ => Err(Errno::NOT_SUPPORTED),
    });
    send_reply(connection, &request, reply);
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    // To use RDMA, change this to "async+rdma". The rest of the program stays the same.
    let network = Network::new(&Config::new().with("ms_type", "async+posix")?)?;

    let osd = network.messenger(EntityName::osd(0)).build(serve);
    let addr = osd.bind("127.0.0.1:0".parse()?).await?;

    // The client takes its replies from a queue, in its own task.
    let (handler, inbox) = Inbox::new();
    let client = network.messenger(EntityName::client(1)).build(handler);
    let connection = client.connect(EntityType::OSD, addr).await?;
    connection.send(OsdOp::new(1, "greeting", Op::read(0, 64)).encode()).await?;

    while let Some(received) = inbox.recv().await {
        if let Received::Message(_, message) = received {
            let data = OsdOpReply::decode(message)?.into_data()?;
            println!("{} over {}", data.to_vec().escape_ascii(), connection.transport());
            client.shutdown().await;
        }
    }
    osd.shutdown().await;
    Ok(())
}
