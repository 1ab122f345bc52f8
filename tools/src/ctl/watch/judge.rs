//! Turns the measurements of one path into a verdict that does not flap.

use std::time::Duration;

use tokio::time::Instant;

use crate::probe::Verdict;

/// A good path becomes bad once this many looks in a row have found a fault.
const LOOKS_TO_CONDEMN: u32 = 2;

/// A bad path gets another verdict once this many looks in a row have agreed on it.
const LOOKS_TO_REVISE: u32 = 3;

/// A path that fails again within this time of being cleared needs twice as many looks to be cleared the next time, up
/// to this many doublings. So a fault that comes and goes stays one fault.
const PROBATION: Duration = Duration::from_secs(1800);
const MAX_RELAPSES: u32 = 4;

#[derive(Default)]
pub(super) struct Judge {
    /// This is `None` until the path has been measured.
    pub(super) verdict: Option<Verdict>,
    /// Whether looks have given the verdict. Any other gives way to the first good measurement.
    is_firm: bool,
    is_suspected: bool,
    /// The other verdict that the latest looks have found, and how many those are.
    dissent: Option<(Verdict, u32)>,
    cleared_at: Option<Instant>,
    relapses: u32,
}

impl Judge {
    /// Returns whether the path needs looks.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_suspected
            || self.dissent.is_some()
            || self.is_firm && self.verdict != Some(Verdict::Ok)
    }

    /// Returns whether a look has found a fault that the next may confirm.
    pub(super) fn is_accused(&self) -> bool {
        self.dissent.is_some() && (!self.is_firm || self.verdict == Some(Verdict::Ok))
    }

    pub(super) fn suspect(&mut self) {
        self.is_suspected = true;
    }

    /// Takes word that the map shows the OSD down. That needs no confirming, and says nothing about the next process.
    pub(super) fn handle_down(&mut self) {
        *self = Self {
            verdict: Some(Verdict::Unreachable),
            cleared_at: self.cleared_at,
            ..Self::default()
        };
    }

    pub(super) fn handle_glance(&mut self, is_clean: bool) {
        self.is_suspected |= !is_clean;
        if !self.is_firm && !self.is_in_doubt() {
            self.verdict = Some(Verdict::Ok);
        }
    }

    pub(super) fn handle_look(&mut self, found: Verdict, now: Instant) {
        self.is_suspected = false;
        let held = self.verdict.filter(|_| self.is_firm).unwrap_or(Verdict::Ok);
        // While the path counts as good, any two faults confirm each other.
        let earlier =
            self.dissent.take().filter(|(verdict, _)| *verdict == found || held == Verdict::Ok);
        let count = earlier.map_or(0, |(_, count)| count) + 1;
        let needed = match (held, found) {
            _ if held == found => 0,
            (Verdict::Ok, _) => LOOKS_TO_CONDEMN,
            (_, Verdict::Ok) => LOOKS_TO_REVISE << self.relapses,
            _ => LOOKS_TO_REVISE,
        };
        if count < needed {
            self.dissent = Some((found, count));
            return;
        }
        match (held == Verdict::Ok, found == Verdict::Ok) {
            (false, true) => self.cleared_at = Some(now),
            (true, false) if self.cleared_at.is_some_and(|at| now < at + PROBATION) => {
                self.relapses = MAX_RELAPSES.min(self.relapses + 1)
            }
            (true, false) => self.relapses = 0,
            _ => {}
        }
        (self.verdict, self.is_firm) = (Some(found), true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a look, ten seconds after the one before. Returns the verdict after each.
    fn verdicts(looks: &str) -> String {
        let (mut judge, start) = (Judge::default(), Instant::now());
        let letters = [('.', Verdict::Ok), ('L', Verdict::Lossy), ('U', Verdict::Unreachable)];
        judge.handle_glance(true);
        let look = |(letter, count): (char, u32)| {
            let found = letters.iter().find(|it| it.0 == letter).unwrap().1;
            judge.handle_look(found, start + Duration::from_secs(10) * count);
            letters.iter().find(|it| Some(it.1) == judge.verdict).unwrap().0
        };
        looks.chars().zip(0..).map(look).collect()
    }

    #[test]
    fn one_look_changes_nothing() {
        assert_eq!(verdicts(".L.U.L."), ".......");
        assert_eq!(verdicts("ULL.LUL..L...."), ".LLLLLLLLLLL..");
        assert_eq!(verdicts("LLUUU"), ".LLLU");
    }

    #[test]
    fn a_fault_that_comes_and_goes_becomes_one() {
        let verdicts = verdicts(&"LL.......".repeat(50));
        assert_eq!(verdicts.matches("L.").count(), 2, "{verdicts}");
    }

    #[test]
    fn an_osd_that_comes_back_is_cleared_by_its_first_good_glance() {
        let mut judge = Judge::default();
        judge.handle_glance(false);
        assert_eq!((judge.verdict, judge.is_in_doubt()), (None, true));
        judge.handle_down();
        assert_eq!((judge.verdict, judge.is_in_doubt()), (Some(Verdict::Unreachable), false));
        judge.handle_glance(true);
        assert_eq!(judge.verdict, Some(Verdict::Ok));
    }
}
