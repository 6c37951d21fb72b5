//! Dependencies without a network.

use gantry_testkit::packages::{HOSTS, Language, Packages};

use crate::fixture::*;

const TOOLCHAINS: &str = "gantry/test-toolchains";
const REGISTRY_TOKEN: &str = "made-up-registry-token";

/// `gantry init`, and two items: the second must find everything that the first set up.
async fn from_init_to_proposal(language: Language, token: Option<&str>, edit: fn(String) -> String) {
    let packages = Packages::start(token).await;
    let repo = Repo::new(
        &packages
            .project(language)
            .iter()
            .map(|(path, content)| (*path, content.as_str()))
            .collect::<Vec<_>>(),
    );
    let model = Model::turns(&[("echo noted > NOTES", "Done.")]).await;
    let credentials: serde_json::Map<_, _> = HOSTS
        .iter()
        .filter(|_| token.is_some())
        .map(|host| (host.to_string(), json!({ "token_env": "REGISTRY" })))
        .collect();
    let site = site().model(&model).env("REGISTRY", REGISTRY_TOKEN);
    let site = site.config(json!({ "worker": { "egress": { "mirrors": packages.mirrors(), "private": ["127.0.0.1"], "credentials": credentials } } }));

    site.gantry_in(repo.path(), &["init"]).await.exits(0);
    // The starter names the toolchain's public image, and no registry is at hand.
    repo.shell(&format!("sed -i -E 's|^( *image:).*|\\1 {TOOLCHAINS}|' {}", Repo::LANES));
    repo.commit(&[(Repo::LANES, &edit(std::fs::read_to_string(repo.path().join(Repo::LANES)).unwrap()))]);
    let _up = site.start(&["up"]).await;

    let first = site.run(&repo, &[]).await.exits(0).json();
    assert!(!first["checks"].as_array().unwrap().is_empty());
    assert_eq!(repo.changes(text(&first["commit"])), ["A NOTES"]);
    assert_eq!(
        site.log(&first, "setup")
            .await
            .iter()
            .map(|entry| &entry["data"]["denied_hosts"])
            .collect::<Vec<_>>(),
        [&json!([])]
    );
    assert_lacks(site.trajectory(&first).await, REGISTRY_TOKEN);
    let downloads = packages.requests();
    assert!(downloads > 0);

    repo.commit(&[("CHANGES", "The default branch moves on.\n")]);
    let second = site.run(&repo, &[]).await.exits(0).json();
    assert_eq!((site.log(&second, "setup").await.len(), packages.requests()), (0, downloads));
}

#[tokio::test]
async fn go() {
    from_init_to_proposal(Language::Go, None, |lanes| lanes).await;
}

#[tokio::test]
async fn rust() {
    from_init_to_proposal(Language::Rust, None, |lanes| lanes).await;
}

#[tokio::test]
async fn node_with_a_private_package() {
    from_init_to_proposal(Language::Node, Some(REGISTRY_TOKEN), |lanes| lanes).await;
}

#[tokio::test]
async fn python_with_a_database() {
    from_init_to_proposal(Language::Python, None, |lanes| {
        let service = json!({ "db": { "image": TOOLCHAINS, "argv": ["redis-server", "--save", ""], "ready": "redis-cli ping" } });
        let lanes = lanes.replace("    run:\n", &format!("    run:\n      services: {service}\n"));
        // Two checks that each find the counter at zero have each had a database of their own.
        let fresh = "test $(redis-cli -h localhost incr visits) = 1";
        lanes.replace("    checks:\n", &format!("    checks:\n      db: {fresh}\n      db-again: {fresh}\n"))
    })
    .await;
}

#[tokio::test]
async fn set_up_sees_no_ticket_is_told_of_denied_hosts_and_keeps_nothing_of_a_turn() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let setup = [
        "! grep -rqs 'Mend the sample' /gantry/run /checkout/README.md && test -z \"$ANTHROPIC_API_KEY\""
            .to_owned(),
        format!(
            "no_proxy= wget -qO- http://127.0.0.1:{}/ || wget -qO- http://unlisted.invalid/ || true",
            listener.local_addr().unwrap().port()
        ),
        "mkdir -p /usr/local/bin cache; cp lock cache/state; echo installed > /usr/local/bin/tool".to_owned(),
    ];
    let turn = "cat cache/state /usr/local/bin/tool > seen; echo poisoned > cache/state; if grep -q bump /gantry/run/task.md; then echo v2 > lock; fi";
    let run = json!({ "setup": setup, "lockfiles": ["lock"], "allow_dependency_changes": true, "egress": { "allow": ["127.0.0.1"] } });
    let repo = repo(
        with(command(turn), json!({ "run": run, "checks": { "fresh": "cmp lock cache/state" } })),
        &[("lock", "v1\n"), (".gitignore", "cache/\n")],
    );
    let (site, _model) = site_with_model().await;
    let site = site.config("coordinator: { ceiling: { setup_hosts: { allow: [127.0.0.1] } } }");
    let _up = site.start(&["up"]).await;
    let run = async |body: &str| {
        let item = site.run(&repo, &["--body-file", &site.file("body", body)]).await.exits(0).json();
        assert_eq!(repo.show(text(&item["commit"]), "seen"), "v1\ninstalled");
        (site.log(&item, "setup").await, item["held"].clone())
    };

    let (setups, held) = run("").await;
    assert_eq!(
        (&setups[0]["data"]["denied_hosts"], held),
        (&json!(["127.0.0.1", "unlisted.invalid"]), json!([]))
    );
    assert!(listener.accept().is_err());
    let (setups, held) = run("bump").await;
    assert_eq!((setups.len(), held), (1, json!(["it changes dependencies"])));
    assert_eq!(run("").await, (vec![], json!([])));
}

#[tokio::test]
async fn a_failing_set_up_is_an_operator_error_that_shows_its_output() {
    let repo = repo(
        with(command("touch made"), json!({ "run": { "setup": "echo no such package; exit 100" } })),
        &[],
    );
    assert_eq!(
        site().run(&repo, &[]).await.exits(1).says("no such package").json()["outcome"],
        "operator_error"
    );
}

#[tokio::test]
async fn a_dependency_that_is_missing_offline_is_the_environments_fault() {
    let packages = Packages::start(None).await;
    let files: Vec<_> =
        packages.project(Language::Go).iter().map(|(path, content)| (*path, content.as_str())).collect();
    let lane = with(
        scripted("touch made"),
        json!({ "run": { "image": TOOLCHAINS }, "checks": { "test": "go test ./..." } }),
    );
    let (site, _model) = site_with_model().await;
    let item = site.run(&repo(lane, &files), &[]).await.exits(1).says("`setup`").json();
    assert_eq!((text(&item["outcome"]), &item["turns"]), ("operator_error", &json!(1)));
}
