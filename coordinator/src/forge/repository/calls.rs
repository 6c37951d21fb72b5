//! Calls on one repository's part of the API. Paths are relative to `repos/OWNER/NAME/`.

use std::time::Duration;

use http::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::Repository;
use crate::forge::reply::Reply;
use crate::forge::{Error, Kind, Result};

/// How long roles and branch protection are remembered.
const STABLE_FOR: Duration = Duration::from_secs(60);
const MAX_PAGES: u32 = 500;

impl Repository {
    pub fn endpoint(&self, path: &str) -> Result<Url> {
        self.host.endpoint(&format!("repos/{}/{path}", self.current_name()))
    }

    pub async fn get(&self, path: &str) -> Result<Reply> {
        self.host.get(&self.current_name(), &self.endpoint(path)?, Duration::ZERO).await
    }

    /// For what seldom changes.
    pub async fn get_stable(&self, path: &str) -> Result<Reply> {
        self.host.get(&self.current_name(), &self.endpoint(path)?, STABLE_FOR).await
    }

    pub async fn write(&self, method: Method, path: &str, body: Option<Value>) -> Result<Reply> {
        self.host.call(&self.current_name(), &method, &self.endpoint(path)?, body.as_ref(), None).await
    }

    /// Every page of a list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        self.pages(path)?.all().await
    }

    pub fn pages(&self, path: &str) -> Result<Pages<'_>> {
        let mut url = self.endpoint(path)?;
        match self.host.kind {
            Kind::GitHub => url.query_pairs_mut().append_pair("per_page", "100"),
            Kind::Gitea => url.query_pairs_mut().append_pair("limit", "50").append_pair("page", "1"),
        };
        let next = Some(url.clone());
        Ok(Pages {
            repository: self,
            first: url,
            next,
            field: None,
            max_age: Duration::ZERO,
            read: 0,
            entries: 0,
        })
    }
}

pub struct Pages<'a> {
    repository: &'a Repository,
    pub first: Url,
    next: Option<Url>,
    field: Option<&'static str>,
    max_age: Duration,
    read: u32,
    entries: u64,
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
        let reply = self.repository.host.get(&self.repository.current_name(), &url, self.max_age).await?;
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
        let query = match self.repository.host.kind {
            Kind::GitHub => reply.next_query().map(str::to_owned),
            // Not every list has links. One with no total comes whole, and a timeline's total is that of its page.
            Kind::Gitea => {
                let short = reply.number("x-total-count").is_some_and(|total| self.entries < total);
                let more = !page.is_empty() && (short || self.first.path().ends_with("/timeline"));
                let all_but_page_number = self.first.query().unwrap_or_default().trim_end_matches('1');
                more.then(|| format!("{all_but_page_number}{}", self.read + 1))
            }
        };
        self.next = query.map(|query| {
            let mut url = self.first.clone();
            url.set_query(Some(&query));
            url
        });
        Ok(page)
    }
}
