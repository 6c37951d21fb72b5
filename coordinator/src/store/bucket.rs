//! Blobs in S3.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use secrecy::ExposeSecret;
use tokio::io::AsyncWriteExt;

use crate::ids::{self, ItemId};
use crate::repo::Chunks;
use crate::settings::S3;

const UNUSABLE: &str = "cannot use the bucket; check `coordinator.s3`, and that its keys may read and write";

pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: String,
}

impl Bucket {
    pub(super) fn open(s3: &S3) -> Result<Self> {
        // Whatever needed the blob is tried again anyway.
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(20), ..Default::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(&s3.bucket).with_retry(retry);
        if let Some(region) = &s3.region {
            builder = builder.with_region(region);
        }
        if let Some(endpoint) = &s3.endpoint {
            builder = builder.with_endpoint(endpoint).with_allow_http(endpoint.starts_with("http://"));
        }
        if let Some(id) = &s3.access_key_id {
            builder = builder.with_access_key_id(id.read()?.expose_secret());
        }
        if let Some(key) = &s3.secret_access_key {
            builder = builder.with_secret_access_key(key.read()?.expose_secret());
        }
        Ok(Self { store: Arc::new(builder.build().context(UNUSABLE)?), prefix: s3.prefix.clone() })
    }

    fn path(&self, rest: impl std::fmt::Display) -> Path {
        format!("{}/{rest}", self.prefix).into()
    }

    pub(super) async fn mark(&self, mark: &str) -> Result<()> {
        self.store.put(&self.path(mark), "gantry".into()).await.map(drop).context(UNUSABLE)
    }

    pub(super) async fn has_mark(&self, mark: &str) -> Result<bool> {
        match self.store.head(&self.path(mark)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => found.map(|_| true).context(UNUSABLE),
        }
    }

    pub(super) async fn put(&self, item: ItemId, mut content: Chunks) -> Result<String> {
        let name = ids::token();
        let mut writer = BufWriter::new(self.store.clone(), self.path(format!("{item}/{name}")));
        while let Some(chunk) = content.try_next().await? {
            writer.put(chunk).await?;
        }
        writer.shutdown().await?;
        Ok(name)
    }

    pub(super) async fn get(&self, item: ItemId, name: &str) -> Result<Chunks> {
        let found = self.store.get(&self.path(format!("{item}/{name}"))).await?;
        Ok(found.into_stream().map_err(anyhow::Error::from).boxed())
    }

    pub(super) async fn list(&self, item: ItemId) -> Result<Vec<String>> {
        let found: Vec<_> = self.store.list(Some(&self.path(item))).try_collect().await?;
        Ok(found.iter().filter_map(|blob| blob.location.filename().map(String::from)).collect())
    }

    pub(super) async fn discard(&self, item: ItemId, name: &str) -> Result<()> {
        Ok(self.store.delete(&self.path(format!("{item}/{name}"))).await?)
    }

    pub(super) async fn remove_all(&self, item: ItemId) -> Result<()> {
        let paths = self.store.list(Some(&self.path(item))).map_ok(|found| found.location).boxed();
        Ok(self.store.delete_stream(paths).try_for_each(|_| async { Ok(()) }).await?)
    }
}
