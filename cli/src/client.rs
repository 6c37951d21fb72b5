//! Reaches a coordinator: one that was named, the one in the state folder, or one started for this command.

use std::time::Duration;

use gantry_proto::v1::admin_client::AdminClient;
use gantry_proto::v1::operator_client::OperatorClient;
use gantry_proto::v1::{ListProviderPausesRequest, ProviderPause, ResumeProviderRequest};
use gantry_proto::{Connection, Target};

use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::home::{STANDING_SOCKET, TEMPORARY_SOCKET};
use crate::output::note;
use crate::stack::{LOCK_RETRY, LocalStack, Purpose, try_lock};
use crate::wait::Wait;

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
        let none =
            Exit::Unreachable.because("no coordinator is running; start `gantry up`, or set GANTRY_URL");
        Self::connect(vec![context.home.target(STANDING_SOCKET)]).await.or(Err(none))
    }

    pub async fn reconnect(&mut self) {
        match Self::connect(self.targets.clone()).await {
            Ok(client) => *self = Self { is_own: self.is_own, ..client },
            Err(failure) => tracing::debug!("cannot reconnect: {}", failure.message),
        }
    }

    pub fn admin(&self) -> AdminClient<Connection> {
        AdminClient::new(self.connection.clone())
    }

    pub async fn paused_accounts(&self) -> Result<Vec<ProviderPause>> {
        Ok(self.admin().list_provider_pauses(ListProviderPausesRequest {}).await?.into_inner().pauses)
    }

    /// Resumes the paused accounts of one provider, or of all, and returns them.
    pub async fn resume_accounts(&self, provider: Option<String>) -> Result<Vec<ProviderPause>> {
        let request = ResumeProviderRequest { provider: provider.unwrap_or_default() };
        Ok(self.admin().resume_provider(request).await?.into_inner().pauses)
    }
}

/// A duration as the API takes it.
pub fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

/// For calls that need no worker.
pub async fn ask<T>(context: &Context, calls: impl AsyncFnOnce(&mut Client) -> Result<T>) -> Result<T> {
    with_client(context, Purpose::Answer, Wait::default(), calls).await
}

/// Gives up if `wait` runs out while another command has the state folder.
pub async fn with_client<T>(
    context: &Context,
    purpose: Purpose,
    wait: Wait,
    work: impl AsyncFnOnce(&mut Client) -> Result<T>,
) -> Result<T> {
    let mut waiting = false;
    let mut stack = loop {
        match wait.limit("the coordinator answered", Client::standing(context)).await? {
            Ok(mut client) => return work(&mut client).await,
            Err(failure) if !context.targets.is_empty() => return Err(failure),
            Err(_) => {}
        }
        if let Some(lock) = try_lock(&context.home)? {
            break wait.limit("Gantry had started", LocalStack::start(context, purpose, lock)).await??;
        }
        if let Ok(mut client) = Client::connect(vec![context.home.target(TEMPORARY_SOCKET)]).await {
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
    let target = stack.target.clone();
    let with_own = async {
        let mut client = Client { is_own: true, ..Client::connect(vec![target]).await? };
        if purpose == Purpose::Work {
            // Whoever starts work by hand may just have paid the bill, and a try costs nothing.
            client.resume_accounts(None).await?;
        }
        work(&mut client).await
    };
    let result = tokio::select! {
        result = with_own => result,
        Err(failure) = stack.ended() => Err(failure),
    };
    stack.stop().await;
    result
}
