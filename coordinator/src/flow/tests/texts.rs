//! Snapshots of what agents and people are shown. `UPDATE_EXPECT=1 cargo test` writes them anew.

use expect_test::expect_file;

use super::*;
use crate::policy::Stage;
use crate::ticket::TicketRef;

fn snapshot(name: &str, text: String) {
    expect_file![format!("snapshots/{name}.md")].assert_eq(&(text.trim_end().to_owned() + "\n"));
}

fn turn(reply: &str, tree: u8) -> Report {
    let usage =
        Usage { input_tokens: 1200, output_tokens: 300, requests: 2, cost_micros: 8100, ..Usage::default() };
    let conversation =
        Some(Conversation { session: "one".into(), saved: crate::ids::BlobName("saved".into()) });
    let change = change(ObjectId([tree; 20]));
    Report {
        reply: reply.into(),
        model: "claude-sonnet-4-5".into(),
        usage,
        conversation,
        change,
        ..Report::default()
    }
}

fn check(status: CheckStatus, findings: &str) -> Report {
    Report {
        reading: Some(CheckReading::Judged { status, findings: findings.into(), digest: String::new() }),
        ..Report::default()
    }
}

#[test]
fn one_ticket_from_its_first_prompt_to_its_pull_request() {
    let body = "Totals are a cent off, as @ada found in #7.\r\n\r\n- [ ] 0.105 rounds to 0.11";
    let ticket = Ticket::new("Round cart totals".into(), body.into(), Vec::new(), Vec::new()).unwrap();
    let ticket = Ticket { reference: Some(TicketRef::issue(12)), ..ticket };
    let test =
        Check { name: "test".into(), command: "pytest -q".into(), disclosed: true, ..Check::default() };
    let item = new_item_of(Plan { checks: vec![test], ..Plan::default() }, ItemKind::Proposal(ticket.into()));
    snapshot("first_turn", prompt::turn(&item));
    snapshot("triage", prompt::triage(&item, &Stage::default(), "SEAL", false));

    let item = gated(&with_reports(item, vec![turn("Done.", 3)]), &["cart.py"]);
    let item = with_reports(item, vec![check(CheckStatus::Fail, "assert 0.1 == 0.11\n(exit code 1)")]);
    snapshot("after_failed_check", prompt::turn(&item));

    let stopped = with_reports(
        item.clone(),
        vec![Report { end: JobEnd::Exited(2), tail: "a hidden test".into(), ..Report::default() }],
    );
    snapshot("status_needs_person", proposal::status_comment(&stopped));
    let resume = Command::Resume { guidance: "Use Decimal.".into() };
    snapshot(
        "after_guidance",
        prompt::turn(&after(&stopped, Event::Command { by: "ada".into(), command: resume })),
    );

    let item =
        gated(&with_reports(item, vec![turn("Totals now round half up. This fixes #7.", 4)]), &["cart.py"]);
    let mut item = with_reports(item, vec![check(CheckStatus::Pass, "")]);
    item.ledger.holds.push("Makefile: it changes how checks run".into());
    let context = prompt::ReviewContext {
        diff: "-round(total, 2)\n+half_up(total)".into(),
        decision_records: vec![("docs/money.md".into(), "Money is never a float.".into())],
        other_proposals: vec!["tax.py".into()],
    };
    snapshot("review", prompt::review(&item, &Stage::default(), &context, "SEAL", false));
    snapshot("commit_message", proposal::commit_message(&item));
    snapshot("pull_request", format!("{}\n\n{}", proposal::pull_title(&item), proposal::pull_body(&item)));
    snapshot("status_proposed", proposal::status_comment(&published(&item)));
}
