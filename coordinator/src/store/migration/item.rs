//! An item of format 1, as one of format 2. Pure.

use serde_json::{Map, Value, json};

use crate::flow::{Item, ON_GREEN};
use crate::ticket::TicketRef;

/// The three parts are the fields `request`, `basis` and `json` of the item's hash.
pub fn convert(request: &str, basis: &str, rest: &str) -> serde_json::Result<Item> {
    let object = |json| serde_json::from_str::<Map<_, _>>(json).map(Value::Object);
    let (mut request, mut policy, mut item) = (object(request)?, object(basis)?, object(rest)?);
    rename(&mut policy, "policy", "commit");
    rename(&mut item, "trouble", "failure");
    rename(&mut item, "judged", "results");
    for lineage in ["lineage", "restart_from"] {
        item.get_mut(lineage).into_iter().for_each(|lineage| rename(lineage, "origin", "baseline_tree"));
    }
    let (kind, phase) = (kind(&mut request, &policy, &item), phase(&item));
    if let Some(run) = item.get_mut("run") {
        rename(run, "checking", "check_spans");
        let mut carryover =
            take_all(run, &["conversation", "ticket_changed", "reply", "conflicts", "dependencies"]);
        // What has been published must not be said again by the next merge's commit.
        if phase.get("following").is_some() || phase["waiting"]["ask"] == "open_pull" {
            take(&mut carryover, "reply");
        }
        item["carryover"] = carryover;
    }
    if let Some(notice) = item.get_mut("notice").filter(|notice| notice.is_object()) {
        notice["retry"] = take_all(notice, &["due", "failures"]);
        notice["comment"] = json!(notice["comment"].as_u64().map(|id| id.to_string()));
    }
    if let Some(results) = item.get_mut("results").filter(|_| kind.get("train").is_some()) {
        take(results, "verdict");
    }
    (item["request"], item["basis"], item["kind"], item["phase"]) = (request, policy, kind, phase);
    serde_json::from_value(item)
}

fn kind(request: &mut Value, policy: &Value, item: &Value) -> Value {
    let (mut ticket, purpose) = (take(request, "ticket"), take(request, "purpose"));
    if let Some(number) = ticket["number"].as_u64() {
        let is_pull = policy["plan"]["kind"] == "adopt";
        ticket["reference"] =
            if is_pull { json!({ "pull": number }) } else { json!({ "issue": number.to_string() }) };
    }
    if let Some(cars) = purpose["land"].as_array() {
        let on_green = request["submitted_by"] == ON_GREEN;
        if on_green {
            request["parent"] = purpose["land"][0]["item"].clone();
        }
        let mut train = Value::Object(item["train"].as_object().cloned().unwrap_or_default());
        rename(&mut train, "cars", "queue");
        rename(&mut train, "moves", "base_moves");
        train["approved"] = cars.iter().map(|car| car["pull"].clone()).collect();
        train["on_green"] = json!(on_green);
        train["labels"] = ticket.get("labels").cloned().unwrap_or(json!([]));
        json!({ "train": train })
    } else if let Some(mut attempt) = purpose.get("shadow").filter(|shadow| shadow.is_object()).cloned() {
        (attempt["ticket"], attempt["grading"]) = (ticket, item["trial"].clone());
        json!({ "shadow_attempt": attempt })
    } else {
        json!({ "proposal": ticket })
    }
}

fn phase(item: &Value) -> Value {
    let old = &item["phase"];
    let restart = |phase: &Value| if phase["keep_work"] == true { "keep_work" } else { "afresh" };
    let merge = |phase: &Value| if phase["base"] == true { "branch_and_target" } else { "branch" };
    if let Some(paced) = old.get("paced") {
        let then = match &paced["then"] {
            Value::Null if item["epoch"] == 1 && paced["blocked"].is_null() => json!("start"),
            Value::Null => json!({ "resolve": restart(paced) }),
            then => then.get("merge").map_or_else(|| then.clone(), |phase| json!({ "merge": merge(phase) })),
        };
        json!({ "paced": { "blocked": paced["blocked"], "then": then } })
    } else if let Some(resolving) = old.get("resolving") {
        json!({ "resolving": restart(resolving) })
    } else if let Some(merging) = old.get("merging") {
        json!({ "merging": merge(merging) })
    } else if let Some(publishing) = old.get("publishing") {
        publication(item, publishing)
            .map_or(json!("gating"), |publication| json!({ "publishing": publication }))
    } else if let Some(waiting) = old.get("waiting") {
        let ask = match waiting["ask"].get("publish") {
            Some(publish) => publication(item, publish).map_or(json!("help"), |it| json!({ "publish": it })),
            None if waiting["ask"] == "ci" => json!("open_pull"),
            None => waiting["ask"].clone(),
        };
        json!({ "waiting": { "ask": ask, "reason": waiting["reason"] } })
    } else if old == "coupling" {
        json!("building_batch")
    } else {
        old.clone()
    }
}

/// `None` unless the gate has let the item's tree through.
fn publication(item: &Value, old: &Value) -> Option<Value> {
    let results = &item["results"];
    // Format 1 did not always record that a push had begun, so any that was not rejected may have.
    let push = item.get("push").cloned().or_else(|| (old["rejected"] != true).then(|| json!("begun")));
    (results["tree"] == item["lineage"]["tree"] && results["verdict"]["decision"] != "refused").then(
        || json!({ "verdict": { "tree": results["tree"] }, "message": old["message"], "time": old["time"], "push": push }),
    )
}

/// The keys of the item that name a pull request, or may, as `steps.item` takes them.
pub fn new_keys(item: &Item) -> Value {
    let key = |number: String, moves| {
        let old = format!("{}#{number}", item.request.repository);
        json!({ "new": as_pull_key(&old), "old": old, "moves": moves })
    };
    let of_ticket = match item.kind.reference() {
        Some(TicketRef::Pull(number)) => Some(key(number.to_string(), true)),
        // An item whose lane could not be read has no plan to say whether its ticket is a pull request.
        Some(TicketRef::Issue(number)) if item.ledger.jobs == 0 => Some(key(number.clone(), false)),
        _ => None,
    };
    of_ticket.into_iter().chain(item.pull().map(|pull| key(pull.number.to_string(), true))).collect()
}

pub fn as_pull_key(key: &str) -> String {
    key.rsplit_once('#').map_or_else(|| key.into(), |(repository, number)| format!("{repository}!{number}"))
}

fn take(object: &mut Value, field: &str) -> Value {
    object.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default()
}

fn take_all(object: &mut Value, fields: &[&str]) -> Value {
    fields.iter().map(|field| (*field, take(object, field))).filter(|(_, value)| !value.is_null()).collect()
}

fn rename(object: &mut Value, old: &str, new: &str) {
    if object.get(old).is_some() {
        object[new] = take(object, old);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TREE: &str = "1111111111111111111111111111111111111111";

    /// The recorded data has the phases that an item rests in. These are the others.
    #[test]
    fn every_phase_of_format_1_becomes_the_one_that_goes_on_in_the_same_way() {
        let commit = |push| json!({ "verdict": { "tree": TREE }, "message": "m", "time": 1, "push": push });
        let waiting = |ask| json!({ "waiting": { "ask": ask, "reason": "r" } });
        let paced = |then| json!({ "paced": { "blocked": null, "then": then } });
        let publishing = json!({ "publishing": { "message": "m", "time": 1 } });
        for (old, more, new) in [
            (
                json!({ "paced": { "blocked": null, "keep_work": false } }),
                json!({ "epoch": 1 }),
                paced(json!("start")),
            ),
            (
                json!({ "paced": { "blocked": null, "keep_work": true } }),
                json!({}),
                paced(json!({ "resolve": "keep_work" })),
            ),
            (json!({ "paced": { "keep_work": true, "then": "checks" } }), json!({}), paced(json!("checks"))),
            (
                json!({ "paced": { "keep_work": true, "then": { "merge": { "base": false } } } }),
                json!({}),
                paced(json!({ "merge": "branch" })),
            ),
            (json!({ "resolving": { "keep_work": false } }), json!({}), json!({ "resolving": "afresh" })),
            (json!({ "merging": { "base": true } }), json!({}), json!({ "merging": "branch_and_target" })),
            (json!("gating"), json!({}), json!("gating")),
            (json!("coupling"), json!({}), json!("building_batch")),
            (json!("landing"), json!({}), json!("landing")),
            (publishing.clone(), json!({}), json!({ "publishing": commit(json!("begun")) })),
            (publishing.clone(), json!({ "push": "done" }), json!({ "publishing": commit(json!("done")) })),
            (publishing, json!({ "judged": null }), json!("gating")),
            (waiting(json!("ci")), json!({}), waiting(json!("open_pull"))),
            (
                waiting(json!({ "publish": { "message": "m", "time": 1 } })),
                json!({}),
                waiting(json!({ "publish": commit(json!("begun")) })),
            ),
            (
                waiting(json!({ "publish": { "message": "m", "time": 1, "rejected": true } })),
                json!({}),
                waiting(json!({ "publish": commit(Value::Null) })),
            ),
        ] {
            let mut rest = json!({
                "id": "1mbbqpfjm739endr", "created_at": 1, "updated_at": 1, "phase": old, "epoch": 4, "ledger": {},
                "trouble": { "failures": 2, "reason": "down" },
                "lineage": { "target": "main", "base": TREE, "parent": TREE, "origin": TREE, "tree": TREE, "branch": "b", "branch_exists": false },
                "judged": { "tree": TREE, "verdict": { "decision": "pass", "paths": [] }, "with_base_config": TREE, "with_base_tests": TREE },
            });
            rest.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
            let basis = json!({ "plan": {}, "policy": TREE });
            let item = convert(r#"{"ticket":{"title":"t"}}"#, &basis.to_string(), &rest.to_string()).unwrap();
            assert_eq!((json!(item.phase), item.failure.unwrap().failures), (new, 2), "{old}");
        }
        assert!(convert("{}", "{}", r#"{"phase":"of-the-future","run":7,"notice":[],"lineage":1}"#).is_err());
    }
}
