//! How much of a run's time its checks take, when some of them run side by side.

use serde::{Deserialize, Serialize};

use crate::ids::Time;

/// When the checks of one batch ran. No two spans overlap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckSpans(Vec<(Time, Time)>);

impl CheckSpans {
    /// Adds a check that has just ended, and returns the milliseconds that no other has paid for.
    pub(super) fn add(&mut self, wall_ms: u64, now: Time) -> u64 {
        let (mut start, mut paid) = (Time(now.0.saturating_sub(wall_ms)), 0);
        while let Some((from, to)) = self.0.pop_if(|(_, to)| *to >= start) {
            paid += to.0 - from.0;
            start = start.min(from);
        }
        self.0.push((start, now));
        (now.0 - start.0).saturating_sub(paid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_cost_the_time_in_which_any_of_them_ran() {
        let cases: [(&[(u64, u64)], u64); 5] = [
            (&[(0, 10), (0, 10), (0, 10)], 10),
            (&[(5, 6), (0, 10)], 10),
            (&[(0, 4), (2, 7)], 7),
            (&[(0, 4), (20, 23)], 7),
            (&[(0, 2), (4, 6), (8, 9), (5, 12)], 10),
        ];
        for (checks, expected) in cases {
            let mut busy = CheckSpans::default();
            let charged: u64 = checks.iter().map(|(from, to)| busy.add(to - from, Time(*to))).sum();
            assert_eq!(charged, expected, "{checks:?}");
        }
    }
}
