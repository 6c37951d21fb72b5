//! `gantry shadow`.

mod report;

use std::path::PathBuf;

use gantry_proto::Connection;
use gantry_proto::v1::shadow_client::ShadowClient;
use gantry_proto::v1::{
    Grade, GradeRequest, ItemRequest, Pair, ShadowRun, ShadowRunRequest, StartShadowRequest, Until,
};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};

use crate::client::{Client, with_client};
use crate::config::{Context, read_text, repository_name};
use crate::failure::{Exit, Result};
use crate::follow::{interruption, watch};
use crate::output::{self, Width, enum_name, headline};
use crate::stack::Purpose;
use crate::wait::Wait;

#[derive(clap::Subcommand)]
pub enum Shadow {
    /// Try a lane on closed tickets or past commits. Nothing is pushed or posted
    #[command(
        after_help = "Examples:\n  gantry shadow run --repo acme/shop --lane fix --ticket 41\n  gantry shadow run --latest-commits --limit 20"
    )]
    Run(Box<RunArgs>),
    /// Report a run's yield and cost, or compare two runs on the tickets that both tried
    #[command(after_help = "Example:\n  gantry shadow report RUN OTHER_RUN")]
    Report {
        #[arg(required = true, num_args = 1..=2, value_name = "RUN")]
        runs: Vec<String>,
    },
    /// Grade each attempt beside the human fix, without being told which is which
    #[command(after_help = "Example:\n  gantry shadow grade RUN")]
    Grade { run: String },
}

#[derive(clap::Args)]
#[group(skip)]
pub struct RunArgs {
    /// The repository [default: the one that you are in]
    #[arg(long, value_name = "NAME_PATH_OR_URL")]
    repo: Option<String>,
    /// The lane; needed when there are several
    #[arg(long)]
    lane: Option<String>,
    /// A lanes file to use in place of the repository's
    #[arg(long, value_name = "FILE")]
    lanes: Option<PathBuf>,
    /// A closed issue [default: those that the lane's search finds]
    #[arg(long = "ticket", value_name = "NUMBER")]
    tickets: Vec<u64>,
    /// A commit of the default branch, by its id, whose message is the ticket
    #[arg(long = "commit", value_name = "ID")]
    commits: Vec<String>,
    /// Take the default branch's latest commits, as is the default on plain git
    #[arg(long)]
    latest_commits: bool,
    /// The most tickets or commits to look for
    #[arg(long, default_value_t = 20)]
    limit: u32,
    /// How far back to search for closed tickets
    #[arg(long, default_value_t = 90)]
    days: u32,
    /// Start the attempts, and do not wait for them
    #[arg(long)]
    detach: bool,
}

pub async fn execute(context: Context, command: Shadow) -> Result<Exit> {
    let purpose = if matches!(command, Shadow::Run(_)) { Purpose::Work } else { Purpose::Answer };
    with_client(&context, purpose, Wait::default(), async |client| {
        let ids = match command {
            Shadow::Run(run) => vec![start(client, *run).await?],
            Shadow::Report { runs } => runs,
            Shadow::Grade { run } => grade(service(client), &run).await.map(|()| vec![run])?,
        };
        let mut runs = Vec::new();
        for id in ids {
            runs.push(service(client).get(ShadowRunRequest { id }).await?.into_inner());
        }
        report::print(runs, context.format);
        Ok(Exit::Success)
    })
    .await
}

fn service(client: &Client) -> ShadowClient<Connection> {
    ShadowClient::new(client.connection.clone())
}

async fn start(client: &mut Client, run: RunArgs) -> Result<String> {
    let RunArgs { repo, lane, lanes, tickets, commits, latest_commits, limit, days, detach } = run;
    let request = StartShadowRequest {
        repository: repository_name(repo.as_deref())?,
        lane: lane.unwrap_or_default(),
        lanes_yaml: lanes.as_deref().map(read_text).transpose()?.unwrap_or_default(),
        tickets,
        commits,
        latest_commits,
        limit,
        days,
    };
    let ShadowRun { id, attempts, .. } = service(client).start(request).await?.into_inner();
    let interrupted = interruption()?;
    output::note(format!("shadow run {id}"));
    if detach && !client.is_own {
        return Ok(id);
    }
    let attempts_done = async {
        for (attempt, number) in attempts.iter().zip(1..) {
            watch(client, &attempt.item, Until::Done, drop).await?;
            let title = headline(&attempt.title, Width::Summary);
            output::note(format!("  {number} of {} tried: {title}", attempts.len()));
        }
        Ok(())
    };
    tokio::select! {
        followed = attempts_done => return followed.map(|()| id),
        () = interrupted => {}
    }
    let mut what = "the attempts go on";
    // Attempts that were left open would start up unasked in the middle of the next command.
    if client.is_own {
        what = "the unfinished attempts are cancelled";
        for attempt in attempts.into_iter().rev() {
            client.operator.cancel(ItemRequest { id: attempt.item }).await?;
        }
    }
    Err(Exit::Interrupted.because(format!("{what}; `gantry shadow report {id}` shows the run")))
}

async fn grade(mut service: ShadowClient<Connection>, run: &str) -> Result<()> {
    let mut answers = BufReader::new(tokio::io::stdin()).lines();
    loop {
        let pair = match service.next_pair(ShadowRunRequest { id: run.into() }).await {
            Err(status) if status.code() == tonic::Code::NotFound => return Ok(()),
            pair => pair?.into_inner(),
        };
        let Pair { id, ticket, patch_a, patch_b, .. } = pair;
        output::note(format!("\n== Ticket\n{}\n", ticket.trim_end()));
        output::note(format!("== Patch A\n{patch_a}\n== Patch B\n{patch_b}"));
        let Some(a) = ask(&mut answers, "A").await? else { return Ok(()) };
        let Some(b) = ask(&mut answers, "B").await? else { return Ok(()) };
        service.grade(GradeRequest { run: run.into(), pair: id, a: a.into(), b: b.into() }).await?;
    }
}

/// `None` at the end of input. Grades given so far are kept.
async fn ask(answers: &mut Lines<BufReader<Stdin>>, patch: &str) -> Result<Option<Grade>> {
    let grades = || (1..).map_while(|number| Grade::try_from(number).ok());
    let name = |grade: Grade| enum_name(grade.as_str_name()).replace('_', "-");
    loop {
        let choices: Vec<_> = grades().map(|grade| format!("{} {}", grade as i32, name(grade))).collect();
        output::note(format!("Patch {patch} is: {}?", choices.join(", ")));
        let Some(answer) = answers.next_line().await? else { return Ok(None) };
        let answer = answer.trim();
        if let Some(grade) = grades().find(|it| answer == name(*it) || answer == (*it as i32).to_string()) {
            return Ok(Some(grade));
        }
    }
}
