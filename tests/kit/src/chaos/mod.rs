//! A fleet on separate hosts, broken in every way while it works, and a checker that then audits it.

mod audit;
mod hosts;
mod soak;
mod takeover;
mod troubles;

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use gantry_proto::Target;
use gantry_proto::v1::operator_client::OperatorClient;
use gantry_proto::v1::{self, submit_request};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{Repo, SimulatedWorker, in_time};
use hosts::{Fault, Hosts, Part};
pub use soak::soak;
pub use takeover::takeover;
use troubles::Troubles;

pub struct Plan {
    pub seed: u64,
    pub items: usize,
    /// Each round does every fault to every kind of part. With none, once to each kind but replicas and Sentinels.
    pub rounds: usize,
}

/// A ticket's number decides its fate. The turn also writes down when it began.
const TURN: &str = r#"began=$(date +%s); ticket=$(grep -o 'ticket-[0-9]*' /gantry/run/task.md | head -n 1)
sleep 1; mkdir out; echo $began > out/$ticket
case $ticket in *3) touch outside ;; *7) touch out/broken ;; esac"#;

/// Every tenth ticket's turn needs the provider.
const ASK: &str = r#"wget -qO /dev/null --post-data '{"model":"m"}' $ANTHROPIC_BASE_URL/v1/messages"#;

fn lane(script: &str, mut lane: Value) -> Value {
    lane["run"] = json!({ "image": "gantry/test-busybox", "command": { "argv": ["sh", "-ec", script] } });
    lane
}

fn lanes(lanes: Value) -> Repo {
    Repo::new(&[(Repo::LANES, &json!({ "version": 1, "lanes": lanes }).to_string())])
}

fn repository(lane: Value) -> Repo {
    lanes(json!({ "fix": lane }))
}

fn request(repository: &str, title: &str) -> v1::SubmitRequest {
    let text = submit_request::Text { title: title.into(), ..Default::default() };
    let ticket = Some(submit_request::Ticket::Text(text));
    v1::SubmitRequest { repository: repository.into(), lane: "fix".into(), ticket, ..Default::default() }
}

/// Returns what the checker found wrong.
pub async fn run(program: &Path, plan: Plan) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let rules = json!({ "attempts": 10, "pr": { "allowed_paths": ["out/**"] }, "checks": { "whole": "test ! -e out/broken" } });
    let mut asking = lane(&format!("{ASK}\n{TURN}"), rules.clone());
    asking["run"]["command"]["grant"] = json!({ "provider": "anthropic" });
    let hosts = Hosts::new(program, lanes(json!({ "fix": lane(TURN, rules), "ask": asking })).bare_clone());
    let (provider, is_down) = troubles::provider(hosts.own_address()).await;
    hosts.start(&provider).await;
    let troubles = Troubles::start(&hosts, plan.items * 27 / 100).await;

    let parts = [Part::Coordinator, Part::Worker, Part::Primary, Part::Replica, Part::Sentinel];
    let parts = &parts[..if plan.rounds == 0 { 3 } else { 5 }];
    let round =
        parts.iter().flat_map(|part| [Fault::Kill, Fault::Pause, Fault::CutOff].map(|fault| (*part, fault)));
    let mut faults = Vec::from_iter(round).repeat(plan.rounds.max(1));
    random.shuffle(&mut faults);

    let (mut submits, mut latecomers) = (Vec::new(), Vec::new());
    for (step, &(part, fault)) in faults.iter().enumerate() {
        let host = hosts.choose(part, random.usize(..6)).await;
        // Some end before a lease or a Sentinel's patience does, and some after.
        let [before, lasting] = [200..1200, 2000..6000].map(|ms| Duration::from_millis(random.u64(ms)));
        eprintln!("{:>3}/{}: {fault:?} {host} ({part:?}) for {lasting:.1?}", step + 1, faults.len());
        for ticket in (step..plan.items).step_by(faults.len()) {
            let delay = (before + lasting).mul_f64(random.f64().powi(2));
            let lane = if ticket % 10 == 5 { "ask" } else { "fix" }.into();
            let request = v1::SubmitRequest { lane, ..request(&hosts.remote(), &format!("ticket-{ticket}")) };
            submits.push((ticket, tokio::spawn(submit(hosts.targets(), request, delay))));
        }
        latecomers.push(tokio::spawn(timeout(Duration::from_secs(10), report_late(hosts.targets(), step))));
        sleep(before).await;
        hosts.suffer(&host, fault, lasting).await;
    }
    submits.sort_by_key(|(ticket, _)| *ticket);
    let ids = in_time("every submit", join_all(submits.into_iter().map(|(_, id)| id))).await;
    let late = join_all(latecomers).await;
    let late = late.into_iter().filter(|sent| matches!(sent, Ok(Ok(())))).count();
    eprintln!("{} items acknowledged, {late} late results sent, {} failovers", ids.len(), hosts.failovers());
    provider.wait_for(|_| true).await;
    is_down.store(false, Ordering::SeqCst);
    eprintln!("the provider is back, after refusing {} requests", provider.requests().len());
    audit::audit(&hosts, &troubles, &ids.into_iter().map(Result::unwrap).collect::<Vec<_>>()).await
}

/// Tries each coordinator in turn, with one key, until one acknowledges the ticket.
async fn submit(targets: Vec<Target>, mut request: v1::SubmitRequest, delay: Duration) -> String {
    sleep(delay).await;
    request.idempotency_key = format!("{:?}", request.ticket);
    for target in
        targets.iter().cycle().skip(request.idempotency_key.bytes().map(usize::from).sum::<usize>() % 2)
    {
        let call =
            async { Some(OperatorClient::new(target.connect().await.ok()?).submit(request.clone()).await) };
        match timeout(Duration::from_secs(5), call).await {
            Ok(Some(Ok(item))) => return item.into_inner().id,
            Ok(Some(Err(status))) if status.code() == tonic::Code::InvalidArgument => panic!("{status}"),
            _ => sleep(Duration::from_millis(300)).await,
        }
    }
    unreachable!("the coordinators are tried for ever")
}

/// A worker that takes a turn, loses it, and reports all the same: under its old lease, and with its old token for
/// the job that replaced it. Real workers stop when they are told to, so they seldom test the fence.
async fn report_late(targets: Vec<Target>, step: usize) {
    let (target, hello) = (&targets[step % 2], || SimulatedWorker::hello(&format!("late-{step}")));
    let mut job = loop {
        let taken = async { SimulatedWorker::join(target, hello()).await?.try_next_job().await };
        match taken.await {
            Ok(job) if job.keep_changes => break job,
            _ => sleep(Duration::from_millis(100)).await,
        }
    };
    let mut worker = loop {
        match SimulatedWorker::join_without_credit(target, hello()).await {
            Ok(worker) => break worker,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    };
    // Until the job has been taken away, its result is not late.
    let probe = v1::FetchSourceRequest { lease: job.lease.clone(), want: None };
    while !worker.client.fetch_source(probe.clone()).await.is_err_and(|it| it.code() == tonic::Code::Aborted)
    {
        sleep(Duration::from_millis(50)).await;
    }
    for _ in 0..2 {
        let _ = worker.report(&job, &[("out/stale", "stale")]).await;
        let lease = job.lease.as_mut().unwrap();
        let (item, number) = lease.job.split_once('.').unwrap();
        lease.job = format!("{item}.{}", number.parse::<u32>().unwrap() + 1);
    }
}
