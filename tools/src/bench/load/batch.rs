//! Sends one request for each of some objects, to fill them before a run or to remove them afterwards.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use osd_net::osd::{Errno, Operation, OsdOp};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::link::{Link, Outcome, Ticket};
use super::object::Object;
use super::watchdog::{Patience, TICK};
use crate::bench::progress::StepProgress;

/// Some objects whose requests go one after another. A request that hangs holds up only its own lane.
pub(in crate::bench) struct Lane<T> {
    pub(in crate::bench) link: Link,
    /// Each object, with what its request needs.
    pub(in crate::bench) objects: Vec<(Arc<Object>, T)>,
}

impl<T> Lane<T> {
    /// Deals objects out to this many lanes at most.
    pub(in crate::bench) fn deal(
        link: &Link,
        objects: Vec<(Arc<Object>, T)>,
        count: usize,
    ) -> Vec<Self> {
        let mut lanes = Vec::from_iter(
            (0..count.min(objects.len())).map(|_| Self { link: link.clone(), objects: Vec::new() }),
        );
        objects
            .into_iter()
            .enumerate()
            .for_each(|(index, object)| lanes[index % count].objects.push(object));
        lanes
    }
}

/// The objects that could not be removed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Leftovers {
    pub(in crate::bench) count: u64,
    pub(in crate::bench) why: Option<String>,
}

impl Leftovers {
    pub(in crate::bench) fn merge(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.why = self.why.take().or(other.why);
    }
}

/// Writes each object whole. It ends at the first error, or at a stop signal.
pub(in crate::bench) async fn fill(
    lanes: &[Lane<Bytes>],
    writes_whole_objects: bool,
    patience: &Patience,
) -> Result<(), String> {
    let request = |link: &Link, object: &Object, data: &Bytes| {
        let write = if writes_whole_objects {
            Operation::write_full(data.clone())
        } else {
            Operation::write(0, data.clone())
        };
        link.request(object, [write])
    };
    let take = |link: &Link, object: &Object, outcome: Outcome| {
        object.note_write(&outcome);
        outcome?.result().map_err(|errno| link.explain(errno))
    };
    let stopped = async {
        patience.stop.wait().await;
        Ok(())
    };
    run(lanes, (request, take), (patience, stopped), "objects written").await
}

/// Removes each object, even from a full pool. It goes on after an error, and after a stop signal.
pub(in crate::bench) async fn remove(lanes: &[Lane<()>], patience: &Patience) -> Leftovers {
    let mut first_error = None;
    let request = |link: &Link, object: &Object, (): &()| {
        link.request(object, [Operation::Delete]).with_full_try()
    };
    let take = |link: &Link, object: &Object, outcome: Outcome| {
        match outcome.map(|reply| reply.result()) {
            Ok(Ok(()) | Err(Errno::NO_ENTRY)) => object.set_may_exist(false),
            Ok(Err(errno)) => _ = first_error.get_or_insert_with(|| link.explain(errno)),
            Err(why) => _ = first_error.get_or_insert(why),
        }
        Ok(())
    };
    let given_up = async {
        patience.stop.wait_for_giving_up().await;
        Err("it was interrupted".into())
    };
    let outcome = run(lanes, (request, take), (patience, given_up), "objects removed").await;
    let objects = lanes.iter().flat_map(|lane| &lane.objects);
    Leftovers {
        count: objects.filter(|(it, ())| it.may_exist()).count() as u64,
        why: first_error.or(outcome.err()),
    }
}

/// Sends each object's `request`, and gives its outcome to `take`. It ends early if that fails, if the watchdog gives
/// up, or with the result of `interruption`.
async fn run<T>(
    lanes: &[Lane<T>],
    (request, mut take): (
        impl Fn(&Link, &Object, &T) -> OsdOp,
        impl FnMut(&Link, &Object, Outcome) -> Result<(), String>,
    ),
    (patience, interruption): (&Patience, impl Future<Output = Result<(), String>>),
    label: &str,
) -> Result<(), String> {
    let (sender, mut outcomes) = mpsc::unbounded_channel();
    let send = |lane: usize, place: usize| {
        let (Lane { link, objects }, sender) = (&lanes[lane], sender.clone());
        let (object, input) = objects.get(place)?;
        Some((
            place,
            link.submit(object, request(link, object, input), move |it| {
                _ = sender.send((lane, place, it))
            }),
        ))
    };
    let mut in_flight: Vec<Option<(usize, Ticket)>> =
        (0..lanes.len()).map(|lane| send(lane, 0)).collect();
    let (mut done, total) = (0, lanes.iter().map(|lane| lane.objects.len()).sum());
    let (mut watchdog, mut progress) = (patience.watchdog(), StepProgress::new());
    let (mut ticks, mut interruption) = (tokio::time::interval(TICK), pin!(interruption));
    let mut result = Ok(());
    while done < total && result.is_ok() {
        tokio::select! {
            biased;
            ended = &mut interruption => {
                result = ended;
                break;
            }
            _ = ticks.tick() => {
                let waits_for = || lanes.iter().zip(&in_flight).find_map(|(lane, it)| lane.link.waits_for(it.as_ref()?.1));
                result = watchdog.check(Some(done as u64), waits_for);
                progress.show(done, total, label);
            }
            Some((lane, place, outcome)) = outcomes.recv() => {
                done += 1;
                result = take(&lanes[lane].link, &lanes[lane].objects[place].0, outcome);
                in_flight[lane] = result.is_ok().then(|| send(lane, place + 1)).flatten();
            }
        }
    }
    for (Lane { link, objects }, (place, ticket)) in
        lanes.iter().zip(in_flight).filter_map(|(lane, it)| Some((lane, it?)))
    {
        if link.cancel(ticket) {
            objects[place].0.set_may_exist(true);
        }
    }
    result
}
