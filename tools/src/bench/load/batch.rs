//! Sends one request for each of some objects, to fill them before a run or to remove them afterwards.

use std::collections::BTreeMap;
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
use crate::bench::stop::StopFlag;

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

/// The objects that may not have been removed, and why. The fields are keys of a report.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::bench) struct Leftovers {
    pub(in crate::bench) objects_left: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(in crate::bench) cleanup_error: Option<String>,
}

/// What is done with each object of a batch.
trait Chore {
    /// What an object's request needs besides its name.
    type Input;
    /// What the progress bar counts.
    const LABEL: &str;
    /// How many lanes run at a time. An eighth more begin at each tick in which all of them are stuck.
    const LANES: usize;

    fn request(&self, link: &Link, object: &Object, input: &Self::Input) -> OsdOp;

    /// Takes a request's outcome. An error ends the batch.
    fn take(&mut self, link: &Link, object: &Object, outcome: Outcome) -> Result<(), String>;

    /// Waits for a signal that ends the batch, and returns its result.
    async fn interruption(stop: &StopFlag) -> Result<(), String>;
}

struct Fill {
    writes_whole_objects: bool,
}

impl Chore for Fill {
    type Input = Bytes;
    const LABEL: &str = "objects written";
    // `--depth` has decided their number.
    const LANES: usize = usize::MAX;

    fn request(&self, link: &Link, object: &Object, data: &Bytes) -> OsdOp {
        let data = data.clone();
        link.request(
            object,
            [if self.writes_whole_objects {
                Operation::write_full(data)
            } else {
                Operation::write(0, data)
            }],
        )
    }

    fn take(&mut self, link: &Link, object: &Object, outcome: Outcome) -> Result<(), String> {
        object.note_write(&outcome);
        outcome?.result().map_err(|errno| link.explain(errno))
    }

    async fn interruption(stop: &StopFlag) -> Result<(), String> {
        stop.wait().await;
        Ok(())
    }
}

struct Removal {
    first_error: Option<String>,
}

impl Chore for Removal {
    type Input = ();
    const LABEL: &str = "objects removed";
    // A large pool has a lane for each of thousands of PGs, which would flood it.
    const LANES: usize = 128;

    fn request(&self, link: &Link, object: &Object, (): &()) -> OsdOp {
        link.request(object, [Operation::Delete]).with_full_try()
    }

    fn take(&mut self, link: &Link, object: &Object, outcome: Outcome) -> Result<(), String> {
        match outcome.map(|reply| reply.result()) {
            Ok(Ok(()) | Err(Errno::NO_ENTRY)) => object.set_may_exist(false),
            Ok(Err(errno)) => _ = self.first_error.get_or_insert_with(|| link.explain(errno)),
            Err(why) => _ = self.first_error.get_or_insert(why),
        }
        Ok(())
    }

    async fn interruption(stop: &StopFlag) -> Result<(), String> {
        stop.wait_for_giving_up().await;
        Err("it was interrupted".into())
    }
}

/// Writes each object whole. It ends at the first error, or at a stop signal.
pub(in crate::bench) async fn fill(
    lanes: &[Lane<Bytes>],
    writes_whole_objects: bool,
    patience: &Patience,
) -> Result<(), String> {
    run(&mut Fill { writes_whole_objects }, lanes, patience).await
}

/// Removes each object, even from a full pool. It goes on after an error, and after a stop signal.
pub(in crate::bench) async fn remove(lanes: &[Lane<()>], patience: &Patience) -> Leftovers {
    let mut removal = Removal { first_error: None };
    let outcome = run(&mut removal, lanes, patience).await;
    let objects = lanes.iter().flat_map(|lane| &lane.objects);
    let objects_left = objects.filter(|(it, ())| it.may_exist()).count() as u64;
    Leftovers {
        objects_left,
        cleanup_error: removal.first_error.or(outcome.err()).filter(|_| objects_left > 0),
    }
}

/// Sends each object's request. It ends early at an error of the chore, at its signal, or if the watchdog gives up.
async fn run<C: Chore>(
    chore: &mut C,
    lanes: &[Lane<C::Input>],
    patience: &Patience,
) -> Result<(), String> {
    let (sender, mut outcomes) = mpsc::unbounded_channel();
    // This has the place and the ticket of the request that each lane has in flight.
    let mut in_flight = BTreeMap::<usize, (usize, Ticket)>::new();
    let send = |chore: &C, lane: usize, place: usize| {
        let (Lane { link, objects }, sender) = (&lanes[lane], sender.clone());
        let (object, input) = objects.get(place)?;
        let report = move |outcome| _ = sender.send((lane, outcome));
        Some((lane, (place, link.submit(object, chore.request(link, object, input), report))))
    };
    let (mut done, total) = (0, lanes.iter().map(|lane| lane.objects.len()).sum());
    let (mut not_begun, mut limit, mut done_at_tick) = (0..lanes.len(), C::LANES, None);
    let (mut watchdog, mut progress) = (patience.watchdog(), StepProgress::new());
    let (mut ticks, mut interruption) =
        (tokio::time::interval(TICK), pin!(C::interruption(&patience.stop)));
    let result = loop {
        while in_flight.len() < limit
            && let Some(lane) = not_begun.next()
        {
            in_flight.extend(send(chore, lane, 0));
        }
        if in_flight.is_empty() {
            break Ok(());
        }
        let step = tokio::select! {
            biased;
            result = &mut interruption => break result,
            _ = ticks.tick() => {
                if done_at_tick.replace(done) == Some(done) {
                    limit = limit.saturating_add(C::LANES / 8);
                }
                progress.show(done, total, C::LABEL);
                let waits_for = || in_flight.iter().find_map(|(lane, (_, ticket))| lanes[*lane].link.waits_for(*ticket));
                watchdog.check(Some(done as u64), waits_for)
            }
            Some((lane, outcome)) = outcomes.recv() => {
                done += 1;
                let (place, _) = in_flight.remove(&lane).expect("a lane has one request at a time");
                let taken = chore.take(&lanes[lane].link, &lanes[lane].objects[place].0, outcome);
                taken.map(|()| in_flight.extend(send(chore, lane, place + 1)))
            }
        };
        if step.is_err() {
            break step;
        }
    };
    for (lane, (place, ticket)) in in_flight {
        if lanes[lane].link.cancel(ticket) {
            lanes[lane].objects[place].0.set_may_exist(true);
        }
    }
    result
}
