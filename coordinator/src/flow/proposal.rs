//! What people read: the commit, the pull request and the status comment. Outside text is made inert.

use std::fmt::Write;

use super::{Ask, Delay, End, Item, Job, Phase, Summary, prompt};
use crate::policy::Provider;
use crate::text::{clip, inert};

const MAX_SUBJECT_CHARS: usize = 72;
const MAX_COMMIT_BODY_BYTES: usize = 4000;
const MAX_SECTION_BYTES: usize = 8000;
const MAX_HOLD_BYTES: usize = 300;
const MAX_REASON_BYTES: usize = 6000;
pub(super) const MAX_REVIEW_BYTES: usize = 3000;

const WHY_TESTS_CHANGED: &str = "Why the agent changed existing tests";

pub(super) const COMMANDS: &str =
    "write `/gantry` and then `approve`, `retry`, `cancel`, `land`, or your words for the agent.";

pub(super) fn commit_message(item: &Item) -> String {
    let request = &item.request;
    let title = inert::commit_message(&match item.proposal.is_some() && !item.carryover.subject.is_empty() {
        true => inert::title(&item.carryover.subject),
        false => pull_title(item),
    });
    let subject: String =
        format!("gantry({}): {}", request.lane, title.trim()).chars().take(MAX_SUBJECT_CHARS).collect();
    let summary = inert::commit_message(&clip(&item.carryover.reply, MAX_COMMIT_BODY_BYTES));
    let mut trailers = format!("{}\nGantry-Policy: {}\n", trailer(item), item.policy.commit);
    if let Some(harness) = &item.policy.harness {
        let _ = writeln!(trailers, "Gantry-Harness: {}", harness.commit);
    }
    if let Some(grant) = item.policy.plan.runner.grant().filter(|_| !item.ledger.model.is_empty()) {
        let model: String =
            item.ledger.model.chars().filter(|c| c.is_ascii_alphanumeric() || "._/:-".contains(*c)).collect();
        let address = match grant.provider {
            Provider::Anthropic => "noreply@anthropic.com",
            Provider::Openai => "noreply@openai.com",
        };
        let _ = writeln!(trailers, "Co-Authored-By: {model} <{address}>");
    }
    let parts = [subject.trim_end(), summary.trim(), &trailers];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// The line by which a commit is known as the item's, even after a rebase.
pub fn trailer(item: &Item) -> String {
    format!("Gantry-Item: {}", item.id)
}

pub fn pull_title(item: &Item) -> String {
    let of_agent = Some(item.ledger.latest.title.clone()).filter(|title| !title.is_empty());
    inert::title(&of_agent.unwrap_or_else(|| item.kind.title()))
}

pub fn pull_body(item: &Item) -> String {
    let Summary { description, is_partial, changed_tests, .. } = &item.ledger.latest;
    let relation = if *is_partial { "Part of" } else { "Closes" };
    let mut body =
        item.kind.reference().map(|ticket| format!("{relation} #{ticket}\n\n")).unwrap_or_default();
    if description.is_empty() {
        let mut said = vec![item.ledger.summary.clone(), reply(item)];
        said.retain(|text| !text.is_empty());
        said.dedup();
        for (title, text) in
            ["What the agent says it did", "What it says of its latest change"].iter().zip(said)
        {
            section(&mut body, title, &inert::markdown(&text));
        }
    } else {
        let _ = write!(body, "{}\n\n", inert::markdown(description.trim()));
    }
    // A ticket on the tracker is a click away.
    if let Some(ticket) =
        item.kind.ticket().filter(|ticket| ticket.reference.is_none() || description.is_empty())
    {
        let asked = clip(format!("{}\n\n{}", ticket.title, ticket.body).trim(), MAX_SECTION_BYTES);
        section(&mut body, "What was asked", &inert::fence(&asked, MAX_SECTION_BYTES));
    }
    section(&mut body, WHY_TESTS_CHANGED, &inert::markdown(changed_tests));
    section(&mut body, "Held for a person to read", &holds(item));
    section(&mut body, "What the checks showed", &checks(item));
    section(&mut body, "Review", &reviews(item));
    section(&mut body, "What it cost", &cost(item));
    let tree = item.lineage.tree.short();
    let _ = write!(
        body,
        "---\nGantry item `{}` · policy `{}` · gated tree `{tree}`",
        item.id,
        item.policy.commit.short()
    );
    body
}

pub(super) fn reply(item: &Item) -> String {
    clip(&item.carryover.reply, MAX_SECTION_BYTES)
}

fn section(body: &mut String, title: &str, text: &str) {
    if !text.trim().is_empty() {
        let _ = write!(body, "### {title}\n\n{}\n\n", text.trim_end());
    }
}

fn holds(item: &Item) -> String {
    prompt::bullets(
        &item.holds().iter().map(|hold| inert::code(&clip(hold, MAX_HOLD_BYTES))).collect::<Vec<_>>(),
    )
}

/// Results only: a check's output could give away a hidden test.
fn checks(item: &Item) -> String {
    let Some(results) = item.results.as_ref().filter(|results| !results.checks.is_empty()) else {
        return "The lane has no checks.".into();
    };
    let lines = results.checks.iter().filter_map(|run| {
        let name = inert::code(&item.policy.plan.checks.get(run.check)?.name);
        let on = if run.tree == results.tree {
            "the change"
        } else {
            "the change with the base's tests and settings"
        };
        Some(format!("{name}: **{}** on {on} (tree `{}`)", run.status, run.tree.short()))
    });
    prompt::bullets(&lines.collect::<Vec<_>>())
}

fn reviews(item: &Item) -> String {
    let mut text = String::new();
    for (objections, round) in item.ledger.failed_reviews.iter().zip(1..) {
        let _ = write!(text, "Round {round} failed:\n\n{}\n\n", inert::fence(objections, MAX_REVIEW_BYTES));
    }
    for review in item.results.iter().flat_map(|results| &results.reviews) {
        let Some(stage) = item.policy.plan.review.reviewers.get(review.reviewer) else { continue };
        let word = |pass| if pass { "PASS" } else { "FAIL" };
        let lines =
            review.assessment.0.iter().map(|it| format!("{} {}: {}", word(it.pass), it.criterion, it.reason));
        let lines = inert::fence(&lines.collect::<Vec<_>>().join("\n"), MAX_REVIEW_BYTES);
        let _ = write!(
            text,
            "{}: **{}**\n\n{lines}\n\n",
            inert::code(&stage.name),
            word(review.assessment.passes())
        );
    }
    text
}

fn cost(item: &Item) -> String {
    let ledger = &item.ledger;
    let model =
        if ledger.model.is_empty() { String::new() } else { format!(" of {}", inert::code(&ledger.model)) };
    format!("{} turn{}{model}: {}.", ledger.turns, if ledger.turns == 1 { "" } else { "s" }, ledger.usage)
}

pub fn status_comment(item: &Item) -> String {
    let pull = item.pull().map(|pull| format!("#{}", pull.number)).unwrap_or_default();
    let status = match &item.phase {
        Phase::Following(following) if following.green => format!("{pull} is green and ready for review."),
        Phase::Following(_) => format!("Proposed in {pull}; waiting for CI."),
        Phase::Waiting { reason, .. } => {
            format!("A person is needed.\n\n{}\n\nWaiting for {}.", public(reason), next_step(item))
        }
        Phase::Finished { end: End::Merged, .. } => format!("Done: {pull} was merged."),
        Phase::Finished { end: End::Answered, .. } => "Answered, with no change.".into(),
        Phase::Finished { reason, .. } => format!("Stopped.\n\n{}", public(reason)),
        _ => "Working on it.".into(),
    };
    let mut body = format!("**Gantry:** {status}\n\n");
    section(&mut body, "Note", &inert::markdown(&item.notice.remark));
    if item.adopts() {
        section(&mut body, "Held for a person to read", &holds(item));
    }
    let _ = write!(body, "<sub>Item `{}` in lane `{}`. {}</sub>", item.id, item.request.lane, cost(item));
    body
}

/// The new comment of an item that has just begun to wait for a person. It names them, and what they can write.
pub(super) fn call_for_help(item: &Item) -> String {
    let Phase::Waiting { ask, reason } = &item.phase else { return String::new() };
    let latest_writer =
        item.discussion.remarks.iter().rfind(|remark| remark.id.is_some()).map(|remark| &remark.author);
    let person = item.request.asked_by.as_ref().or(latest_writer);
    let is_login = |name: &&String| name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
    let mention = person.filter(is_login).map(|name| format!("@{name} ")).unwrap_or_default();
    let how = match ask {
        Ask::Answer => "Reply here, and the agent goes on.".into(),
        Ask::Approval(_) => {
            let id = item.id;
            format!("Read the change with `gantry items diff {id}`. Then write `/gantry approve`, or `/gantry` and what to change.")
        }
        Ask::Publish(_) => "Mend that, and write `/gantry retry` to publish the same commit.".into(),
        Ask::Help | Ask::Quarantine | Ask::OpenPull => {
            "Write `/gantry` and your words for the agent, `/gantry retry` to start afresh, or `/gantry cancel`.".to_owned()
        }
    };
    let why = if *ask == Ask::Answer {
        inert::markdown(reason)
    } else {
        format!("this needs you.\n\n{}", public(reason))
    };
    let mut body = format!("{mention}**Gantry:** {why}\n\n");
    if *ask == Ask::Approval(super::Approvable::ChangedTests) {
        section(&mut body, WHY_TESTS_CHANGED, &inert::markdown(&item.ledger.latest.changed_tests));
    }
    body + &how
}

/// A reason without its quoted lines. Those are what a job printed, which could give away a hidden test.
fn public(reason: &str) -> String {
    let own: Vec<_> = reason.lines().filter(|line| !line.starts_with('>')).collect();
    inert::fence(&clip(&own.join("\n"), MAX_REASON_BYTES), MAX_REASON_BYTES)
}

/// What must happen next, as far as the item itself knows.
pub fn next_step(item: &Item) -> String {
    if let Some(failure) = &item.failure {
        return format!("another try: {}", failure.reason);
    }
    let id = item.id;
    match &item.phase {
        Phase::Paced { blocked, .. } => blocked.clone().unwrap_or_else(|| "room to start".into()),
        Phase::Resolving { .. } => "the coordinator to read policy".into(),
        Phase::Working { jobs } => {
            let jobs = jobs.iter().map(|job| match (job.role.describe(item), job) {
                (what, Job { unstored: Some(Delay { reason, until }), .. }) => {
                    format!("the result of {what} to be stored, until {until}: {reason}")
                }
                (_, Job { parked: Some(delay), .. }) => delay.reason.clone(),
                (what, Job { grant: Some(grant), .. }) => format!("{what} on {}", grant.worker),
                (what, _) => format!("a worker to take {what}"),
            });
            jobs.collect::<Vec<_>>().join("; ")
        }
        Phase::Gating => "the gate".into(),
        Phase::Merging { .. } => "the coordinator to merge newer commits".into(),
        Phase::Publishing { .. } => "the coordinator to publish".into(),
        Phase::AwaitingChildren => "the items that it started to end".into(),
        Phase::BuildingBatch => "the coordinator to combine the approved heads".into(),
        Phase::Landing => "the forge to merge".into(),
        Phase::Following(following) => following.waiting_for.clone(),
        Phase::Waiting { ask: Ask::Approval(_), .. } => {
            format!(
                "a person to read `gantry items diff {id}`, then run `gantry items approve {id}@{}`",
                item.lineage.tree.short()
            )
        }
        Phase::Waiting { ask: Ask::Publish { .. }, .. } => {
            format!("a person to mend that, then run `gantry items retry {id}` to publish the same commit")
        }
        Phase::Waiting { ask: Ask::Answer, .. } => {
            format!("a writer to reply in a comment, or with `gantry items tell {id} TEXT`")
        }
        Phase::Waiting { .. } => format!("a person to run `gantry items resume|retry|cancel {id}`"),
        Phase::Finished { .. } => String::new(),
    }
}
