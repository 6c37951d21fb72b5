//! What a shadow run shows. Grades by tests and grades by people are never mixed.

use std::collections::BTreeSet;
use std::fmt;

use gantry_proto::v1::shadow_run::Attempt;
use gantry_proto::v1::{Grade, ShadowRun};
use serde::Serialize;

use crate::output::{self, COMMIT_WIDTH, Format};

/// A share, with its Wilson 95% interval.
#[derive(Serialize)]
struct Share {
    successes: usize,
    of: usize,
    low: f64,
    high: f64,
}

impl Share {
    fn of(outcomes: impl Iterator<Item = bool>) -> Self {
        const Z: f64 = 1.959_964;
        let (successes, of) =
            outcomes.fold((0, 0), |(successes, of), success| (successes + usize::from(success), of + 1));
        let (k, n) = (successes as f64, of as f64);
        let (centre, spread) = (k + Z * Z / 2.0, Z * (k * (n - k) / n.max(1.0) + Z * Z / 4.0).sqrt());
        let [low, high] =
            [centre - spread, centre + spread].map(|bound| (bound / (n + Z * Z)).clamp(0.0, 1.0));
        Self { successes, of, low, high }
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} ({:.2} to {:.2})", self.successes, self.of, self.low, self.high)
    }
}

#[derive(Serialize)]
struct Summary {
    id: String,
    lane: String,
    policy_commit: String,
    harness_commit: Option<String>,
    models: BTreeSet<String>,
    unfinished: usize,
    could_not_run: usize,
    upper_bound: Share,
    graded_by_tests: Share,
    graded_by_people: Share,
    cost_per_attempt_usd: Option<f64>,
    items: Vec<String>,
    skipped: Vec<String>,
}

fn summary(run: ShadowRun) -> Summary {
    let finished = || run.attempts.iter().filter(|attempt| attempt.finished && !attempt.void);
    let cost = finished().map(|attempt| Some(attempt.cost_micros? as f64 / 1e6)).sum::<Option<f64>>();
    let count = finished().count();
    let is_valid = |grade| matches!(grade, Grade::Equivalent | Grade::DifferentValid);
    let grades = finished().map(Attempt::grade).filter(|grade| *grade != Grade::Unspecified);
    Summary {
        models: finished().map(|attempt| attempt.model.clone()).filter(|model| !model.is_empty()).collect(),
        unfinished: run.attempts.iter().filter(|attempt| !attempt.finished).count(),
        could_not_run: run.attempts.iter().filter(|attempt| attempt.void).count(),
        upper_bound: Share::of(finished().map(|attempt| attempt.converged)),
        graded_by_tests: Share::of(finished().filter_map(|attempt| attempt.passes_fix_tests)),
        graded_by_people: Share::of(grades.map(is_valid)),
        cost_per_attempt_usd: cost.filter(|_| count > 0).map(|dollars| dollars / count as f64),
        items: run.attempts.iter().map(|attempt| attempt.item.clone()).collect(),
        id: run.id,
        lane: run.lane,
        policy_commit: run.policy_commit,
        harness_commit: Some(run.harness_commit).filter(|commit| !commit.is_empty()),
        skipped: run.skipped,
    }
}

/// Of several runs, only the tickets that all of them tried count.
pub fn print(mut runs: Vec<ShadowRun>, format: Format) {
    let tried: Vec<BTreeSet<_>> =
        runs.iter().map(|run| run.attempts.iter().map(|attempt| attempt.fix.clone()).collect()).collect();
    for run in &mut runs {
        run.attempts.retain(|attempt| tried.iter().all(|fixes| fixes.contains(&attempt.fix)));
    }
    let summaries: Vec<_> = runs.into_iter().map(summary).collect();
    if format == Format::Json {
        return output::json(&serde_json::json!({ "runs": summaries }));
    }
    let row = |name: &str, cell: fn(&Summary) -> String| {
        let [first, second] = [0, 1].map(|run| summaries.get(run).map(cell).unwrap_or_default());
        [name.to_owned(), first, second]
    };
    output::columns(&[
        row("run", |it| it.id.clone()),
        row("lane", |it| it.lane.clone()),
        row("policy", |it| format!("{:.COMMIT_WIDTH$}", it.policy_commit)),
        row("harness", |it| format!("{:.COMMIT_WIDTH$}", it.harness_commit.as_deref().unwrap_or("none"))),
        row("model", |it| {
            it.models.iter().cloned().reduce(|all, next| all + ", " + &next).unwrap_or("none".into())
        }),
        row("unfinished", |it| it.unfinished.to_string()),
        row("could not run", |it| it.could_not_run.to_string()),
        row("upper bound", |it| it.upper_bound.to_string()),
        row("graded by tests", |it| it.graded_by_tests.to_string()),
        row("graded by people", |it| it.graded_by_people.to_string()),
        row("cost per attempt", |it| {
            it.cost_per_attempt_usd.map_or("unknown".into(), |cost| format!("${cost:.4}"))
        }),
    ]);
    for why in summaries.iter().flat_map(|summary| &summary.skipped) {
        output::line(format!("skipped {why}"));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_cost_is_known_before_an_attempt_has_finished() {
        assert_eq!(super::summary(Default::default()).cost_per_attempt_usd, None);
    }

    #[test]
    fn intervals_are_wilsons() {
        for (successes, of, text) in [
            (1, 1, "1 of 1 (0.21 to 1.00)"),
            (12, 20, "12 of 20 (0.39 to 0.78)"),
            (0, 0, "0 of 0 (0.00 to 1.00)"),
        ] {
            assert_eq!(super::Share::of((0..of).map(|attempt| attempt < successes)).to_string(), text);
        }
    }
}
