//! Shadow mode.

use std::io::Write;
use std::process::Stdio;

use crate::fixture::*;

/// Writes what the ticket says, having first searched everything in reach for the human's words.
fn lane(says: &str) -> Value {
    let agent = format!(
        "name=$(sed -n 's/^> Write //p' /gantry/run/task.md)
         {{ grep -r by-a-person . cache; git cat-file --batch-all-objects --batch | grep -a by-a-person; }} | grep \"$name by-a-person\" && exit 9
         [ $name = skipped ] || echo {says} > $name"
    );
    let run = json!({ "image": "gantry/host", "setup": "mkdir cache; cat * > cache/all || true" });
    let intake = json!([{ "github.search": "is:issue is:open label:go", "every": "1h" }]);
    with(
        command(&agent),
        json!({ "run": run, "enabled": false, "intake": intake, "checks": { "tests": "for each in tests/*; do sh $each || exit 1; done" } }),
    )
}

fn history() -> Repo {
    let repo = repo(lane("right"), &[("tests/none", "true\n"), (".gitignore", "cache/\n")]);
    for (name, test) in [
        ("one", Some("grep -q right one")),
        ("two", Some("grep -q person two")),
        ("three", None),
        ("skipped", Some("test -f skipped")),
    ] {
        repo.write(name, format!("right {name} by-a-person\n"));
        test.inspect(|test| repo.write(&format!("tests/{name}"), test));
        repo.shell(&format!("git add -A; git commit -qm 'Write {name}'"));
    }
    repo
}

#[tokio::test]
async fn past_commits_are_tried_graded_by_their_tests_and_by_a_person_and_compared() {
    let (site, repo) = (site(), history());
    let _up = site.start(&["up"]).await;
    let shadow = async |more: &[&str]| {
        site.gantry_in(repo.path(), &[&["shadow"], more, &["--format", "json"]].concat())
            .await
            .exits(0)
            .json()["runs"]
            .clone()
    };
    let share = |share: &Value| (share["successes"].as_u64().unwrap(), share["of"].as_u64().unwrap());

    let run = &shadow(&["run", "--limit", "4"]).await[0];
    assert_eq!(
        [&run["upper_bound"], &run["graded_by_tests"], &run["graded_by_people"]].map(share),
        [(3, 4), (1, 3), (0, 1)]
    );
    assert_eq!(run["policy_commit"], repo.git(&["rev-parse", "main"]));
    assert!(repo.proposals().is_empty());

    let mut grading = site
        .command(&["shadow", "grade", text(&run["id"])])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    grading.stdin.take().unwrap().write_all(b"1\nnonsense\nequivalent\n3\n3\n").unwrap();
    let graded = grading.wait_with_output().unwrap();
    let shown = String::from_utf8_lossy(&graded.stderr);
    assert_has(&shown, "by-a-person");
    run["items"].as_array().unwrap().iter().for_each(|item| assert_lacks(&shown, text(item)));
    assert_has(String::from_utf8_lossy(&graded.stdout), "graded by people  1 of 3 (0.06 to 0.79)");

    let (worse, one) = (site.file("lanes.yaml", lanes(lane("wrong"))), repo.git(&["rev-parse", "main~3"]));
    let other = &shadow(&["run", "--lanes", &worse, "--commit", &one]).await[0];
    let compared = shadow(&["report", text(&run["id"]), text(&other["id"])]).await;
    assert_eq!([0, 1].map(|at| share(&compared[at]["graded_by_tests"])), [(1, 1), (0, 1)]);
}

#[tokio::test]
async fn closed_tickets_are_tried_and_the_forge_is_only_read() {
    for kind in [Kind::Gitea, Kind::GitHub] {
        let forge = TestForge::create(kind, history().path()).await;
        let mut issues = Vec::new();
        for name in ["labelled", "named"] {
            let issue = forge.open_issue(Person::Writer, &format!("Write {name}"), "").await;
            forge.push(name, "Do it", &[(name, &format!("{name} by-a-person\n"))]).await;
            forge
                .merge(forge.open_pull(Person::Writer, name, "Do it", &format!("Closes #{issue}")).await)
                .await;
            eventually("the issue to close", async || (!forge.is_open(issue).await).then_some(())).await;
            issues.push(issue);
        }
        forge.label(issues[0], "go").await;
        let (open, branches) =
            (forge.open_issue(Person::Writer, "Write open", "").await, forge.branches().await);
        let site = site().config(enrolled(&forge, json!({})));
        let run = async |more: &[&str]| {
            site.gantry(&[&["shadow", "run", "--repo", forge.name()], more].concat()).await.exits(0)
        };

        run(&[]).await.says("tried: Write labelled").says("upper bound       1 of 1 (0.21 to 1.00)");
        run(&["--ticket", &issues[1].to_string(), "--ticket", &open.to_string()])
            .await
            .says("tried: Write named")
            .says("no merged pull request closed it");
        assert_eq!(forge.branches().await, branches);
        assert!(
            forge.proxy().calls().iter().all(|call| call.method == "GET" || call.path.ends_with("graphql"))
        );
    }
}

#[tokio::test]
async fn a_run_that_fills_the_queue_keeps_the_attempts_that_started() {
    let (redis, repo) = (Redis::start().await, history());
    let site = site()
        .config(json!({ "coordinator": { "redis": { "url": redis.url() }, "limits": { "queue": 2 } } }));
    let _coordinator = site.start(&["coordinator"]).await;
    let run = site.gantry_in(repo.path(), &["shadow", "run", "--limit", "3", "--detach"]).await;
    run.exits(0).says("the last 1 of 3").says("limits.queue");
    assert_eq!(site.list().await.len(), 2);
}

#[tokio::test]
async fn a_run_with_parts_of_its_own_holds_the_state_folder_and_is_cancelled_by_an_interrupt() {
    let (site, repo) = (site(), history());
    let slow = site.file("lanes.yaml", lanes(command("sleep 600")));
    let mut run = Process::spawn(site.command(&[
        "shadow",
        "run",
        "--repo",
        repo.name(),
        "--lanes",
        &slow,
        "--limit",
        "2",
    ]));
    run.line_with("shadow run").await;
    site.run(&repo, &["--timeout", "2s"]).await.exits(31).says("state folder");
    run.signal(rustix::process::Signal::INT);
    assert_eq!(run.exit_code().await, Some(130));
    assert_eq!(Vec::from_iter(site.list().await.iter().map(|item| item["state"].clone())), ["closed"; 2]);
}
