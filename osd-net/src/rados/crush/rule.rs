//! Runs the steps of a rule.

use super::firstn::FirstN;
use super::indep::Indep;
use super::input::{CrushError, Input};
use super::map::{CrushMap, Step, Tunables};
use super::msr::{Msr, MsrStep};

// These are Ceph's `CRUSH_RULE_*` steps.
const NOOP: u32 = 0;
pub(crate) const TAKE: u32 = 1;
pub(crate) const CHOOSE_FIRSTN: u32 = 2;
const CHOOSE_INDEP: u32 = 3;
pub(crate) const EMIT: u32 = 4;
const CHOOSELEAF_FIRSTN: u32 = 6;
const CHOOSELEAF_INDEP: u32 = 7;
const SET_CHOOSE_TRIES: u32 = 8;
const SET_CHOOSELEAF_TRIES: u32 = 9;
const SET_CHOOSE_LOCAL_TRIES: u32 = 10;
const SET_CHOOSE_LOCAL_FALLBACK_TRIES: u32 = 11;
const SET_CHOOSELEAF_VARY_R: u32 = 12;
const SET_CHOOSELEAF_STABLE: u32 = 13;
const SET_MSR_DESCENTS: u32 = 14;
const SET_MSR_COLLISION_TRIES: u32 = 15;
const CHOOSE_MSR: u32 = 16;

// These are the two of Ceph's `CRUSH_RULE_TYPE_*` that change how a rule runs.
const TYPE_MSR_FIRSTN: u8 = 4;
const TYPE_MSR_INDEP: u8 = 5;

/// The items that a step has chosen. `None` is a position that `indep` could not fill.
type Items = Vec<Option<i32>>;

impl CrushMap {
    /// Returns the OSDs below the items that a rule takes.
    pub(crate) fn osds_of_rule(&self, rule: u8) -> Vec<u32> {
        self.osds_below(self.roots_of_rule(rule))
    }

    /// Returns the bucket of this kind that has an OSD, among those that a rule can choose.
    pub(crate) fn ancestor_of(&self, osd: u32, kind: i32, rule: u8) -> Option<i32> {
        let items = self.items_below(self.roots_of_rule(rule)).into_iter();
        let mut of_kind =
            items.filter(|id| self.bucket(*id).is_some_and(|bucket| bucket.kind == kind));
        of_kind.find(|id| self.osds_below([*id].into_iter()).contains(&osd))
    }

    fn roots_of_rule(&self, rule: u8) -> impl Iterator<Item = i32> {
        let steps =
            self.rules.get(usize::from(rule)).into_iter().flatten().flat_map(|rule| &rule.steps);
        steps.filter(|step| step.op == TAKE).map(|step| step.arg1)
    }
}

impl Input<'_> {
    /// Runs a rule, and returns at most `size` items.
    pub(crate) fn run_rule(mut self, rule: u8, size: u8) -> Result<Items, CrushError> {
        let rule = self.map.rules.get(usize::from(rule)).and_then(Option::as_ref);
        let (rule, size) = (rule.ok_or(CrushError::NoRule)?, usize::from(size));
        match rule.kind {
            TYPE_MSR_FIRSTN => Ok(self
                .run_msr_steps(&rule.steps, size)?
                .into_iter()
                .map(|(_, osd)| Some(osd))
                .collect()),
            TYPE_MSR_INDEP => {
                let mut items = vec![None; size];
                for (position, osd) in self.run_msr_steps(&rule.steps, size)? {
                    items[position] = Some(osd);
                }
                Ok(items)
            }
            _ => self.run_steps(&rule.steps, size),
        }
    }

    fn run_steps(&mut self, steps: &[Step], size: usize) -> Result<Items, CrushError> {
        let (mut tunables, mut working, mut emitted) =
            (self.map.tunables, Items::new(), Items::new());
        for step in steps {
            match step.op {
                TAKE => {
                    self.classify(step.arg1, 0)?;
                    working = vec![Some(step.arg1)];
                }
                CHOOSE_FIRSTN | CHOOSE_INDEP | CHOOSELEAF_FIRSTN | CHOOSELEAF_INDEP => {
                    working = self.choose_below(&working, step, tunables, size)?;
                }
                EMIT => emitted.extend(working.drain(..).take(size - emitted.len())),
                _ => set_tunable(&mut tunables, step)?,
            }
        }
        Ok(emitted)
    }

    /// Runs a `choose` or `chooseleaf` step in each bucket of `parents`.
    fn choose_below(
        &mut self,
        parents: &Items,
        step: &Step,
        tunables: Tunables,
        size: usize,
    ) -> Result<Items, CrushError> {
        // A count that is not positive is relative to the pool's size.
        let count = if step.arg1 > 0 { step.arg1 } else { (step.arg1 + size as i32).max(0) } as u32;
        let wanted = (step.arg2, matches!(step.op, CHOOSELEAF_FIRSTN | CHOOSELEAF_INDEP));
        let (map, mut chosen) = (self.map, Items::new());
        for parent in parents.iter().filter_map(|item| map.bucket((*item)?)) {
            let (input, room) = (&mut *self, size - chosen.len());
            if matches!(step.op, CHOOSE_FIRSTN | CHOOSELEAF_FIRSTN) {
                let items = FirstN { input, tunables }.choose(parent, wanted, count, room)?;
                chosen.extend(items.into_iter().map(Some));
            } else {
                chosen.extend(Indep { input, tunables, count }.choose(parent, wanted, room)?);
            }
        }
        Ok(chosen)
    }

    /// Runs an MSR rule, which sets its tunables first. Returns the positions that have an OSD.
    fn run_msr_steps(
        &mut self,
        steps: &[Step],
        size: usize,
    ) -> Result<Vec<(usize, i32)>, CrushError> {
        let (mut tunables, mut next_position, mut found) = (self.map.tunables, 0, Vec::new());
        let (settings, blocks) =
            steps.split_at(steps.iter().take_while(|it| it.op != TAKE).count());
        settings.iter().try_for_each(|step| set_tunable(&mut tunables, step))?;
        for block in blocks.split_inclusive(|step| step.op == EMIT) {
            let [Step { op: TAKE, arg1: root, .. }, choices @ .., Step { op: EMIT, .. }] = block
            else {
                return Err(CrushError::MalformedRule);
            };
            let choice = |step: &Step| match (step.op, usize::try_from(step.arg1)) {
                (CHOOSE_MSR, Ok(0)) => Ok(MsrStep { strides: size, kind: step.arg2 }),
                (CHOOSE_MSR, Ok(strides)) => Ok(MsrStep { strides, kind: step.arg2 }),
                _ => Err(CrushError::MalformedRule),
            };
            let choices = choices.iter().map(choice).collect::<Result<Vec<_>, _>>()?;
            let root = self.map.bucket(*root).ok_or(CrushError::NoItem(*root))?;
            found.extend(Msr::new(self, tunables, &choices, size).run(root, &mut next_position)?);
        }
        Ok(found)
    }
}

/// Runs a `set_*` step. A value that is out of range changes nothing.
fn set_tunable(tunables: &mut Tunables, step: &Step) -> Result<(), CrushError> {
    match (step.op, u32::try_from(step.arg1)) {
        (SET_CHOOSE_TRIES, Ok(tries @ 1..)) => tunables.tries = tries,
        (SET_CHOOSELEAF_TRIES, Ok(tries @ 1..)) => tunables.leaf_tries = Some(tries),
        (SET_CHOOSE_LOCAL_TRIES, Ok(tries)) => tunables.local_tries = tries,
        (SET_CHOOSE_LOCAL_FALLBACK_TRIES, Ok(tries)) => tunables.local_fallback_tries = tries,
        (SET_CHOOSELEAF_VARY_R, Ok(vary_r)) => tunables.vary_r = vary_r,
        (SET_CHOOSELEAF_STABLE, Ok(stable)) => tunables.stable = stable != 0,
        (SET_MSR_DESCENTS, Ok(descents)) => tunables.msr_descents = descents,
        (SET_MSR_COLLISION_TRIES, Ok(tries)) => tunables.msr_collision_tries = tries,
        (NOOP | SET_CHOOSE_TRIES..=SET_MSR_COLLISION_TRIES, _) => {}
        (op, _) => return Err(CrushError::UnknownStep(op)),
    }
    Ok(())
}
