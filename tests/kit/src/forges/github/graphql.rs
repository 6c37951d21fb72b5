//! Answers Gantry's GraphQL queries by their names. Their text is not validated: the description omits GraphQL.

use serde_json::{Value, json};

use super::issues::{Change, Event, Issue};
use super::{Call, World, text, time};

impl World {
    pub fn graphql(&mut self, call: &Call) -> Value {
        let (query, variables) = (text(&call.body["query"]), &call.body["variables"]);
        if query.starts_with("mutation Ready(") {
            return self.mark_ready(call, &text(&variables["id"]));
        }
        let name = format!("{}/{}", text(&variables["owner"]), text(&variables["name"]));
        let repo = self.repos.get(&name).filter(|repo| repo.visible_to(call.who));
        let issue =
            repo.and_then(|repo| repo.issues.iter().find(|issue| variables["number"] == issue.number));
        let ticket = match (query.split([' ', '(']).nth(1), issue) {
            (Some("Viewer"), _) => return json!({ "data": { "viewer": { "login": call.who.login } } }),
            (_, None) => {
                return json!({ "data": null, "errors": [{ "type": "NOT_FOUND", "message": "Could not resolve it" }] });
            }
            (Some("Evidence"), Some(issue)) => evidence(issue),
            (Some("Closer"), Some(issue)) => {
                let closer = issue
                    .closer
                    .map(|number| json!({ "number": number, "repository": { "nameWithOwner": name } }));
                json!({ "timelineItems": { "nodes": Vec::from_iter(issue.closed.map(|_| json!({ "closer": closer }))) } })
            }
            _ => {
                self.violations.push(format!("the stand-in does not know this query: {query}"));
                Value::Null
            }
        };
        json!({ "data": { "repository": { "ticket": ticket } } })
    }

    fn mark_ready(&mut self, call: &Call, id: &str) -> Value {
        let (name, number) = id.split_once('#').unwrap();
        let repo = self.repos.get_mut(name).filter(|repo| repo.visible_to(call.who)).unwrap();
        let index = repo.index(number).unwrap();
        repo.issues[index].pull.as_mut().unwrap().draft = false;
        json!({ "data": { "markPullRequestReadyForReview": { "clientMutationId": null } } })
    }
}

fn actor(login: &str) -> Value {
    let app = login.strip_suffix("[bot]");
    json!({ "__typename": if app.is_some() { "Bot" } else { "User" }, "login": app.unwrap_or(login) })
}

fn evidence(issue: &Issue) -> Value {
    let event = |event: &Event| {
        let label =
            if let Change::Label(name) = &event.change { json!({ "name": name }) } else { Value::Null };
        json!({ "createdAt": time(event.at), "actor": actor(&event.by), "label": label })
    };
    let edits: Vec<_> =
        issue.history.iter().rev().filter(|event| event.change == Change::Body).map(event).collect();
    let timeline: Vec<_> =
        issue.history.iter().filter(|event| event.change != Change::Body).map(event).collect();
    let labels: Vec<_> = issue.labels.iter().map(|name| json!({ "name": name })).collect();
    json!({ "number": issue.number, "title": issue.title, "body": issue.body, "url": issue.url,
        "closed": issue.closed.is_some(), "isDraft": issue.pull.as_ref().map(|pull| pull.draft),
        "createdAt": time(issue.created), "updatedAt": time(issue.updated), "closedAt": issue.closed.map(time),
        "lastEditedAt": edits.first().map(|edit| &edit["createdAt"]), "author": actor(&issue.author), "milestone": null,
        "labels": { "nodes": labels }, "assignees": { "nodes": [] }, "comments": { "totalCount": issue.comments.len() },
        "userContentEdits": { "totalCount": edits.len(), "nodes": edits }, "timelineItems": { "nodes": timeline } })
}
