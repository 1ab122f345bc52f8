//! The client against a model of OSDs that peer, through random maps, backoffs and cuts.
//!
//! The OSDs share one store and one log of request ids, as the members of a PG do. Like Ceph's, they drop a request
//! from before its PG's present interval, and one that a backoff covers. Only the client can put that right.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use osd_net::cluster::PgId;
use osd_net::osd::{
    Backoff, BackoffAction, OsdOpReply, Output, Request, RequestId, Requests, Service,
};
use osd_net::testing::{Host, MapDraft, Simulation};
use osd_net::{Connection, Message};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use crate::store::{Store, append};

const OSDS: [u32; 3] = [0, 1, 2];
const OBJECTS: usize = 6;

enum Input {
    Request(u32, Box<Request>),
    Ack(u64),
    /// It is time to end the backoff with this id.
    Release(u64),
}

struct Forward(u32, UnboundedSender<Input>);

impl Service for Forward {
    fn request(&self, request: Request) {
        let _ = self.1.send(Input::Request(self.0, request.into()));
    }

    fn message(&self, _: &Connection, message: Message) {
        let _ = self.1.send(Input::Ack(Backoff::decode(&message).unwrap().id));
    }
}

/// A backoff is in effect until it has been both acknowledged and released.
struct Held {
    connection: Connection,
    backoff: Backoff,
    steps_left: u8,
}

/// Where an object is, and since which epoch.
#[derive(Clone, Copy, Default, PartialEq)]
struct Interval {
    place: Option<(PgId, u32)>,
    since: u32,
}

struct Model<'a> {
    sim: &'a Simulation,
    pool: i64,
    store: Store,
    intervals: RefCell<[Interval; OBJECTS]>,
}

impl Model<'_> {
    fn change_map(&self, change: impl FnOnce(&mut MapDraft)) {
        self.sim.change_map(change);
        for (object, interval) in self.intervals.borrow_mut().iter_mut().enumerate() {
            let name = object.to_string();
            let place = self
                .sim
                .primary_of(self.pool, &name)
                .map(|osd| (self.sim.pg_of(self.pool, &name), osd));
            if interval.place != place {
                *interval = Interval { place, since: self.sim.osd_map().epoch() };
            }
        }
    }

    fn disturb(&self) {
        let (sim, pool) = (self.sim, self.pool);
        let (osd, client, mut order) =
            (Host::Osd(fastrand::u32(..3)), Host::Client(fastrand::u32(..2)), OSDS);
        let pg = sim.pg_of(pool, &fastrand::usize(..OBJECTS).to_string());
        fastrand::shuffle(&mut order);
        match fastrand::u8(..12) {
            0 | 1 => sim.reset(osd, client),
            2 => sim.cut_one_way(osd, client),
            3 => sim.cut_one_way(client, osd),
            4 => sim.cut(if fastrand::bool() { osd } else { client }, Host::Monitor),
            5 | 6 => self.change_map(|map| map.place_pg(pg, &order[..2])),
            7 => self.change_map(|map| map.set_pg_temp(pg, &order[..fastrand::usize(..3)])),
            8 => self.change_map(|map| map.set_pg_num(pool, fastrand::u32(1..12))),
            9 => self.change_map(|map| {
                (map.set_full(pool, fastrand::u8(..4) == 0), map.set_paused(fastrand::u8(..4) == 0))
                    .0
            }),
            _ => sim.heal(),
        }
    }

    async fn serve(&self, mut inputs: UnboundedReceiver<Input>, timer: UnboundedSender<Input>) {
        let (mut held, mut done, mut last_id) =
            (BTreeMap::<u64, Held>::new(), HashSet::<RequestId>::new(), 0);
        while let Some(input) = inputs.recv().await {
            let (osd, request) = match input {
                Input::Request(osd, request) => (osd, *request),
                Input::Ack(id) | Input::Release(id) => {
                    let Held { connection, backoff, steps_left } = held.get_mut(&id).unwrap();
                    *steps_left -= 1;
                    if let Input::Release(_) = input {
                        backoff.action = BackoffAction::Unblock;
                        let _ = connection.reply(backoff.encode());
                    }
                    continue;
                }
            };
            let (op, map) = (request.op(), request.osd_map().unwrap());
            let (object, pg) = (op.object_id(), op.target().0);
            let interval = self.intervals.borrow()
                [str::from_utf8(op.object()).unwrap().parse::<usize>().unwrap()];
            let covers = |Held { connection, backoff: it, steps_left }: &Held| {
                (connection, it.pg) == (request.connection(), pg)
                    && *steps_left > 0
                    && (it.objects.start == object || it.objects.contains(&object))
            };
            if request.is_void()
                || interval.place != Some((pg, osd))
                || op.epoch() < interval.since
                || held.values().any(covers)
            {
                request.discard();
            } else if fastrand::u8(..20) == 0 {
                let objects = if fastrand::bool() {
                    object.clone()..object
                } else {
                    map.pool(pg.pool).unwrap().objects_of(pg.seed)
                };
                last_id += 1;
                let (connection, backoff) = (
                    request.connection().clone(),
                    Backoff::block(last_id, pg, objects, map.epoch()),
                );
                let _ = connection.reply(backoff.encode());
                held.insert(last_id, Held { connection, backoff, steps_left: 2 });
                let (timer, delay) =
                    (timer.clone(), Duration::from_millis(fastrand::u64(..3).pow(6)));
                tokio::spawn(async move {
                    sleep(delay).await;
                    timer.send(Input::Release(last_id))
                });
                request.discard();
            } else {
                let is_new = done.insert(request.id());
                let reply = if is_new {
                    self.store.run(op)
                } else {
                    OsdOpReply::performing(op, |_| Ok(Output::default()))
                };
                request.reply(reply);
            }
        }
    }

    async fn append_and_disturb(&self) -> Vec<String> {
        let clients = [self.sim.client(0).await, self.sim.client(1).await];
        let (mut expected, mut replies) = (vec![String::new(); OBJECTS], Vec::new());
        for count in 0..300 {
            let (object, text) = (fastrand::usize(..OBJECTS), format!("{count} "));
            replies.push(clients[object % 2].submit(append(self.pool, &object.to_string(), &text)));
            expected[object] += &text;
            if fastrand::u8(..8) == 0 {
                self.disturb();
            }
            sleep(Duration::from_millis(fastrand::u64(..6))).await;
        }
        self.sim.heal();
        self.change_map(|map| (map.set_full(self.pool, false), map.set_paused(false)).0);
        for reply in replies {
            reply.await.result().unwrap();
        }
        expected
    }
}

#[test]
fn appends_run_once_and_in_order_while_primaries_change() {
    for seed in crate::seeds() {
        Simulation::run(seed, async |sim| {
            let (pool, (sender, inputs), mut osds) =
                (sim.create_pool("data", 2, &OSDS), unbounded_channel(), Vec::new());
            for id in OSDS {
                let builder = sim.osd(id).with_own_peering();
                let clients = Requests::new(&builder.handle(), Forward(id, sender.clone()));
                osds.push(builder.start(clients, ()).await.unwrap());
            }
            let model = Model { sim, pool, store: Store::default(), intervals: RefCell::default() };
            model.change_map(|_| ());
            let expected = tokio::select! {
                biased;
                () = model.serve(inputs, sender) => unreachable!("the OSDs keep their senders"),
                expected = model.append_and_disturb() => expected,
            };
            assert_eq!(
                Vec::from_iter((0..OBJECTS).map(|it| model.store.text(&it.to_string()))),
                expected
            );
        });
    }
}
