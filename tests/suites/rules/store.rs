//! A store in memory, and the ways to start an OSD with it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use osd_net::cluster::PgId;
use osd_net::osd::{
    Errno, ObjectId, Operation, OsdOp, OsdOpReply, Output, Request, Requests, Service, Usage,
};
use osd_net::{Connection, Message, OsdBuilder, OsdNetwork};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// Clones share their content.
#[derive(Clone, Default)]
pub(crate) struct Store(Arc<Mutex<Content>>);

#[derive(Default)]
pub(crate) struct Content {
    pub(crate) objects: BTreeMap<ObjectId, Vec<u8>>,
    /// A write that would take the objects past this many bytes does not fit.
    pub(crate) capacity: Option<u64>,
    version: u64,
    pub(crate) removed_pgs: Vec<PgId>,
    /// The types of the clients' messages that were no requests.
    pub(crate) other_messages: Vec<u16>,
}

impl Content {
    pub(crate) fn used_bytes(&self) -> u64 {
        self.objects.values().map(|data| data.len() as u64).sum()
    }
}

impl Store {
    pub(crate) fn content(&self) -> MutexGuard<'_, Content> {
        self.0.lock()
    }

    /// Returns an object's data, which is empty if the object is missing.
    pub(crate) fn text(&self, name: &str) -> String {
        let content = self.content();
        let found = content.objects.iter().find(|(id, _)| id.name == name);
        String::from_utf8(found.map(|(_, data)| data.clone()).unwrap_or_default()).unwrap()
    }

    pub(crate) fn run(&self, op: &OsdOp) -> OsdOpReply {
        let (content, id) = (&mut *self.content(), op.object_id());
        let mut draft = content.objects.get(&id).cloned();
        let room = content.capacity.map_or(u64::MAX, |it| it.saturating_sub(content.used_bytes()));
        let reply = OsdOpReply::performing(op, |operation| {
            match operation {
                Operation::Append { data } if data.len() as u64 > room => {
                    return Err(Errno::NO_SPACE);
                }
                Operation::Append { data } => draft.get_or_insert_default().extend(data.to_vec()),
                Operation::Delete => _ = draft.take().ok_or(Errno::NO_ENTRY)?,
                Operation::Read { .. } => {
                    return draft.clone().map(Output::data).ok_or(Errno::NO_ENTRY);
                }
                _ => return Err(Errno::NOT_SUPPORTED),
            }
            Ok(Output::default())
        });
        if reply.has_changes() {
            content.version += 1;
            match draft {
                Some(data) => content.objects.insert(id, data),
                None => content.objects.remove(&id),
            };
        }
        reply.with_version(content.version)
    }

    pub(crate) async fn start(&self, builder: OsdBuilder) -> OsdNetwork {
        let clients = Requests::new(&builder.handle(), self.clone());
        builder.start(clients, ()).await.unwrap()
    }
}

impl Service for Store {
    fn request(&self, request: Request) {
        let reply = self.run(request.op());
        request.reply(reply);
    }

    fn usage(&self, objects: Range<ObjectId>) -> Option<Usage> {
        Some(
            self.content()
                .objects
                .range(objects)
                .map(|(_, it)| Usage::new(1, it.len() as u64))
                .sum(),
        )
    }

    fn pg_removed(&self, pg: PgId) {
        self.content().removed_pgs.push(pg);
    }

    fn pool_removed(&self, pool: i64) {
        self.content().objects.retain(|id, _| id.pool != pool);
    }

    fn message(&self, _: &Connection, message: Message) {
        self.content().other_messages.push(message.kind);
    }
}

/// Starts an OSD whose requests wait in a queue, until the test takes them.
pub(crate) async fn start_queued(builder: OsdBuilder) -> (OsdNetwork, UnboundedReceiver<Request>) {
    let (queue, queued) = unbounded_channel();
    let clients = Requests::new(&builder.handle(), move |it: Request| _ = queue.send(it));
    (builder.start(clients, ()).await.unwrap(), queued)
}

pub(crate) fn append(pool: i64, object: &str, text: &str) -> OsdOp {
    let data = text.as_bytes().to_vec().into();
    OsdOp::with_operations(pool, object.to_owned(), [Operation::Append { data }])
}

pub(crate) fn read(pool: i64, object: &str) -> OsdOp {
    OsdOp::with_operations(pool, object.to_owned(), [Operation::read(0, 0)])
}

pub(crate) fn delete(pool: i64, object: &str) -> OsdOp {
    OsdOp::with_operations(pool, object.to_owned(), [Operation::Delete])
}

pub(crate) fn refusals(osd: &OsdNetwork, reason: &str) -> u64 {
    osd.handle().refusals(reason).unwrap()
}
