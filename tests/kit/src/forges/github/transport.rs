//! HTTP as GitHub speaks it: credentials, pages, ETags, quota and git's smart protocol.

use std::collections::HashMap;
use std::io::Write;
use std::process::Stdio;
use std::sync::Mutex;

use axum::body::Body;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use serde_json::{Value, json};

use super::schema::{self, Operation};
use super::{Call, Grant, World, now};
use crate::forges::serve::git_command;

/// An enterprise's. It never resets, and a long test on a slow machine comes near the usual 5,000.
const QUOTA: u64 = 15_000;

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn status(code: u16) -> http::response::Builder {
    Response::builder().status(code)
}

fn unescape(segment: &str) -> String {
    url::form_urlencoded::parse(segment.as_bytes()).map(|(text, _)| text).collect()
}

pub fn respond(world: &Mutex<World>, head: &Parts, body: &[u8]) -> Response {
    let segments: Vec<_> = head.uri.path().split('/').skip(1).map(unescape).collect();
    match segments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["api", "v3", path @ ..] => world.lock().unwrap().api(head, path, body, true),
        ["api" | "people", path @ ..] => world.lock().unwrap().api(head, path, body, false),
        ["logs", owner, name, id] => world.lock().unwrap().log(head, &format!("{owner}/{name}"), id),
        [owner, name, ..] => git(world, &format!("{owner}/{}", name.trim_end_matches(".git")), head, body),
        _ => status(404).body(Body::empty()).unwrap(),
    }
}

impl World {
    fn api(&mut self, head: &Parts, path: &[&str], body: &[u8], rest: bool) -> Response {
        self.try_api(head, path, body, rest).unwrap_or_else(|violation| {
            self.violations.push(format!("{} {}: {violation}", head.method, head.uri));
            status(500).body(json!({ "message": violation }).to_string().into()).unwrap()
        })
    }

    fn try_api(&mut self, head: &Parts, path: &[&str], body: &[u8], rest: bool) -> Result<Response, String> {
        let query = head.uri.query().unwrap_or_default();
        let query: HashMap<_, _> = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let body = serde_json::from_slice(body).unwrap_or_default();
        let is_described = rest && schema::FOLDER.is_some();
        let operation = is_described.then(|| Operation::find(head.method.as_str(), path)).transpose()?;
        if let Some(operation) = &operation {
            operation.check_request(&query, &body)?;
            if header(head, "x-github-api-version") != "2022-11-28" || header(head, "user-agent").is_empty() {
                return Err("the API version or the user agent is missing".into());
            }
        }

        let token = header(head, "authorization").trim_start_matches("Bearer ");
        let grant = self.grants.get(token).cloned();
        let nobody = Grant { login: String::new(), only: None };
        let call = Call {
            who: grant.as_ref().unwrap_or(&nobody),
            method: head.method.as_str(),
            path,
            query: &query,
            body: &body,
        };
        let answer = match &grant {
            Some(_) if rest && self.quota_used == QUOTA => Err((403, "API rate limit exceeded")),
            Some(_) => self.route(&call),
            None if self.is_app(token) => self.app_route(&call),
            None => Err((401, "Bad credentials")),
        };
        let (mut code, mut body) =
            answer.unwrap_or_else(|(code, message)| (code, json!({ "message": message })));

        let mut response = Response::builder().header("content-type", "application/json");
        if code == 302 {
            response = response.header("location", body.take().as_str().unwrap());
        } else if call.method == "GET" && code == 200 {
            if let Some(next) = keep_page(&mut body, &query) {
                response = response
                    .header("link", format!("<{}{}?{next}>; rel=\"next\"", self.url, head.uri.path()));
            }
            let digest = ring::digest::digest(&ring::digest::SHA256, format!("{token}{body}").as_bytes());
            let etag = format!("W/\"{}\"", hex::encode(digest));
            code = if header(head, "if-none-match") == etag { 304 } else { 200 };
            response = response.header("etag", etag);
        }
        if let Some(operation) = operation.filter(|_| code != 304) {
            body = operation.complete_reply(code, body)?;
        }
        if rest {
            self.quota_used = QUOTA.min(self.quota_used + if code == 304 { 0 } else { 1 });
            for (name, value) in
                [("limit", QUOTA), ("remaining", QUOTA - self.quota_used), ("reset", now() + 3600)]
            {
                response = response.header(format!("x-ratelimit-{name}"), value);
            }
        }
        let body = if code == 304 || body.is_null() { Body::empty() } else { body.to_string().into() };
        Ok(response.status(code).body(body).unwrap())
    }

    /// Stands for the storage host that serves Actions logs.
    fn log(&mut self, head: &Parts, repository: &str, id: &str) -> Response {
        if head.headers.contains_key("authorization") {
            self.violations.push("a credential was sent to the host of the logs".into());
        }
        let job = self.repos[repository].jobs.iter().find(|job| id.parse() == Ok(job.id)).unwrap();
        status(200).body(job.output.clone().into()).unwrap()
    }
}

/// Cuts a list, bare or wrapped, down to the page asked for, and gives the query of the next.
fn keep_page(body: &mut Value, query: &HashMap<String, String>) -> Option<String> {
    let list = match body {
        Value::Object(fields) if fields.contains_key("total_count") => {
            fields.values_mut().find_map(Value::as_array_mut)?
        }
        body => body.as_array_mut()?,
    };
    let number =
        |name: &str, default: usize| query.get(name).and_then(|text| text.parse().ok()).unwrap_or(default);
    let (page, size) = (number("page", 1), number("per_page", 30).min(100));
    let more = list.len() > page * size;
    *list = list.drain(..).skip((page - 1) * size).take(size).collect();
    let mut others: Vec<_> = query.iter().filter(|(name, _)| *name != "page").collect();
    others.sort();
    let mut next = url::form_urlencoded::Serializer::new(String::new());
    more.then(|| next.extend_pairs(others).append_pair("page", &(page + 1).to_string()).finish())
}

fn git(world: &Mutex<World>, repository: &str, head: &Parts, body: &[u8]) -> Response {
    let pair = BASE64_STANDARD
        .decode(header(head, "authorization").trim_start_matches("Basic "))
        .unwrap_or_default();
    let pair = String::from_utf8_lossy(&pair);
    let pushes = head.uri.to_string().ends_with("git-receive-pack");
    let folder = {
        let world = world.lock().unwrap();
        let Some(grant) = pair.split_once(':').and_then(|(_, token)| world.grants.get(token)) else {
            return status(401).header("www-authenticate", "Basic").body(Body::empty()).unwrap();
        };
        match world.repos.get(repository).filter(|repo| repo.visible_to(grant)) {
            None => return status(404).body(Body::empty()).unwrap(),
            Some(repo) if pushes && !repo.can_write(&grant.login) => {
                return status(403).body(Body::empty()).unwrap();
            }
            Some(_) => world.folder.clone(),
        }
    };

    let mut backend = git_command(&folder);
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", &folder).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "someone"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header(head, "content-type")),
        ("HTTP_CONTENT_ENCODING", header(head, "content-encoding")),
        ("GIT_PROTOCOL", header(head, "git-protocol")),
    ]);
    let mut child =
        backend.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all(body));
        child.wait_with_output().unwrap().stdout
    });
    if pushes && head.method == "POST" {
        world.lock().unwrap().repos.values_mut().for_each(|repo| repo.follow_branches(repository));
    }

    let end = output.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap();
    let mut response = status(200);
    for (name, value) in
        String::from_utf8_lossy(&output[..end]).lines().filter_map(|line| line.split_once(": "))
    {
        response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
    }
    response.body(output[end + 4..].to_vec().into()).unwrap()
}
