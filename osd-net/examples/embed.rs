//! Runs two plain messengers, which speak a protocol of this program's own.

use osd_net::{Config, Connection, EntityName, EntityType, Inbox, Message, Network, Received};

/// The type of this program's message. Embedders take their types from 0x7000 up.
const GREETING: u16 = 0x7000;

/// Answers one message. This runs on a `msgr-worker-N` thread, so it must not block.
fn greet(connection: &Connection, message: Message) {
    if message.kind == GREETING {
        let _ = connection.reply(Message::new(GREETING).with_data("hello from osd.0"));
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    // To use RDMA, change this to "async+rdma". The rest of the program stays the same.
    let network = Network::new(&Config::new().with("ms_type", "async+posix")?)?;

    let server = network.messenger(EntityName::osd(0)).build(greet);
    let addr = server.bind("127.0.0.1:0".parse()?).await?;

    // The client takes its messages from a queue, in its own task.
    let (handler, inbox) = Inbox::new();
    let client = network.messenger(EntityName::client(1)).build(handler);
    let connection = client.connect(EntityType::OSD, addr).await?;
    connection.send(Message::new(GREETING)).await?;

    while let Some(received) = inbox.recv().await {
        if let Received::Message(_, answer) = received {
            println!("{} over {}", answer.data.to_vec().escape_ascii(), connection.transport());
            client.shutdown().await;
        }
    }
    server.shutdown().await;
    Ok(())
}
