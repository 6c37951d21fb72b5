//! Reads a list, page by page.

use std::time::Duration;

use serde::de::DeserializeOwned;
use url::Url;

use super::{RepoApi, STABLE_FOR};
use crate::forge::reply::Reply;
use crate::forge::{Error, Result};

const MAX_PAGES: u32 = 500;

impl RepoApi {
    /// Every page of a list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        self.pages(path)?.all().await
    }

    pub fn pages(&self, path: &str) -> Result<Pages<'_>> {
        let mut url = self.endpoint(path)?;
        url.query_pairs_mut().extend_pairs(self.dialect.first_page);
        let next = Some(url.clone());
        Ok(Pages { api: self, first: url, next, field: None, max_age: Duration::ZERO, read: 0, entries: 0 })
    }
}

pub struct Pages<'a> {
    api: &'a RepoApi,
    pub first: Url,
    next: Option<Url>,
    field: Option<&'static str>,
    max_age: Duration,
    /// Pages so far.
    pub read: u32,
    pub entries: u64,
}

impl Pages<'_> {
    /// For a list that comes wrapped in an object.
    pub fn within(self, field: &'static str) -> Self {
        Self { field: Some(field), ..self }
    }

    pub fn stable(self) -> Self {
        Self { max_age: STABLE_FOR, ..self }
    }

    pub async fn all<T: DeserializeOwned>(mut self) -> Result<Vec<T>> {
        let mut all = Vec::new();
        while let Some(page) = self.next().await? {
            all.extend(page);
        }
        Ok(all)
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>> {
        let Some(url) = self.next.take() else { return Ok(None) };
        if self.read == MAX_PAGES {
            return Err(Error::Invalid(format!("{} has more than {MAX_PAGES} pages", url.path())));
        }
        let reply = self.api.client.get(&self.api.current_name(), &url, self.max_age).await?;
        self.accept(&reply).map(Some)
    }

    /// Takes the reply for the page that is due, and works out the one after it.
    pub fn accept<T: DeserializeOwned>(&mut self, reply: &Reply) -> Result<Vec<T>> {
        let page: Vec<T> = match self.field {
            None => reply.json::<Option<_>>()?.unwrap_or_default(),
            Some(field) => reply.json_at(&format!("/{field}"))?,
        };
        self.read += 1;
        self.entries += page.len() as u64;
        self.next = (self.api.dialect.next_page)(self, reply, page.len()).map(|query| {
            let mut url = self.first.clone();
            url.set_query(Some(&query));
            url
        });
        Ok(page)
    }
}
