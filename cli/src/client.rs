//! Reaches a coordinator: one that was named, the one in the state folder, or one started for this command.

use gantry_proto::v1::operator_client::OperatorClient;
use gantry_proto::{Connection, Target};

use crate::args::Wait;
use crate::config::Context;
use crate::failure::{Exit, Failure, Result};
use crate::home::{PASSING_SOCKET, STANDING_SOCKET};
use crate::output::note;
use crate::parts::{LOCK_RETRY, Parts, Purpose, try_lock};
use crate::providers;

/// A page of the largest items.
const MAX_REPLY_BYTES: usize = 64 << 20;

pub struct Client {
    pub operator: OperatorClient<Connection>,
    /// For the other services.
    pub connection: Connection,
    targets: Vec<Target>,
    /// Whether the coordinator stops when this command does.
    pub is_own: bool,
}

impl Client {
    /// The first of `targets` that answers.
    pub async fn connect(targets: Vec<Target>) -> Result<Self> {
        let mut failure = Exit::Unreachable.because("no coordinator is named; set GANTRY_URL");
        for target in &targets {
            match target.connect().await {
                Ok(connection) => {
                    let operator =
                        OperatorClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
                    return Ok(Self { operator, connection, targets, is_own: false });
                }
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }

    /// A coordinator that will outlive this command.
    pub async fn standing(context: &Context) -> Result<Self> {
        if !context.targets.is_empty() {
            return Self::connect(context.targets.clone()).await;
        }
        let none = |_: Failure| {
            Exit::Unreachable.because("no coordinator is running; start `gantry up`, or set GANTRY_URL")
        };
        Self::connect(vec![context.home.target(STANDING_SOCKET)]).await.map_err(none)
    }

    pub async fn reconnect(&mut self) {
        if let Ok(client) = Self::connect(self.targets.clone()).await {
            (self.operator, self.connection) = (client.operator, client.connection);
        }
    }
}

pub async fn with_client<T>(
    context: &Context,
    purpose: Purpose,
    work: impl AsyncFnOnce(&mut Client) -> Result<T>,
) -> Result<T> {
    with_client_by(context, purpose, Wait::default(), work).await
}

/// Gives up if `wait` runs out while another command has the state folder.
pub async fn with_client_by<T>(
    context: &Context,
    purpose: Purpose,
    wait: Wait,
    work: impl AsyncFnOnce(&mut Client) -> Result<T>,
) -> Result<T> {
    let mut waiting = false;
    let mut parts = loop {
        match wait.limit("the coordinator answered", Client::standing(context)).await? {
            Ok(mut client) => return work(&mut client).await,
            Err(failure) if !context.targets.is_empty() => return Err(failure),
            Err(_) => {}
        }
        if let Some(lock) = try_lock(&context.home)? {
            break wait.limit("Gantry had started", Parts::start(context, purpose, lock)).await??;
        }
        if let Ok(mut client) = Client::connect(vec![context.home.target(PASSING_SOCKET)]).await {
            if purpose == Purpose::Answer {
                return work(&mut client).await;
            }
            if !std::mem::replace(&mut waiting, true) {
                note("waiting for another gantry command to finish; `gantry up` runs many items at once");
            }
        }
        if tokio::time::timeout(LOCK_RETRY, wait.run_out()).await.is_ok() {
            return Err(Exit::TimedOut
                .because("another gantry command still has the state folder; end it, or use `gantry up`"));
        }
    };
    let target = parts.target.clone();
    let with_own = async {
        let mut client = Client { is_own: true, ..Client::connect(vec![target]).await? };
        if purpose == Purpose::Work {
            // Whoever starts work by hand may just have paid the bill, and a try costs nothing.
            providers::resume(&client, None).await?;
        }
        work(&mut client).await
    };
    let result = tokio::select! {
        result = with_own => result,
        Err(failure) = parts.ended() => Err(failure),
    };
    parts.stop().await;
    result
}
