//! What a recording and its replay agree on. Each item is known by the file that its ticket asks for.

use gantry_proto::v1::report_part::Part;
use gantry_proto::v1::{self, job_result::End, operator_client::OperatorClient, submit_request};
use gantry_testkit::SimulatedWorker;

use super::*;

/// Stand for the forge's addresses: the configured one, and the one in its links.
pub const FORGE: &str = "@FORGE@";
pub const LINKS: &str = "@LINKS@";

pub const WORKER: &str = "w";
pub const PAUSED_LANE: &str = "paused";
pub const SESSION: &str = "a-recorded-session";
pub const CONVERSATION: &[u8] = b"What was said so far.\n";

/// Its ticket is closed while no coordinator runs, so its answers differ from the recorded ones.
pub const ABANDONED: &str = "abandoned";

pub fn title(name: &str) -> String {
    format!("Add src/{name}")
}

/// The name in a turn's ticket or guidance.
pub fn name_in(job: &v1::Job) -> String {
    let (_, rest) = job.task.split_once(&title("")).unwrap_or_else(|| panic!("no file in:\n{}", job.task));
    rest.chars().take_while(|c| c.is_ascii_lowercase() || *c == '-').collect()
}

pub fn named<'a>(items: &'a [Value], name: &str) -> &'a Value {
    items.iter().find(|item| item["title"] == title(name)).unwrap_or_else(|| panic!("no item adds {name}"))
}

/// Each placeholder, and what it stands for.
pub fn placeholders(forge: &TestForge) -> [(&'static str, String); 3] {
    let host = |url: &str| url.split('/').nth(2).unwrap().rsplit('@').next().unwrap().to_owned();
    [(REPOSITORY, forge.name().into()), (FORGE, host(forge.url())), (LINKS, host(&forge.direct_url()))]
}

/// A coordinator's machine. Leases are long, since played workers renew none.
pub fn machine(program: &str, redis: &Redis, forge: &TestForge) -> Site {
    let settings = json!({ "listen": "127.0.0.1:0", "lease": "1h", "max_open_proposals": 50 });
    let site = Site::new(program).env("GANTRY_REDIS_URL", redis.url()).env("GANTRY_TOKEN", ADMIN);
    site.config(enrolled(forge, settings))
}

pub async fn start(site: Site, redis: Redis) -> Fleet {
    let coordinator = site.start(&["coordinator"]).await;
    Fleet { url: coordinator.address().await, coordinator, site, redis, ca: String::new() }
}

pub async fn ask(site: &Site, args: &[&str]) -> Value {
    site.gantry(&[args, &["--format", "json"]].concat()).await.exits(0).json()
}

/// Joins with no credit, and with room for all that a recording leaves leased.
pub async fn join(fleet: &Fleet, running: Vec<v1::Lease>) -> SimulatedWorker {
    let hello = v1::Hello { slots: 16, running, ..SimulatedWorker::hello(WORKER) };
    SimulatedWorker::join_without_credit(&fleet.target(&format!("token-of-{WORKER}")), hello).await.unwrap()
}

/// Reports a turn that wrote the file `name`, spent a little, and saved its conversation.
pub async fn end_turn(worker: &mut SimulatedWorker, lease: Option<v1::Lease>, name: &str, end: End) {
    let usage = v1::Usage {
        input_tokens: 900,
        output_tokens: 70,
        requests: 2,
        cost_micros: 4200,
        ..Default::default()
    };
    let result = v1::JobResult {
        lease,
        end: Some(end),
        reply: format!("Wrote {name}."),
        session: SESSION.into(),
        usage: Some(usage),
        model: "a-made-up-model".into(),
        wall_ms: 1500,
        ..Default::default()
    };
    let saved =
        vec![Part::Conversation(CONVERSATION.into()), Part::Transcript(format!("Writing {name}.\n").into())];
    worker.report_in_full(result, saved, &[(&format!("src/{name}"), "by the agent\n")]).await.unwrap();
}

/// Does what a turn asks, and passes any other job.
pub async fn play(worker: &mut SimulatedWorker, job: &v1::Job) {
    match job.role.as_str() {
        "turn" => end_turn(worker, job.lease.clone(), &name_in(job), End::ExitCode(0)).await,
        _ => worker.report(job, &[]).await.unwrap(),
    }
}

/// Submits the one request that has an idempotency key, and returns its item's id.
pub async fn submit_keyed(operator: &Target, repository: &str) -> String {
    let ticket = submit_request::Text { title: title("keyed"), ..Default::default() };
    let request = v1::SubmitRequest {
        idempotency_key: "build-7".into(),
        repository: repository.into(),
        lane: "fix".into(),
        ticket: Some(submit_request::Ticket::Text(ticket)),
        ..Default::default()
    };
    OperatorClient::new(operator.connect().await.unwrap()).submit(request).await.unwrap().into_inner().id
}
