//! `gantry land`.

use gantry_proto::v1::landing_client::LandingClient;
use gantry_proto::v1::{ApproveRequest, LandingPlan, PlanRequest};
use serde_json::json;

use crate::client::with_client;
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::follow::{Start, follow};
use crate::output::{self, COMMIT_WIDTH, Format, Width, headline};
use crate::stack::Purpose;
use crate::view;
use crate::wait::Wait;

#[derive(clap::Subcommand)]
pub enum Land {
    /// Propose a batch from a repository's green proposals
    #[command(after_help = "Example:\n  gantry land plan acme/shop 41 43")]
    Plan {
        #[arg(value_name = "OWNER/REPO")]
        repository: String,
        /// Only these pull requests
        #[arg(value_name = "NUMBER")]
        pull_requests: Vec<u64>,
    },
    /// Approve exactly the heads of a plan, and land them
    #[command(after_help = "Example:\n  gantry land approve PLAN")]
    Approve {
        plan: String,
        /// Start the train, and do not follow it
        #[arg(long)]
        detach: bool,
    },
}

pub async fn execute(context: Context, command: Land) -> Result<Exit> {
    let purpose = if matches!(command, Land::Plan { .. }) { Purpose::Answer } else { Purpose::Work };
    with_client(&context, purpose, Wait::default(), async |client| {
        let mut landing = LandingClient::new(client.connection.clone());
        match command {
            Land::Plan { repository, pull_requests } => {
                let plan = landing.plan(PlanRequest { repository, pull_requests }).await?;
                print(plan.get_ref(), context.format);
            }
            Land::Approve { plan, detach } => {
                let train = landing.approve(ApproveRequest { plan }).await?.into_inner();
                if !detach || client.is_own {
                    return follow(client, train, Start::Submitted, Wait::default(), context.format).await;
                }
                view::item(&train, context.format);
            }
        }
        Ok(Exit::Success)
    })
    .await
}

fn print(plan: &LandingPlan, format: Format) {
    let id = Some(&plan.id).filter(|id| !id.is_empty());
    if format == Format::Json {
        let batch = plan.batch.iter().map(|pull| json!({ "pull_request": pull.pull_request, "head": pull.head, "title": pull.title, "held": pull.held }));
        let batch: Vec<_> = batch.collect();
        return output::json(&json!({ "id": id, "batch": batch, "left_out": plan.left_out }));
    }
    const NUMBER_WIDTH: usize = "#12345".len();
    for pull in &plan.batch {
        let (number, title) = (format!("#{}", pull.pull_request), headline(&pull.title, Width::Summary));
        output::line(format!("{number:NUMBER_WIDTH$} {:.COMMIT_WIDTH$}  {title}", pull.head));
        pull.held.iter().for_each(|why| output::line(format!("{:NUMBER_WIDTH$} held: {why}", "")));
    }
    plan.left_out.iter().for_each(|why| output::line(format!("left out {why}")));
    let to_land = id.map(|id| format!("\nTo land exactly these heads: gantry land approve {id}"));
    output::line(to_land.as_deref().unwrap_or("There is nothing to land."));
}
