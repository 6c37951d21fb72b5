//! `gantry workers`.

use std::time::Duration;

use gantry_proto::v1::change_worker_request::Change;
use gantry_proto::v1::{ChangeWorkerRequest, InviteRequest, ListWorkersRequest, WorkerStatus};
use serde_json::json;

use crate::client::{Client, millis};
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::join::JoinToken;
use crate::output::{self, Format, Width, headline};
use crate::view;

#[derive(clap::Subcommand)]
pub enum Workers {
    /// List the workers, and why any takes no jobs
    #[command(after_help = "Example:\n  gantry workers ls")]
    Ls,
    /// Print a token with which a new machine can join
    #[command(after_help = "Example:\n  gantry workers invite > join-token\n  \
        gantry worker --url https://gantry.example.com:7420 --join join-token   # on the new machine")]
    Invite {
        /// How long it may be used
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
        expires: Duration,
        /// How many machines may join with it
        #[arg(long, default_value_t = 1)]
        uses: u32,
    },
    /// Let a worker finish its jobs, and give it no more
    #[command(after_help = "Example:\n  gantry workers drain NAME")]
    Drain { name: String },
    /// End a worker's drain or quarantine
    #[command(after_help = "Example:\n  gantry workers resume NAME")]
    Resume { name: String },
    /// Make a worker's identity stop working, and queue its jobs again
    #[command(after_help = "Example:\n  gantry workers revoke NAME")]
    Revoke { name: String },
}

pub async fn execute(context: Context, command: Workers) -> Result<Exit> {
    let mut admin = Client::standing(&context).await?.admin();
    let (name, change, done) = match command {
        Workers::Drain { name } => (name, Change::Drain, "drained"),
        Workers::Resume { name } => (name, Change::Resume, "resumed"),
        Workers::Revoke { name } => (name, Change::Revoke, "revoked"),
        Workers::Ls => {
            print(admin.list_workers(ListWorkersRequest {}).await?.into_inner().workers, context.format);
            return Ok(Exit::Success);
        }
        Workers::Invite { expires, uses } => {
            let made =
                admin.invite(InviteRequest { expires_in_ms: millis(expires), uses }).await?.into_inner();
            let invitation = JoinToken { secret: made.secret, authority: Some(made.authority) };
            view::new_token(&made.token.unwrap_or_default(), &invitation.encode(), context.format);
            return Ok(Exit::Success);
        }
    };
    admin.change_worker(ChangeWorkerRequest { name: name.clone(), change: change.into() }).await?;
    view::change_made(&name, done, context.format);
    Ok(Exit::Success)
}

fn print(workers: Vec<WorkerStatus>, format: Format) {
    if format == Format::Json {
        let document = |it: WorkerStatus| {
            json!({
                "name": it.name, "state": it.state, "reason": Some(it.reason).filter(|why| !why.is_empty()),
                "offers": it.offers, "slots": it.slots, "running": it.running, "last_seen": it.last_seen,
            })
        };
        return output::json(&workers.into_iter().map(document).collect());
    }
    let row = |it: WorkerStatus| {
        let (offers, reason) =
            (headline(&it.offers.join(", "), Width::Cell), headline(&it.reason, Width::Line));
        [it.name, it.state, format!("{}/{}", it.running, it.slots), it.last_seen, offers, reason]
    };
    output::table(["NAME", "STATE", "JOBS", "LAST SEEN", "OFFERS", "REASON"], workers.into_iter().map(row));
}
