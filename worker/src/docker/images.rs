//! Finds images by name, without asking the engine again until it tells of a change.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, UNIX_EPOCH},
};

use backon::Retryable;
use bollard::{
    Docker,
    errors::Error,
    models::ImageConfig,
    query_parameters::{CreateImageOptions, EventsOptions, InspectImageOptions},
};
use futures::{StreamExt, TryStreamExt};
use gantry_proto::v1::{FaultKind, ImagePin};
use tokio_util::task::AbortOnDropHandle;

use super::{filters, found, login};
use crate::{
    fault::Failure,
    threads::{lock, spawn},
};

/// Images that `make images` builds. The same names in a public registry may be anyone's.
const BUILT_HERE: &str = "gantry/";
const PULL_PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];

pub struct Image {
    pub id: String,
    /// Each is `name@digest`, for a registry that it came from.
    sources: Vec<String>,
    pub size: u64,
    pub config: ImageConfig,
}

impl Image {
    pub async fn inspect(docker: &Docker, name: &str) -> Result<Option<Self>, Error> {
        let image = found(docker.inspect_image(name, None::<InspectImageOptions>).await)?;
        Ok(image.map(|image| Self {
            id: image.id.unwrap_or_default(),
            sources: image.repo_digests.unwrap_or_default(),
            size: image.size.unwrap_or(0) as u64,
            config: image.config.unwrap_or_default(),
        }))
    }

    /// The id and digest that find this image again after the tag `name` has moved.
    pub fn pin(&self, name: &str) -> ImagePin {
        let source = format!("{}@", without_tag(name));
        let digest = self.sources.iter().find_map(|known| known.strip_prefix(&source));
        ImagePin { id: self.id.clone(), digest: digest.unwrap_or_default().into() }
    }
}

type Known = Arc<Mutex<HashMap<String, Arc<tokio::sync::OnceCell<Arc<Image>>>>>>;

pub struct Images {
    docker: Docker,
    known: Known,
    _watcher: AbortOnDropHandle<()>,
}

impl Images {
    pub fn new(docker: Docker) -> Self {
        let known = Known::default();
        let _watcher = spawn(forget_on_change(docker.clone(), known.clone(), timestamp()));
        Self { docker, known, _watcher }
    }

    /// The image, if the engine has it.
    pub async fn local(&self, name: &str) -> Result<Option<Arc<Image>>, Error> {
        let cell = lock(&self.known).entry(name.into()).or_default().clone();
        let inspect =
            async || Image::inspect(&self.docker, name).await.map_err(Some)?.map(Arc::new).ok_or(None);
        match cell.get_or_try_init(inspect).await {
            Ok(image) => Ok(Some(image.clone())),
            Err(error) => {
                lock(&self.known).remove(name);
                error.map_or(Ok(None), Err)
            }
        }
    }

    /// The pinned image, or the named one if that cannot be had, as when each worker built its own.
    pub async fn pinned(
        &self,
        name: &str,
        pin: Option<&ImagePin>,
        progress: impl Fn(String),
    ) -> Result<Arc<Image>, Failure> {
        if let Some(ImagePin { id, digest }) = pin {
            if let Some(image) = self.local(id).await? {
                return Ok(image);
            }
            if !digest.is_empty() {
                match self.get(&format!("{}@{digest}", without_tag(name)), &progress).await {
                    Err(refused) if refused.0.kind() == FaultKind::Image => {}
                    pulled => return pulled,
                }
            }
        }
        self.get(name, progress).await
    }

    /// The image, pulled if need be.
    pub async fn get(&self, name: &str, progress: impl Fn(String)) -> Result<Arc<Image>, Failure> {
        let unusable = |why| Failure::new(FaultKind::Image, format!("the image `{name}` {why}"));
        let is_name_character = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
        if name.is_empty() || name.contains("..") || !name.chars().all(is_name_character) {
            return Err(unusable("has no valid name; write one like golang:1.25".into()));
        }
        match self.local(name).await {
            Ok(Some(image)) => return Ok(image),
            Err(error) if super::has_status(&error, http::StatusCode::BAD_REQUEST) => {
                return Err(unusable(format!("is refused: {error}")));
            }
            other => other?,
        };
        if name.starts_with(BUILT_HERE) {
            return Err(unusable("is not on this worker; build it there with `gantry image`, or `make images` in the source tree".into()));
        }
        // Without a tag the engine would pull every tag.
        let tag = (without_tag(name) == name).then(|| "latest".into());
        let options = CreateImageOptions { from_image: Some(name.into()), tag, ..Default::default() };
        let pull = || async {
            progress(format!("pulling {name}"));
            let pull = self.docker.create_image(Some(options.clone()), None, login::for_image(name).await);
            pull.try_for_each(async |_| Ok(())).await.map_err(|error| error.to_string())
        };
        let pulled = pull.retry(PULL_PAUSES.into_iter()).when(|why| !is_refusal(why)).await;
        self.local(name).await?.ok_or_else(|| {
            let why = pulled.err().unwrap_or_default();
            let fix = format!("correct its name, or run `docker pull {name}` on the worker");
            let failure = unusable(format!("could not be pulled ({why}); {fix}"));
            if is_refusal(&why) { failure } else { Failure::new(FaultKind::Unavailable, failure.0.detail) }
        })
    }
}

/// A name without its tag or digest.
fn without_tag(name: &str) -> &str {
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name)
}

/// Whether asking the registry again is pointless. Docker passes on only the registry's message, not a status.
fn is_refusal(why: &str) -> bool {
    const WORDS: [&str; 9] = [
        " 401",
        " 403",
        " 404",
        "not found",
        "no matching manifest",
        "denied",
        "unauthorized",
        "no basic auth",
        "no such host",
    ];
    WORDS.iter().any(|words| why.contains(words))
}

async fn forget_on_change(docker: Docker, known: Known, mut since: String) {
    loop {
        let options =
            EventsOptions { since: Some(since), until: None, filters: filters(&[("type", "image")]) };
        let mut events = docker.events(Some(options));
        while let Some(Ok(_)) = events.next().await {
            lock(&known).clear();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        since = timestamp();
        lock(&known).clear();
    }
}

/// The present, as the engine's event filters take it.
pub fn timestamp() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("{}.{:09}", now.as_secs(), now.subsec_nanos())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_registrys_refusal_is_the_lanes_fault() {
        for (why, is_refusal) in [
            ("manifest for golang:9 not found: manifest unknown", true),
            ("pull access denied for team/go, repository does not exist", true),
            ("error parsing HTTP 404 response body", true),
            ("toomanyrequests: too many pulls", false),
            ("Get https://registry.test/v2/team/go/manifests/1: dial tcp: i/o timeout", false),
            ("received unexpected HTTP status: 503 Service Unavailable", false),
        ] {
            assert_eq!(super::is_refusal(why), is_refusal, "{why}");
        }
    }
}
