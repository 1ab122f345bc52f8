//! Runs an OSD that keeps whole objects in memory, and serves a cluster's pools of size 1.

use std::collections::HashMap;
use std::sync::Mutex;

use osd_net::osd::{Errno, Operation, OsdOpReply, Output, Request, Requests};
use osd_net::{Config, Network};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, id, uuid] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: osd ID UUID, as `ceph osd new` has made them");
    };
    let network = Network::new(&Config::load(None, Some(&format!("osd.{id}")))?)?;
    let builder = network.osd(id.parse()?).join(uuid.parse()?).with_empty_store();

    // A request gets here only if its client may send it, its PG is ours, and it has not run before.
    let objects = Mutex::new(HashMap::new());
    let clients = Requests::new(&builder.handle(), move |request: Request| {
        let (mut objects, id) = (objects.lock().unwrap(), request.op().object_id());
        let mut draft = objects.get(&id).cloned();
        let reply = OsdOpReply::performing(request.op(), |operation| match operation {
            Operation::WriteFull { data } => {
                // The copy lets go of the receive buffers.
                draft = Some(osd_net::Bytes::from(data.to_vec()));
                Ok(Output::default())
            }
            Operation::Read { offset, len, .. } => {
                let data = draft.as_ref().ok_or(Errno::NO_ENTRY)?;
                let rest = data.slice(data.len().min(offset as usize)..);
                Ok(Output::data(if len == 0 {
                    rest
                } else {
                    rest.slice(..rest.len().min(len as usize))
                }))
            }
            _ => Err(Errno::NOT_SUPPORTED),
        });
        if reply.has_changes() {
            objects.extend(draft.map(|data| (id, data)));
        }
        request.reply(reply);
    });

    let osd = builder.start(clients, ()).await?;
    println!("ready {}", osd.addrs().public);
    Err(osd.must_stop().await.into())
}
