//! Holds the stand-in's traffic against GitHub's own OpenAPI description.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use serde_json::{Map, Value, json};

/// GitHub's description is not ours to ship. Without it, the stand-in's traffic goes unvalidated.
pub static FOLDER: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("GANTRY_TEST_DATA").ok());

static DESCRIPTION: LazyLock<Value> = LazyLock::new(|| {
    let file = format!("{}/github-openapi-subset.json", FOLDER.as_ref().unwrap());
    serde_json::from_slice(&std::fs::read(&file).unwrap_or_else(|error| panic!("{file}: {error}"))).unwrap()
});

pub struct Operation(&'static Value);

struct Schema {
    plain: Value,
    validator: jsonschema::Validator,
}

impl Operation {
    pub fn find(method: &str, path: &[&str]) -> Result<Self, String> {
        let fits = |template: &str| {
            let parts = template.split('/').skip(1);
            parts.clone().count() == path.len()
                && parts.zip(path).all(|(part, given)| part.starts_with('{') || part == *given)
        };
        let routes = DESCRIPTION["paths"].as_object().unwrap().iter().filter(|(template, _)| fits(template));
        let operation = routes.filter_map(|(template, route)| {
            Some((template.matches('{').count(), route.get(method.to_lowercase())?))
        });
        operation
            .min_by_key(|(holes, _)| *holes)
            .map(|(_, operation)| Self(operation))
            .ok_or("GitHub has no such operation".into())
    }

    pub fn check_request(&self, query: &HashMap<String, String>, body: &Value) -> Result<(), String> {
        for (name, value) in query {
            let mut known = self.0["parameters"].as_array().into_iter().flatten().map(resolve);
            let parameter = known.find(|known| known["name"] == **name && known["in"] == "query");
            let schema = &parameter.ok_or(format!("unknown parameter {name}"))?["schema"];
            let number = value.parse::<u64>().ok().filter(|_| schema["type"] == "integer");
            conform(schema, number.map_or(json!(value), Value::from))?;
        }
        match self.0.pointer("/requestBody/content/application~1json/schema") {
            Some(schema) if conform(schema, body.clone())? != *body => {
                Err("the body lacks a required field".into())
            }
            None if !body.is_null() => Err("the operation takes no body".into()),
            _ => Ok(()),
        }
    }

    /// The reply, with a blank in each required field that the stand-in has no opinion on.
    pub fn complete_reply(&self, status: u16, body: Value) -> Result<Value, String> {
        match self.0["responses"].get(status.to_string()).map(resolve) {
            Some(reply) => match reply.pointer("/content/application~1json/schema") {
                Some(schema) => conform(schema, body),
                None => Ok(body),
            },
            // Any call can get these, and the description seldom says so.
            None if matches!(status, 401 | 403 | 404) => Ok(body),
            None => Err(format!("the operation never answers {status}")),
        }
    }
}

fn resolve(node: &'static Value) -> &'static Value {
    node["$ref"].as_str().map_or(node, |pointer| resolve(DESCRIPTION.pointer(&pointer[1..]).unwrap()))
}

fn conform(schema: &'static Value, mut value: Value) -> Result<Value, String> {
    static COMPILED: LazyLock<Mutex<HashMap<usize, Arc<Schema>>>> = LazyLock::new(Mutex::default);
    let compile = || {
        let plain = plain(schema);
        let options =
            jsonschema::options().with_draft(jsonschema::Draft::Draft4).should_validate_formats(false);
        Arc::new(Schema { validator: options.build(&plain).unwrap(), plain })
    };
    let key = std::ptr::from_ref(resolve(schema)).addr();
    let schema = COMPILED.lock().unwrap().entry(key).or_insert_with(compile).clone();
    complete(&schema.plain, &mut value)?;
    schema.validator.validate(&value).map_err(|error| format!("at {}: {error}", error.instance_path()))?;
    Ok(value)
}

/// OpenAPI's dialect as JSON Schema: references are written out, and `nullable` becomes "or null".
fn plain(schema: &'static Value) -> Value {
    let schema = resolve(schema);
    let mut result = Map::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        let value = match (keyword.as_str(), value) {
            ("description" | "example" | "examples" | "title" | "default", _) => continue,
            ("required", Value::Array(names)) if names.is_empty() => continue,
            ("properties", Value::Object(all)) => {
                all.iter().map(|(name, one)| (name.clone(), plain(one))).collect()
            }
            ("oneOf" | "anyOf" | "allOf", Value::Array(all)) => all.iter().map(plain).collect(),
            ("items" | "additionalProperties", Value::Object(_)) => plain(value),
            _ => value.clone(),
        };
        result.insert(keyword.clone(), value);
    }
    if schema["nullable"] == true { json!({ "anyOf": [result, { "type": "null" }] }) } else { result.into() }
}

/// Fills in required fields, and refuses those that GitHub does not know.
fn complete(schema: &Value, value: &mut Value) -> Result<(), String> {
    if let Some(choices) = choices(schema) {
        let kind = if value.is_array() { "array" } else { "object" };
        let choice = choices.iter().find(|choice| choice["type"] == kind || self::choices(choice).is_some());
        return choice.map_or(Ok(()), |choice| complete(choice, value));
    }
    match (value, schema["properties"].as_object()) {
        (Value::Array(items), _) => items.iter_mut().try_for_each(|item| complete(&schema["items"], item)),
        (Value::Object(fields), Some(known)) => {
            if let Some(name) = fields.keys().find(|name| !known.contains_key(*name)) {
                return Err(format!("unknown field {name}"));
            }
            // The description requires a few fields that it does not describe.
            for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                fields.entry(name).or_insert_with(|| blank(&schema["properties"][name]));
            }
            fields.iter_mut().try_for_each(|(name, field)| complete(&schema["properties"][name], field))
        }
        _ => Ok(()),
    }
}

fn choices(schema: &Value) -> Option<&Vec<Value>> {
    schema["anyOf"].as_array().or(schema["oneOf"].as_array()).filter(|_| schema["properties"].is_null())
}

fn blank(schema: &Value) -> Value {
    if let Some(choices) = choices(schema) {
        return blank(choices.iter().find(|choice| choice["type"] == "null").unwrap_or(&choices[0]));
    }
    match (schema["enum"].get(0), schema["type"].as_str()) {
        (Some(first), _) => first.clone(),
        (_, Some("string")) => json!(""),
        (_, Some("integer" | "number")) => json!(0),
        (_, Some("boolean")) => json!(false),
        (_, Some("array")) => json!([]),
        (_, Some("null")) => Value::Null,
        _ => json!({}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs GANTRY_TEST_DATA, and `make test` runs it when that is set"]
    fn departures_from_the_description_are_caught() {
        let path = ["repos", "a", "b", "pulls"];
        let create = Operation::find("POST", &path).unwrap();
        let send = |body| create.check_request(&HashMap::new(), &body);
        assert_eq!(send(json!({ "head": "a", "base": "b" })), Ok(()));
        for body in [
            json!({ "head": "a" }),
            json!({ "head": "a", "base": 1 }),
            json!({ "head": "a", "base": "b", "wip": true }),
        ] {
            assert!(send(body.clone()).is_err(), "{body}");
        }
        for (name, value) in [("limit", "1"), ("state", "merged")] {
            let query = HashMap::from([(name.into(), value.into())]);
            assert!(Operation::find("GET", &path).unwrap().check_request(&query, &Value::Null).is_err());
        }
        assert!(Operation::find("DELETE", &path).is_err());
        assert!(create.complete_reply(201, json!({ "number": 1 })).is_ok());
        assert!(create.complete_reply(201, json!({ "number": "1" })).is_err());
        assert!(create.complete_reply(200, json!({})).is_err());
    }
}
