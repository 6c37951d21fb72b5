//! Containers that serve one job on its loopback.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use gantry_proto::v1::{FaultKind, Service};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{CANNOT_EXECUTE, Runner, output::Capped, shell};
use crate::{
    docker::{EtcVolume, Image},
    fault::Failure,
    sandbox::{
        ContainerKind, Sandbox,
        frame::{BESIDE, Kind, MAIN, Step},
    },
    threads::spawn,
};

const MAX_START: Duration = Duration::from_secs(120);
const MAX_READY_PAUSE: Duration = Duration::from_millis(100);

/// Dropping it ends the service.
pub struct Running(AbortOnDropHandle<Failure>);

impl Running {
    /// Returns once the service is ready.
    pub async fn start(
        runner: &Runner,
        service: &Service,
        image: Arc<Image>,
        beside: &str,
        etc: Arc<EtcVolume>,
    ) -> Result<Self, Failure> {
        let config = image.config.clone();
        let command =
            if service.argv.is_empty() { config.cmd.unwrap_or_default() } else { service.argv.clone() };
        let step = Step {
            argv: config.entrypoint.into_iter().flatten().chain(command).collect(),
            env: service.env.clone().into_iter().collect(),
            folder: config.working_dir.filter(|folder| !folder.is_empty()).unwrap_or_else(|| "/".into()),
            ..Step::default()
        };
        let sandbox = runner.factory.start(&image, etc, ContainerKind::Service { beside }).await?;
        let mut server = Server { name: service.name.clone(), sandbox, output: Capped::default() };
        if step.argv.is_empty() {
            return Err(server.failure("has no command; give it one"));
        }
        server.sandbox.run(MAIN, &step)?;
        if !service.ready.is_empty() {
            let ready = Step { argv: shell(&service.ready), ..step };
            let waited = timeout(MAX_START, server.until_ready(&ready)).await;
            let late = format!("was not ready within {} seconds", MAX_START.as_secs());
            waited.map_err(|_| server.failure(&late))??;
        }
        Ok(Self(spawn(async move {
            loop {
                if let Err(failure) = server.next_readiness().await {
                    return failure;
                }
            }
        })))
    }

    /// Why the service has ended, if it has.
    pub fn failure(self) -> Option<Failure> {
        self.0.now_or_never()?.ok()
    }
}

struct Server {
    name: String,
    sandbox: Sandbox,
    output: Capped,
}

impl Server {
    async fn until_ready(&mut self, ready: &Step) -> Result<(), Failure> {
        let started = Instant::now();
        loop {
            self.sandbox.run(BESIDE, ready)?;
            match self.next_readiness().await? {
                0 => return Ok(()),
                code if CANNOT_EXECUTE.contains(&code.into()) => {
                    return Err(self.failure("lacks a program that its `ready` command needs"));
                }
                // A quick service is asked often, and a slow one is left to start.
                _ => sleep(MAX_READY_PAUSE.min(started.elapsed() / 4)).await,
            }
        }
    }

    /// Keeps the output until a readiness command ends, and returns its exit code.
    async fn next_readiness(&mut self) -> Result<u8, Failure> {
        loop {
            let Some(frame) = self.sandbox.next().await? else {
                return Err(self.failure("lost its container"));
            };
            match (frame.kind, frame.number, &frame.data[..]) {
                (Kind::Stdout, _, piece) => self.output.push(piece),
                (Kind::Exited, BESIDE, [code, _]) => return Ok(*code),
                (Kind::Exited, _, [code, _]) => return Err(self.failure(&format!("exited with code {code}"))),
                (Kind::Unstarted, _, why) => {
                    return Err(self.failure(&format!("cannot start: {}", why.escape_ascii())));
                }
                _ => {}
            }
        }
    }

    fn failure(&self, what: &str) -> Failure {
        let detail = format!("the service `{}` {what}{}", self.name, self.output.ending());
        Failure::new(FaultKind::Service, detail)
    }
}
