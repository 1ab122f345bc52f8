//! A connection to an OSD, which an osd-net daemon answers without touching any object.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::process::config::StackType;
use crate::process::network::Network;
use crate::rados::ExtensionMessage;
use crate::{
    Connection, EntityAddr, EntityName, EntityType, Error, Inbox, Messenger, Payload, Received,
};

/// A connection to the OSD, with a messenger of its own.
pub(super) struct TestClient {
    pub(super) connection: Connection,
    inbox: Inbox,
    _messenger: Arc<dyn Messenger>,
}

impl TestClient {
    pub(super) async fn connect(
        network: &Network,
        name: EntityName,
        stack: StackType,
        addr: EntityAddr,
    ) -> Result<Self, Error> {
        let (handler, inbox) = Inbox::new();
        let messenger = network.messenger(name).with_stack(stack).build(handler);
        let connection = messenger.connect(EntityType::OSD, addr).await?;
        Ok(Self { connection, inbox, _messenger: messenger })
    }

    /// Sends data, which an osd-net daemon sends back.
    pub(super) fn send(&self, data: impl Into<Payload>) {
        let _ = self.connection.try_send(ExtensionMessage::AddrRequest.encode().with_data(data));
    }

    /// Returns the next data that comes back, or the reason why the connection has ended.
    pub(super) async fn echo(&self) -> Result<Payload, Error> {
        loop {
            match self.inbox.recv().await {
                Some(Received::Message(_, it)) if it.kind == ExtensionMessage::KIND => {
                    return Ok(it.data);
                }
                Some(Received::Event(_, event)) if event.is_final() => break,
                Some(_) => {}
                None => break,
            }
        }
        Err(self.connection.closed().await)
    }

    /// Sends data, and returns whether it comes back in time.
    pub(super) async fn is_echoed(&self, data: Vec<u8>, time_limit: Duration) -> bool {
        let data = Payload::from(data);
        self.send(data.clone());
        // The echo of an earlier call may still come.
        let echo = async {
            while self.echo().await? != data {}
            Ok::<_, Error>(())
        };
        matches!(timeout(time_limit, echo).await, Ok(Ok(())))
    }
}
