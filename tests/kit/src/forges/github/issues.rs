//! Issues, with their labels, comments and history.

use serde_json::{Value, json};

use super::pulls::Pull;
use super::repo::{Repo, merged};
use super::{Answer, Call, FORBIDDEN, NOT_FOUND, text, time, user};

#[derive(Default)]
pub struct Issue {
    pub number: usize,
    pub url: String,
    pub author: String,
    pub title: String,
    pub body: String,
    pub labels: Vec<String>,
    pub comments: Vec<Value>,
    pub history: Vec<Event>,
    pub created: u64,
    pub updated: u64,
    pub closed: Option<u64>,
    /// The pull request whose merge closed it.
    pub closer: Option<usize>,
    pub pull: Option<Pull>,
}

pub struct Event {
    pub by: String,
    pub at: u64,
    pub change: Change,
}

#[derive(PartialEq)]
pub enum Change {
    Label(String),
    Title,
    Body,
}

impl Issue {
    /// The fields that it has as an issue and as a pull request.
    pub fn common(&self) -> Value {
        json!({ "number": self.number, "html_url": self.url, "title": self.title, "user": user(&self.author),
            "body": Some(&self.body).filter(|body| !body.is_empty()), "labels": self.label_list(),
            "state": if self.closed.is_some() { "closed" } else { "open" }, "created_at": time(self.created),
            "updated_at": time(self.updated), "closed_at": self.closed.map(time) })
    }

    pub fn has_state(&self, call: &Call) -> bool {
        match call.query.get("state").map_or("open", String::as_str) {
            "all" => true,
            state => (state == "closed") == self.closed.is_some(),
        }
    }

    fn json(&self) -> Value {
        merged(
            merged(self.common(), json!({ "comments": self.comments.len() })),
            self.pull.as_ref().map_or(json!({}), |pull| json!({ "pull_request": {}, "draft": pull.draft })),
        )
    }

    fn label_list(&self) -> Value {
        self.labels.iter().map(|name| json!({ "name": name })).collect()
    }

    fn label_position(&self, name: &str) -> Option<usize> {
        self.labels.iter().position(|label| label.eq_ignore_ascii_case(name))
    }
}

/// What every kind of comment has. No two things happen at one time, so the time serves as an id.
pub fn comment(at: u64, login: &str, body: &Value) -> Value {
    json!({ "id": at, "user": user(login), "body": body, "created_at": time(at), "updated_at": time(at) })
}

impl Repo {
    pub fn index(&self, number: &str) -> Result<usize, (u16, &'static str)> {
        self.issues.iter().position(|issue| number.parse() == Ok(issue.number)).ok_or(NOT_FOUND)
    }

    pub fn open(&mut self, call: &Call, pull: Option<Pull>) -> usize {
        let index = self.issues.len();
        let issue = Issue {
            number: index + 1,
            url: format!(
                "{}/{}/{}/{}",
                self.url,
                self.name,
                if pull.is_some() { "pull" } else { "issues" },
                index + 1
            ),
            author: call.who.login.clone(),
            title: text(&call.body["title"]),
            body: text(&call.body["body"]),
            created: self.tick(),
            pull,
            ..Issue::default()
        };
        self.issues.push(issue);
        self.touch_as(index, "opened");
        index
    }

    pub fn touch(&mut self, index: usize) -> &mut Issue {
        self.touch_as(index, "edited")
    }

    fn touch_as(&mut self, index: usize, action: &str) -> &mut Issue {
        let number = index + 1;
        match &self.issues[index].pull {
            Some(pull) => self.announce(
                "pull_request",
                json!({ "action": action, "pull_request": { "number": number, "head": { "sha": pull.head } } }),
            ),
            None => self.announce("issues", json!({ "action": action, "issue": { "number": number } })),
        }
        self.issues[index].updated = self.tick();
        &mut self.issues[index]
    }

    /// Announces a comment or a review as the webhook `event`, with its `subject`.
    pub fn touch_with(&mut self, index: usize, event: &'static str, subject: Value) -> &mut Issue {
        let issue = &self.issues[index];
        let place = match &issue.pull {
            Some(pull) if event != "issue_comment" => {
                json!({ "pull_request": { "number": issue.number, "head": { "sha": pull.head } } })
            }
            _ => json!({ "issue": issue.json() }),
        };
        self.announce(event, merged(subject, place));
        self.issues[index].updated = self.tick();
        &mut self.issues[index]
    }

    pub fn edit(&mut self, index: usize, call: &Call) -> Result<&mut Issue, (u16, &'static str)> {
        if self.issues[index].author != call.who.login && !self.can_write(&call.who.login) {
            return Err(FORBIDDEN);
        }
        let issue = self.touch(index);
        for (field, value, change) in
            [("title", &mut issue.title, Change::Title), ("body", &mut issue.body, Change::Body)]
        {
            if let Some(new) = call.body[field].as_str().filter(|new| new != value) {
                *value = new.into();
                issue.history.push(Event { by: call.who.login.clone(), at: issue.updated, change });
            }
        }
        if let Some(state) = call.body["state"].as_str() {
            issue.closed = (state == "closed").then_some(issue.updated);
        }
        Ok(issue)
    }

    pub fn issue_route(&mut self, call: &Call) -> Answer {
        let login = &call.who.login;
        match (call.method, &call.path[1..]) {
            ("GET", []) => Ok((200, self.list(call))),
            ("POST", []) => {
                let index = self.open(call, None);
                Ok((201, self.issues[index].json()))
            }
            ("PATCH" | "DELETE", ["comments", id]) => {
                let is_it = |comment: &Value| comment["id"].as_u64() == id.parse().ok();
                let index =
                    self.issues.iter().position(|issue| issue.comments.iter().any(is_it)).ok_or(NOT_FOUND)?;
                let action = if call.method == "DELETE" { "deleted" } else { "edited" };
                let subject = json!({ "action": action, "comment": { "body": call.body["body"] } });
                let Issue { comments, updated, .. } = self.touch_with(index, "issue_comment", subject);
                let position = comments.iter().position(is_it).unwrap();
                comments[position]["updated_at"] = time(*updated).into();
                comments[position]["body"] = call.body["body"].clone();
                Ok((
                    200,
                    if call.method == "DELETE" {
                        comments.remove(position)
                    } else {
                        comments[position].clone()
                    },
                ))
            }
            ("GET", [number]) => Ok((200, self.issues[self.index(number)?].json())),
            ("PATCH", [number]) => Ok((200, self.edit(self.index(number)?, call)?.json())),
            ("GET", [number, "comments"]) => Ok((200, json!(self.issues[self.index(number)?].comments))),
            ("POST", [number, "comments"]) => {
                let subject = json!({ "action": "created", "comment": call.body });
                let issue = self.touch_with(self.index(number)?, "issue_comment", subject);
                issue.comments.push(comment(issue.updated, login, &call.body["body"]));
                Ok((201, json!(issue.comments.last())))
            }
            (_, [_, "labels", ..]) if !self.can_write(login) => Err(FORBIDDEN),
            ("POST", [number, "labels"]) => {
                let issue = self.touch(self.index(number)?);
                for name in call.body["labels"].as_array().into_iter().flatten().map(text) {
                    if issue.label_position(&name).is_none() {
                        issue.labels.push(name.clone());
                        issue.history.push(Event {
                            by: login.clone(),
                            at: issue.updated,
                            change: Change::Label(name),
                        });
                    }
                }
                Ok((200, issue.label_list()))
            }
            ("DELETE", [number, "labels", name]) => {
                let index = self.index(number)?;
                let position = self.issues[index].label_position(name).ok_or(NOT_FOUND)?;
                self.touch(index).labels.remove(position);
                Ok((200, self.issues[index].label_list()))
            }
            _ => Err(NOT_FOUND),
        }
    }

    fn list(&self, call: &Call) -> Value {
        let wanted = |issue: &&Issue| {
            let labelled = |names: &String| names.split(',').all(|name| issue.label_position(name).is_some());
            issue.has_state(call)
                && call.query.get("labels").is_none_or(labelled)
                && call.query.get("since").is_none_or(|since| time(issue.updated) >= *since)
        };
        let mut issues: Vec<_> = self.issues.iter().filter(wanted).collect();
        if call.query.get("sort").is_some_and(|sort| sort == "updated") {
            issues.sort_by_key(|issue| issue.updated);
        }
        issues.into_iter().rev().map(Issue::json).collect()
    }
}
