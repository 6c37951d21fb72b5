//! A worker that speaks the real protocol and runs nothing, for leases and for load.

use std::time::Duration;

use gantry_proto::v1::report_part::Part;
use gantry_proto::v1::worker_client::WorkerClient;
use gantry_proto::v1::{self, coordinator_message, worker_message::Message};
use gantry_proto::{Connection, PROTOCOL, Target};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

pub struct SimulatedWorker {
    pub client: WorkerClient<Connection>,
    outgoing: mpsc::UnboundedSender<v1::WorkerMessage>,
    incoming: Streaming<v1::CoordinatorMessage>,
}

fn renewal(job: &v1::Job) -> Message {
    Message::Renew(v1::Renew { leases: job.lease.clone().into_iter().collect() })
}

impl SimulatedWorker {
    pub fn hello(name: &str) -> v1::Hello {
        let providers = vec![v1::Provider::Anthropic.into()];
        v1::Hello {
            worker: name.into(),
            min_protocol: *PROTOCOL.start(),
            max_protocol: *PROTOCOL.end(),
            slots: 1,
            providers,
            ..Default::default()
        }
    }

    /// Joins with one credit. It renews nothing unless it is told to.
    pub async fn join(target: &Target, hello: v1::Hello) -> Result<Self, Status> {
        Self::join_without_credit(target, hello).await.inspect(Self::credit)
    }

    pub async fn join_without_credit(target: &Target, hello: v1::Hello) -> Result<Self, Status> {
        let mut client = WorkerClient::new(
            target.connect().await.map_err(|error| Status::unavailable(error.to_string()))?,
        );
        let (outgoing, queued) = mpsc::unbounded_channel();
        outgoing.send(v1::WorkerMessage { message: Some(Message::Hello(hello)) }).unwrap();
        let incoming = client.attend(UnboundedReceiverStream::new(queued)).await?.into_inner();
        Ok(Self { client, outgoing, incoming })
    }

    fn send(&self, message: Message) {
        // A stream that has ended says why when it is next read.
        let _ = self.outgoing.send(v1::WorkerMessage { message: Some(message) });
    }

    pub fn credit(&self) {
        self.send(Message::Credit(v1::Credit { jobs: 1 }));
    }

    pub fn renew(&self, job: &v1::Job) {
        self.send(renewal(job));
    }

    /// Renews the job's lease until the result is dropped.
    pub fn keep_renewing(&self, job: &v1::Job) -> AbortOnDropHandle<()> {
        let (outgoing, renewal) = (self.outgoing.clone(), renewal(job));
        AbortOnDropHandle::new(tokio::spawn(async move {
            while outgoing.send(v1::WorkerMessage { message: Some(renewal.clone()) }).is_ok() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }))
    }

    pub fn say(&self, job: &v1::Job, text: &str) {
        self.send(Message::Progress(v1::Progress { lease: job.lease.clone(), text: text.into() }));
    }

    pub async fn next(&mut self) -> coordinator_message::Message {
        self.incoming.message().await.unwrap().unwrap().message.unwrap()
    }

    /// The next job, unless the stream ends first.
    pub async fn try_next_job(&mut self) -> Result<v1::Job, Status> {
        loop {
            let order =
                self.incoming.message().await?.ok_or_else(|| Status::unavailable("the stream ended"))?;
            if let Some(coordinator_message::Message::Job(job)) = order.message {
                return Ok(job);
            }
        }
    }

    pub async fn next_job(&mut self) -> v1::Job {
        crate::in_time("a job", self.try_next_job()).await.unwrap()
    }

    /// Takes the next job, reports that it wrote `files`, and asks for another.
    pub async fn work(&mut self, files: &[(&str, &str)]) -> v1::Job {
        let job = self.next_job().await;
        self.finish(&job, files).await;
        job
    }

    pub async fn finish(&mut self, job: &v1::Job, files: &[(&str, &str)]) {
        self.report(job, files).await.unwrap();
        self.credit();
    }

    /// Reports a clean exit that wrote `files`.
    pub async fn report(&mut self, job: &v1::Job, files: &[(&str, &str)]) -> Result<(), Status> {
        self.end(job, v1::job_result::End::ExitCode(0), files).await
    }

    pub async fn end(
        &mut self,
        job: &v1::Job,
        end: v1::job_result::End,
        files: &[(&str, &str)],
    ) -> Result<(), Status> {
        let result = v1::JobResult { lease: job.lease.clone(), end: Some(end), ..Default::default() };
        self.report_in_full(result, Vec::new(), files).await
    }

    /// `more` holds any conversation and transcript.
    pub async fn report_in_full(
        &mut self,
        result: v1::JobResult,
        more: Vec<Part>,
        files: &[(&str, &str)],
    ) -> Result<(), Status> {
        let mut parts = [vec![Part::Result(result)], more].concat();
        for &(path, content) in files {
            let change = v1::Change {
                path: path.to_owned().into(),
                kind: v1::change::Kind::File.into(),
                size: content.len() as u64,
            };
            parts.extend([Part::Change(change), Part::Content(content.to_owned().into())]);
        }
        parts.push(Part::End(true));
        self.client
            .report(tokio_stream::iter(parts.into_iter().map(|part| v1::ReportPart { part: Some(part) })))
            .await
            .map(drop)
    }
}
