//! The checker. It shares no code with the coordinator, and holds what that says against git, Docker and the disks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use gantry_proto::Connection;
use gantry_proto::v1::operator_client::OperatorClient;
use gantry_proto::v1::{self, State, watch_response::Update};
use tokio::time::{Instant, sleep};

use super::hosts::{Hosts, WORKERS};
use super::troubles::Troubles;
use crate::{Repo, eventually};

/// Longer than any one retry's pause.
const STALL: Duration = Duration::from_secs(180);

pub type Operator = OperatorClient<Connection>;
pub type Items = BTreeMap<String, v1::Item>;

/// `acknowledged` holds each ticket's item, by the ticket's number.
pub async fn audit(hosts: &Hosts, troubles: &Troubles, acknowledged: &[String]) -> Vec<String> {
    let target = &hosts.targets()[0];
    let mut operator =
        OperatorClient::new(eventually("a coordinator", async || target.connect().await.ok()).await);
    let items = once_settled(&mut operator, &troubles.items()).await;
    let (mut found, mut branches, mut repeats) = (Vec::new(), BTreeSet::new(), 0);
    for (ticket, id) in acknowledged.iter().enumerate() {
        let Some(item) = items.get(id) else {
            found.push(format!("lost: ticket {ticket}, acknowledged as {id}"));
            continue;
        };
        let starts = eventually("a log", async || turn_starts(&mut operator, id).await.ok()).await;
        repeats += starts.len().saturating_sub(1);
        let is_bad = matches!(ticket % 10, 3 | 7);
        let fault = match item.state() {
            State::Proposed => {
                fault_in(&hosts.repo, ticket, item, starts.last().copied().unwrap_or(u64::MAX))
            }
            State::Escalated if is_bad && item.turns > 0 => None,
            state => Some(format!("lost: it is {state:?} ({}{})", item.reason, item.waiting_for)),
        };
        found.extend(fault.map(|fault| format!("{fault} (ticket {ticket}, item {id})")));
        branches.insert(item.branch.clone());
    }
    let strangers = items
        .values()
        .filter(|item| !acknowledged.contains(&item.id) && !troubles.items().contains(&item.id));
    found.extend(strangers.map(|item| format!("twice: {} is a second item for {}", item.id, item.title)));
    let published = hosts.repo.proposals();
    let unclaimed = published.iter().filter(|branch| !branches.contains(*branch));
    found.extend(unclaimed.map(|branch| format!("twice or ungated: no item owns the branch {branch}")));
    eprintln!("{} branches published, {repeats} turns run again", published.len());
    found.extend(troubles.audit(hosts, &mut operator, &items).await);
    if !found.is_empty() {
        hosts.print_logs();
    }

    hosts.stop();
    found.extend(hosts.site.containers().iter().map(|id| format!("left behind: the container {id}")));
    for worker in WORKERS {
        let folders = std::fs::read_dir(hosts.folder(worker).join("worker/scratch")).unwrap();
        found.extend(folders.map(|folder| format!("left behind: {}", folder.unwrap().path().display())));
    }
    found
}

fn fault_in(repo: &Repo, ticket: usize, item: &v1::Item, last_start: u64) -> Option<String> {
    let (file, changes) = (format!("out/ticket-{ticket}"), repo.changes(&item.branch));
    let pushes = repo.git(&["reflog", "--format=%H %T", &item.branch]);
    Some(if changes.contains(&"A out/stale".into()) {
        "stale: a late worker's result was published".into()
    } else if changes != [format!("A {file}")] {
        format!("ungated: it published {changes:?}")
    } else if repo.show(&item.branch, &file).parse::<u64>().unwrap() + 1 < last_start {
        "stale: the result is older than the last turn".into()
    } else if pushes.lines().count() != 1 {
        format!("twice: the branch was pushed as {pushes}")
    } else if pushes != format!("{} {}", item.commit, item.tree)
        || item.checks.iter().all(|it| it.status != "pass")
    {
        format!("ungated: {pushes} is not what was judged and checked")
    } else {
        return None;
    })
}

/// Every item, once none but the `troubled` is under way, or none has moved for a long time.
pub async fn once_settled(operator: &mut Operator, troubled: &BTreeSet<&String>) -> Items {
    let (mut fewest, mut since) = (usize::MAX, Instant::now());
    loop {
        let items = eventually("the items", async || list(operator).await.ok()).await;
        let open = items
            .values()
            .filter(|item| {
                matches!(item.state(), State::Ready | State::Running) && !troubled.contains(&item.id)
            })
            .count();
        if open < fewest {
            (fewest, since) = (open, Instant::now());
        }
        if open == 0 || since.elapsed() > STALL {
            return items;
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn list(operator: &mut Operator) -> tonic::Result<Items> {
    let (mut items, mut request) =
        (BTreeMap::new(), v1::ListRequest { page_size: 500, ..Default::default() });
    loop {
        let page = operator.list(request.clone()).await?.into_inner();
        items.extend(page.items.into_iter().map(|item| (item.id.clone(), item)));
        if page.next_page_token.is_empty() {
            return Ok(items);
        }
        request.page_token = page.next_page_token;
    }
}

/// In seconds since 1970.
async fn turn_starts(operator: &mut Operator, id: &str) -> tonic::Result<Vec<u64>> {
    let request = v1::WatchRequest { id: id.into(), skip: 0, until: v1::Until::Now.into() };
    let (mut log, mut starts) = (operator.watch(request).await?.into_inner(), Vec::new());
    while let Some(next) = log.message().await? {
        if let Some(Update::Entry(entry)) = next.update
            && entry.r#type == "turn_start"
        {
            let time = humantime::parse_rfc3339(&entry.timestamp).unwrap();
            starts.push(time.duration_since(UNIX_EPOCH).unwrap().as_secs());
        }
    }
    Ok(starts)
}
