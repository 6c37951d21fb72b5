use gantry_proto::v1::{Agent, Allowance, ModelGrant, Provider};
use gantry_testkit::model::{KEY, Model, Reply};
use tempfile::NamedTempFile;

use super::*;
use crate::{
    docker::User,
    gateway::{ProviderSettings, Providers},
    job::files::save_conversation,
    sandbox::ContainerKind,
};

async fn bench_for(model: &Model) -> Bench {
    let key = NamedTempFile::new().unwrap();
    std::fs::write(&key, KEY).unwrap();
    let at = |path| ProviderSettings {
        base_url: Some(format!("{}{path}", model.url())),
        key_file: Some(key.path().into()),
        key_env: None,
    };
    Bench::new(Settings {
        providers: Providers { anthropic: at(""), openai: at("/v1") },
        ..Settings::default()
    })
    .await
}

fn turn(bench: &Bench, vendor: &str, image: &str, resume_session: &str, tokens: u64) -> Job {
    let provider = if vendor == "claude" { Provider::Anthropic } else { Provider::Openai };
    let allowance = Some(Allowance { tokens, ..Default::default() });
    let mut job = Job {
        work: Some(Work::Agent(Agent {
            vendor: vendor.into(),
            resume_session: resume_session.into(),
            ..Default::default()
        })),
        grant: Some(ModelGrant { provider: provider.into(), allowance, ..Default::default() }),
        task: "Do it.".into(),
        ..bench.job("")
    };
    environment(&mut job).image = image.into();
    job
}

#[tokio::test]
async fn an_agent_takes_a_turn_in_any_image_and_resumes_in_a_new_container() {
    let model = Model::turns(&[
        ("env > /tmp/env; echo first > a", "Begun."),
        ("ls /tmp/env || echo second > a", "Done."),
    ])
    .await;
    let bench = bench_for(&model).await;
    let converse = async |(vendor, image)| {
        let first = bench.resume(&turn(&bench, vendor, image, "", 10_000), Vec::new()).await;
        assert_eq!(first.ends("exit 0").changes, ["File a first\n"]);
        assert_eq!((&*first.result.reply, first.result.usage.unwrap().requests), ("Begun.", 2));
        let second = bench
            .resume(&turn(&bench, vendor, image, &first.result.session, 10_000), first.conversation)
            .await;
        assert_eq!(second.ends("exit 0").changes, ["File a second\n"]);
        assert_eq!(second.result.reply, "Done.");
    };
    futures::future::join_all([("claude", "gantry/agent"), ("codex", TOOLCHAINS)].map(converse)).await;
    assert!(model.requests().iter().all(|request| request.key == KEY));
    bench.close().await;
}

#[tokio::test]
async fn an_agent_that_loops_is_stopped_at_its_cap_with_its_work_kept() {
    let model = Model::start(|_| Reply::shell("echo again > a")).await;
    let bench = bench_for(&model).await;
    let outcome = bench.resume(&turn(&bench, "claude", "gantry/agent", "", 200), Vec::new()).await;
    assert_eq!(outcome.ends("Tokens").changes, ["File a again\n"]);
    assert!(
        model.requests().len() == 2 && !outcome.conversation.is_empty() && !outcome.result.session.is_empty()
    );
    bench.close().await;
}

#[tokio::test]
async fn a_file_in_the_place_of_a_conversation_is_not_saved() {
    let (bench, checkout) = (Bench::new(Settings::default()).await, TempDir::new().unwrap());
    let (runner, factory) = (&bench.runner, &bench.runner.factory);
    let image = runner.images.get(BUSYBOX, drop).await.unwrap();
    let etc = factory.etc(&image, &User::choose(&image, false)).await.unwrap();
    let role = ContainerKind::Job { checkout: checkout.path(), agents: None, prepared: false };
    let mut sandbox = factory.start(&image, etc, role).await.unwrap();
    sandbox.put_file("/tmp/file", 0o600, b"said").await.unwrap();
    for (folder, is_saved) in [("/tmp", true), ("/tmp/file", false)] {
        let saved = save_conversation(&mut sandbox, folder, runner.spool()).await.unwrap();
        assert_eq!(saved.is_some(), is_saved, "{folder}");
    }
    drop(sandbox);
    bench.close().await;
}

#[tokio::test]
async fn a_command_with_a_grant_can_move_much_through_many_connections() {
    let model = Model::start(|request| Reply::text(request.prompt.clone())).await;
    let bench = bench_for(&model).await;
    let script = r#"
        printf '{"model":"m","max_tokens":9,"messages":[{"role":"user","content":"%s"}]}' $(seq -s , 150000) > /tmp/ask
        for i in $(seq 8); do
            curl -s -H 'Expect:' -d @/tmp/ask $ANTHROPIC_BASE_URL/v1/messages | grep -o '"1,2,[0-9,]*"' | wc -c &
        done; wait"#;
    let job = Job { work: bench.job(script).work, ..turn(&bench, "claude", TOOLCHAINS, "", 10_000) };
    let outcome = bench.resume(&job, Vec::new()).await;
    assert_eq!(outcome.ends("exit 0").output(), ["938897"; 8].join("\n"));
    bench.close().await;
}
