//! TLS, tokens and workers' identities.

use futures::TryStreamExt;
use gantry_coordinator::ids::digest;
use gantry_proto::v1::fetch_source_request::{Objects, Want};
use gantry_proto::v1::{self, joining_client::JoiningClient, operator_client::OperatorClient};
use gantry_testkit::SimulatedWorker;
use tonic::Code;

use super::*;
use crate::api::request;

impl Fleet {
    /// The secret part of a new join token.
    async fn invitation(&self) -> String {
        self.admin(&["workers", "invite"]).await.split('.').next().unwrap().to_owned()
    }

    async fn join_as(&self, invitation: &str, name: &str, token: &str) -> Result<Target, Code> {
        let request = v1::JoinRequest { worker: name.into(), token_digest: digest(token) };
        let joined = JoiningClient::new(self.target(invitation).connect().await.unwrap()).join(request).await;
        joined.map(|_| self.target(token)).map_err(|status| status.code())
    }

    pub async fn identity(&self, name: &str) -> Target {
        self.join_as(&self.invitation().await, name, &format!("token-of-{name}")).await.unwrap()
    }
}

pub async fn attend(target: &Target, name: &str) -> Result<SimulatedWorker, Code> {
    SimulatedWorker::join(target, SimulatedWorker::hello(name)).await.map_err(|status| status.code())
}

#[tokio::test]
async fn a_token_travels_only_over_loopback_or_verified_tls() {
    let exposed = ["coordinator", "--listen", "0.0.0.0:0"];
    site().env("GANTRY_TOKEN", ADMIN).gantry(&exposed).await.exits(30).says("gantry certs");
    site().gantry(&["items", "ls", "--url", "http://gantry.invalid"]).await.exits(30).says("in the clear");

    let fleet = Fleet::start(json!({})).await;
    let _silent = std::net::TcpStream::connect(fleet.url.trim_start_matches("https://")).unwrap();
    let other = site();
    let client = fleet.client(ADMIN).env("GANTRY_CA", text(&certificates(&other).await["ca"]));
    client.gantry(&["items", "ls"]).await.exits(20).says("GANTRY_CA");
    assert!(fleet.client(ADMIN).list().await.is_empty());

    let trusting =
        fleet.client(ADMIN).env("GANTRY_CA", other.file("old.pem", std::fs::read(&fleet.ca).unwrap()));
    certificates(&fleet.site).await;
    drop(fleet.coordinator);
    let renewed = fleet.site.start(&["up"]).await;
    assert_has(renewed.line_with("board").await, "https://");
    assert!(trusting.env("GANTRY_URL", renewed.address().await).list().await.is_empty());
}

#[tokio::test]
async fn a_token_does_what_its_roles_and_repositories_allow_and_its_name_is_recorded() {
    let fleet = Fleet::start(json!({})).await;
    let (ours, theirs) = (repo(command("true"), &[]), repo(command("true"), &[]));
    let hidden = fleet.site.run(&theirs, &["--detach"]).await.exits(0).json();
    let inline = fleet.site.file("inline.yaml", lanes(command("true")));
    let submit = ["run", "--detach", "--title", "T", "--repo", ours.name()];
    // A submit, an inline submit, another repository's item, and a change to the fleet.
    for (role, repository, allowed) in [
        ("view", "**", [false, false, true, false]),
        ("approve", ours.name(), [false, false, false, false]),
        ("submit", ours.name(), [true, false, false, false]),
        ("submit-inline", ours.name(), [true, true, false, false]),
        ("admin", "**", [true, true, true, false]),
    ] {
        let client =
            fleet.client(&fleet.token(&format!("a-{role}"), &["--role", role, "--repo", repository]).await);
        let codes = [
            client.gantry(&submit).await.code,
            client.gantry(&[&submit[..], &["--lanes", &inline]].concat()).await.code,
            client.items("show", &hidden, &[]).await.code,
            client.gantry(&["workers", "invite"]).await.code,
        ];
        assert_eq!(codes, allowed.map(|allowed| if allowed { 0 } else { 33 }), "{role}");
        assert_eq!(client.list().await.iter().any(|item| item["id"] == hidden["id"]), allowed[2], "{role}");
    }

    let token = fleet.token("ci", &["--role", "submit", "--repo", ours.name()]).await;
    let client = fleet.client(&token);
    let item = client.run(&ours, &["--detach"]).await.exits(0).json();
    assert_eq!(item["submitted_by"], "ci");
    client.items("approve", &item, &[]).await.exits(33).says("`approve`");
    assert_has(&client.items("cancel", &item, &[]).await.exits(0).json()["reason"], "ci");
    let stored = fleet.redis.call(&["hgetall", &format!("gantry:token:{}", digest(&token))]);
    assert_has(&stored, r#""created_by":"local""#);
    assert_lacks(stored + &fleet.admin(&["tokens", "ls"]).await + &fleet.coordinator.printed(), &token);

    for (name, role, cause) in
        [("ci", "view", "another name"), ("admin", "view", "another name"), ("x", "root", "submit-inline")]
    {
        fleet.site.gantry(&["tokens", "create", name, "--role", role]).await.exits(30).says(cause);
    }
    fleet.admin(&["tokens", "revoke", "ci"]).await;
    client.gantry(&["items", "ls"]).await.exits(30).says("GANTRY_TOKEN");
    let brief = fleet.client(&fleet.token("ci", &["--role", "view", "--expires", "1ms"]).await);
    eventually("the token to expire", async || {
        (brief.gantry(&["items", "ls"]).await.code == 30).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_machine_joins_with_one_command_and_works_until_it_is_revoked() {
    let fleet = Fleet::start(json!({})).await;
    let invitation = fleet.admin(&["workers", "invite"]).await;
    let machine = || site().env("GANTRY_URL", &fleet.url).env("GANTRY_JOIN_TOKEN", &invitation);
    let first = machine();
    drop(first.start(&["worker"]).await);
    machine().gantry(&["worker"]).await.exits(30).says("used up");
    let cut_short = machine().env("GANTRY_JOIN_TOKEN", &invitation[..100]);
    cut_short.gantry(&["worker"]).await.exits(30).says("copy all");

    let mut worker = first.start(&["worker"]).await;
    fleet.site.run(&repo(command("touch made"), &[]), &[]).await.exits(0);
    fleet.admin(&["workers", "revoke", text(&fleet.workers().await[0]["name"])]).await;
    assert_eq!(worker.exit_code().await, Some(30));
    first.gantry(&["worker"]).await.exits(30).says("revoked");
    assert_eq!(fleet.workers().await, json!([]));

    let again = first.file("invitation", fleet.admin(&["workers", "invite"]).await);
    first.start(&["worker", "--join", &again]).await;
}

#[tokio::test]
async fn each_kind_of_token_reaches_only_its_own_service() {
    let fleet = Fleet::start(json!({})).await;
    let (worker, invitation) = (fleet.identity("w").await, fleet.invitation().await);
    let viewer = fleet.token("v", &["--role", "view,submit,approve"]).await;
    for target in [&worker, &fleet.target(&invitation)] {
        let listed =
            OperatorClient::new(target.connect().await.unwrap()).list(v1::ListRequest::default()).await;
        assert_eq!(listed.unwrap_err().code(), Code::PermissionDenied);
    }
    for (token, code) in [(&viewer, Code::PermissionDenied), (&invitation, Code::Unauthenticated)] {
        let mut client = v1::worker_client::WorkerClient::new(fleet.target(token).connect().await.unwrap());
        assert_eq!(attend(&fleet.target(token), "x").await.err(), Some(code));
        assert_eq!(client.fetch_source(v1::FetchSourceRequest::default()).await.unwrap_err().code(), code);
        assert_eq!(client.spend(v1::SpendRequest::default()).await.unwrap_err().code(), code);
        assert_eq!(client.report(futures::stream::empty()).await.unwrap_err().code(), code);
    }
    assert_eq!(attend(&worker, "another").await.err(), Some(Code::PermissionDenied));

    let expired = fleet.admin(&["workers", "invite", "--expires", "1ms"]).await;
    for (token, name, refusal) in [
        (viewer.as_str(), "x", Some(Code::Unauthenticated)),
        ("token-of-w", "x", Some(Code::Unauthenticated)),
        (&invitation, "w", Some(Code::AlreadyExists)),
        (&invitation, "x", None),
        (&invitation, "x", None),
        (&invitation, "y", Some(Code::AlreadyExists)),
        (expired.split('.').next().unwrap(), "z", Some(Code::Unauthenticated)),
    ] {
        assert_eq!(fleet.join_as(token, name, "a-new-token").await.err(), refusal, "{token} {name}");
    }
}

#[tokio::test]
async fn a_worker_touches_only_the_jobs_that_it_holds_and_their_source() {
    let fleet = Fleet::start(json!({})).await;
    let repo = repo(command("true"), &[("private", "in history only")]);
    let earlier = repo.git(&["rev-parse", "HEAD"]);
    repo.commit(&[("private", "today's")]);
    let mut holder = attend(&fleet.identity("holder").await, "holder").await.unwrap();
    fleet.site.operator().await.submit(request(&repo)).await.unwrap();
    let job = in_time("a grant", holder.next_job()).await;
    let mut other = attend(&fleet.identity("other").await, "other").await.unwrap();

    let have = Objects { have: vec![earlier.clone()], have_history: vec![earlier] };
    let fetch = v1::FetchSourceRequest { lease: job.lease.clone(), want: Some(Want::Objects(have)) };
    let spend = v1::SpendRequest { lease: job.lease.clone(), ..Default::default() };
    assert_eq!(other.client.fetch_source(fetch.clone()).await.unwrap_err().code(), Code::Aborted);
    assert_eq!(other.client.spend(spend).await.unwrap_err().code(), Code::Aborted);
    assert_eq!(other.report(&job, &[("made", "made")]).await.unwrap_err().code(), Code::Aborted);

    let pack = holder.client.fetch_source(fetch).await.unwrap().into_inner();
    let scratch = Repo::new(&[]);
    scratch.write("got.pack", pack.map_ok(|chunk| chunk.data.to_vec()).try_concat().await.unwrap());
    let got = scratch.shell("git unpack-objects -q < got.pack && git cat-file --batch --batch-all-objects");
    assert_has(&got, "today's");
    assert_lacks(&got, "in history only");

    fleet.admin(&["workers", "revoke", "holder"]).await;
    assert_eq!(holder.report(&job, &[]).await.unwrap_err().code(), Code::Unauthenticated);
    assert_ne!(in_time("the job again", other.next_job()).await.lease, job.lease);
}

#[tokio::test]
async fn certs_issues_nothing_under_an_authority_that_is_not_its_own() {
    let (ours, theirs) = (site(), site());
    let [ours_ca, theirs_ca] =
        [certificates(&ours).await, certificates(&theirs).await].map(|tls| tls["ca"].clone());
    std::fs::copy(text(&theirs_ca), text(&ours_ca)).unwrap();
    let folder = Path::new(text(&ours_ca)).parent().unwrap().to_str().unwrap();
    ours.gantry(&["certs", "--dir", folder, "localhost"]).await.exits(30).says("empty folder");
}
