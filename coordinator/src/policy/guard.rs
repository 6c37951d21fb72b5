//! A lane's CEL guard.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use cel::{Context, Env, IdedExpr, RuntimeOptions, Value};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value as Json;

const MAX_BYTES: usize = 2048;
const MAX_DEPTH: u16 = 32;
const MAX_ITERATIONS: u64 = 100_000;
const STACK_BYTES: usize = 64 << 20;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(env)
});

/// A CEL expression over `facts` and `item` that gives true or false.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Guard(Arc<IdedExpr>);

impl TryFrom<String> for Guard {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        if source.len() > MAX_BYTES {
            return Err(format!("the guard has {} bytes, and the limit is {MAX_BYTES}", source.len()));
        }
        let parsed = on_large_stack(|| ENV.parser().max_recursion_depth(MAX_DEPTH).parse(&source))?;
        parsed.map(|expression| Self(Arc::new(expression))).map_err(|errors| {
            let reason = errors.errors.first().map_or("", |error| &error.msg);
            format!("this is not a CEL expression: {reason}")
        })
    }
}

impl Guard {
    pub fn evaluate(&self, facts: &Json, item: &Json) -> Result<bool, String> {
        let result = on_large_stack(|| {
            let mut context = Context::with_env(ENV.clone());
            context.add_variable_from_value("facts", to_cel(facts));
            context.add_variable_from_value("item", to_cel(item));
            context.resolve(&self.0)
        });
        match result? {
            Ok(Value::Bool(eligible)) => Ok(eligible),
            Ok(_) => Err("guards.eligible gave something other than true or false".to_owned()),
            Err(error) => Err(format!("guards.eligible could not be evaluated: {error}")),
        }
    }
}

/// Well within its limits, the CEL crate can overflow a thread's usual stack, which would end the process.
fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| format!("no thread could be started for the guard: {error}"))?;
        thread.join().map_err(|_| "the CEL interpreter failed on this guard".to_owned())
    })
}

/// The crate's own conversion makes whole numbers unsigned, and CEL then refuses `number % 2`.
fn to_cel(json: &Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(value) => Value::Bool(*value),
        Json::Number(number) => {
            number.as_i64().map_or(Value::Float(number.as_f64().unwrap_or(f64::NAN)), Value::Int)
        }
        Json::String(text) => text.clone().into(),
        Json::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Json::Object(map) => {
            map.iter().map(|(key, value)| (key.clone(), to_cel(value))).collect::<HashMap<_, _>>().into()
        }
    }
}
