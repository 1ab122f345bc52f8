//! The same random requests go to a stock OSD with BlueStore and to `osd-netd`. Each reply must be the
//! same, and so must the object after it. In Ceph 18 the daemon has its scratch store, and otherwise its memory store.
//!
//! `SOAK_REQUESTS` gives the number of requests, and `SOAK_SEED` another seed or the word `random`.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use osd_net::osd::{Errno, Operation, OsdOp, OsdOpReply, Stat};
use osd_net_msgr::wire::codec::Decoder;
use osd_net_tests::cluster::Cluster;
use osd_net_tests::lab::succeed;

use crate::client::Client;
use crate::random_requests::{self, RETURN_VEC};

/// This many objects each have a request in flight, so that BlueStore commits them together.
const OBJECTS: usize = 100;

/// This much of an object's data is compared. A larger object is removed after that.
const COMPARED_LEN: u64 = 80_000;

/// The run ends once it has this many differences to show.
const MAX_DIFFERENCES: usize = 12;

/// A reply without what two OSDs may choose freely.
#[derive(Clone, PartialEq)]
struct Answer {
    result: i32,
    outputs: Vec<(Result<u32, Errno>, Bytes)>,
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.result)?;
        self.outputs.iter().try_for_each(|(result, data)| {
            let result = result.map_or_else(|errno| -errno.0, |it| it as i32);
            write!(f, " ({result}, {} bytes {:?})", data.len(), data.slice(..data.len().min(32)))
        })
    }
}

/// What a request has led to.
#[derive(Debug, PartialEq)]
struct Outcome {
    reply: Answer,
    object: Answer,
    /// How the versions in a successful reply and of the object compare with the one before.
    versions: [Option<std::cmp::Ordering>; 2],
}

/// One of the two OSDs.
struct Side {
    client: Client,
    last_tid: u64,
    /// The version of each object that exists.
    versions: BTreeMap<String, u64>,
}

impl Side {
    async fn new(cluster: &Cluster, pool: &str) -> Self {
        // These wait for the PG, and use up the versions whose predecessor cannot be asserted.
        for _ in 0..2 {
            succeed(&mut cluster.rados(&format!("-p {pool} put object /etc/passwd")));
        }
        Self { client: Client::new(cluster, pool).await, last_tid: 0, versions: BTreeMap::new() }
    }

    /// Sends all requests at once, and returns their replies in the same order.
    async fn run(&mut self, requests: &[OsdOp]) -> Vec<OsdOpReply> {
        let mut replies = Vec::new();
        for request in requests {
            self.last_tid += 1;
            let request = self.client.addressed(self.last_tid, request.clone());
            self.client.connection.send(request.encode()).await.unwrap();
        }
        for _ in requests {
            replies.push(self.client.reply().await);
        }
        replies.sort_by_key(OsdOpReply::tid);
        replies
    }

    /// Runs one request on each object, and then reads all of the object.
    async fn round(&mut self, names: &[String], seeds: &[u64]) -> Vec<(OsdOp, Outcome)> {
        let pool = self.client.pool;
        let request = |(name, seed): (&String, &u64)| {
            random_requests::request(*seed, pool, name, self.versions.get(name).copied())
        };
        let requests: Vec<_> = names.iter().zip(seeds).map(request).collect();
        let replies = self.run(&requests).await;
        let inspections: Vec<_> = names.iter().map(|name| inspection(pool, name)).collect();
        let objects = self.run(&inspections).await;
        let mut outcomes = Vec::new();
        for (index, request) in requests.into_iter().enumerate() {
            let (reply, object) = (&replies[index], &objects[index]);
            let before = self.versions.remove(&names[index]).unwrap_or(0);
            self.versions
                .extend(object.result().ok().map(|()| (names[index].clone(), object.version())));
            let outcome = Outcome {
                reply: answer(&request, reply),
                object: answer(&inspections[index], object),
                versions: [reply, object]
                    .map(|it| it.result().ok().map(|()| it.version().cmp(&before))),
            };
            outcomes.push((request, outcome));
        }
        outcomes
    }
}

fn inspection(pool: i64, name: &str) -> OsdOp {
    use Operation::*;
    let operations = [
        Stat,
        Read { offset: 0, len: COMPARED_LEN, truncation: None },
        GetXattrs,
        OmapGetValues { after: "".into(), max: 100, prefix: "".into() },
        OmapGetByKeys { keys: vec!["".into()] },
        OmapGetHeader,
    ];
    OsdOp::with_operations(pool, name.to_owned(), operations)
}

fn answer(request: &OsdOp, reply: &OsdOpReply) -> Answer {
    // A result that is positive shows only on the wire, behind the name, the PG and the flags.
    let front = reply.clone().encode().front;
    let (_, result): ((Bytes, [u8; 25]), i32) = Decoder::new(&front).get().unwrap();
    let outputs = request.operations().zip(reply.results()).map(|(operation, output)| {
        let data = output.payload().clone().into_bytes();
        let is_sparse = matches!(operation, Operation::SparseRead { .. }) && !data.is_empty();
        (output.result(), if is_sparse { without_zeros(&data) } else { data })
    });
    Answer { result, outputs: outputs.collect() }
}

/// Lists the bytes of a sparse read that are not 0, since a store may keep zeros as data or as holes.
fn without_zeros(output: &Bytes) -> Bytes {
    let (extents, data): (Vec<(u64, u64)>, Bytes) = Decoder::new(output).get().unwrap();
    assert_eq!(extents.iter().map(|(_, len)| len).sum::<u64>(), data.len() as u64);
    let offsets = extents.into_iter().flat_map(|(offset, len)| offset..offset + len);
    format!("{:?}", offsets.zip(data).filter(|(_, byte)| *byte != 0).collect::<Vec<_>>()).into()
}

/// Returns whether the request has failed only after all its operations, for a write's long output.
fn has_overflowed(request: &OsdOp, reply: &Answer) -> bool {
    let mut outputs = request.operations().zip(&reply.outputs);
    request.flags() & RETURN_VEC != 0
        && reply.result == -Errno::OVERFLOW.0
        && outputs.any(|(operation, (result, _))| {
            *result == Err(Errno::OVERFLOW) && !matches!(operation, Operation::AssertVersion { .. })
        })
}

fn size_of(object: &Answer) -> u64 {
    Stat::decode(object.outputs[0].1.clone().into()).map_or(0, |stat| stat.size)
}

fn describe(request: &OsdOp, before: Option<&Answer>, stock: &Outcome, ours: &Outcome) -> String {
    let operations: Vec<_> = request.operations().zip(request.operation_flags()).collect();
    let lines = [
        format!("flags {:#x}, time {:?}: {operations:?}", request.flags(), request.new_modified()),
        format!("before: {before:?}"),
        format!("stock: {stock:?}"),
        format!("ours:  {ours:?}"),
    ];
    lines.join("\n")
}

pub(crate) async fn random_requests_get_a_stock_osds_answers(release: &'static str) {
    let count: usize = std::env::var("SOAK_REQUESTS").map_or(3000, |it| it.parse().unwrap());
    let seed = std::env::var("SOAK_SEED").map_or(1, |it| it.parse().unwrap_or(fastrand::u64(..)));
    println!("SOAK_SEED={seed}");
    let lines = [
        "osd objectstore = bluestore",
        "bluestore block size = 4G",
        // With a digest, a stock OSD takes a read behind a write in one request for a damaged object.
        "osd skip data digest = true",
        // Below this many keys, BlueStore's removal of a range misses those that its own request has set.
        "rocksdb delete range threshold = 0",
    ];
    let (cluster, disk) = (
        Cluster::start(release, &lines),
        tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
    );
    cluster.create_osd_1();
    let scratch = format!("--store scratch --store-path {}", disk.path().join("file").display());
    let _daemon = cluster.join_under("exec", if release == "18" { &scratch } else { "" });
    let (mut stock, mut ours) =
        (Side::new(&cluster, "bench").await, Side::new(&cluster, "ours").await);

    let mut rng = fastrand::Rng::with_seed(seed);
    let mut new_names = (0..).map(|number| format!("object{number}"));
    let mut names: Vec<_> = new_names.by_ref().take(OBJECTS).collect();
    let (mut objects, mut differences) = (BTreeMap::<String, Answer>::new(), Vec::new());
    let mut results = BTreeMap::<i32, usize>::new();
    for _ in 0..count.div_ceil(OBJECTS) {
        let seeds: Vec<_> = names.iter().map(|_| rng.u64(..)).collect();
        let round = tokio::time::timeout(Duration::from_secs(40), stock.round(&names, &seeds));
        let expected = round.await.unwrap_or_else(|_| {
            let log = std::fs::read(cluster.file("log/osd.0.log")).unwrap();
            let log = String::from_utf8_lossy(&log);
            let abort =
                log.lines().skip_while(|it| !it.contains("FAILED") && !it.contains("Caught"));
            panic!("the stock OSD gives no answer: {:#?}", abort.take(25).collect::<Vec<_>>())
        });
        let (actual, mut removals) = (ours.round(&names, &seeds).await, Vec::new());
        for (name, ((request, mut expected), (_, actual))) in
            names.iter_mut().zip(expected.into_iter().zip(actual))
        {
            *results.entry(expected.reply.result.max(-4095)).or_default() += 1;
            let before = objects.remove(name);
            // A stock OSD drops such a write, but keeps its size and version in its cache. Ours must
            // leave the object as it was.
            let is_damaged = has_overflowed(&request, &expected.reply);
            if is_damaged {
                let missing = || Answer { result: -2, outputs: vec![(Ok(0), Bytes::new()); 6] };
                expected.object = before.clone().unwrap_or_else(missing);
                expected.versions[1] =
                    (expected.object.result == 0).then_some(std::cmp::Ordering::Equal);
            }
            let differs = expected != actual;
            if differs {
                differences.push(describe(&request, before.as_ref(), &expected, &actual));
            }
            // New objects keep coming, since one that has had a late truncation ignores the others.
            if differs || is_damaged || size_of(&actual.object) > COMPARED_LEN || rng.u8(..50) == 0
            {
                let old = std::mem::replace(name, new_names.next().unwrap());
                removals.push(OsdOp::with_operations(ours.client.pool, old, [Operation::Delete]));
            } else {
                objects.insert(name.clone(), actual.object);
            }
        }
        ours.run(&removals).await;
        if differences.len() >= MAX_DIFFERENCES {
            break;
        }
    }
    println!("the results, each with its count: {results:?}");
    assert!(differences.is_empty(), "SOAK_SEED={seed}\n\n{}", differences.join("\n\n"));
    assert!(results.len() >= 12 && results[&0] > count / 3, "the requests are too much alike");
}
