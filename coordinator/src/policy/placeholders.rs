//! What may stand in a command's braces.

use gantry_proto::paths;

use super::Refusal;
use super::values::made_of;

/// Replaces each `{label.NAME}` with what `value` gives for NAME. Other braces stay.
pub fn substitute(
    template: &str,
    value: impl Fn(&str) -> Result<String, Refusal>,
) -> Result<String, Refusal> {
    let mut parts = template.split("{label.");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once('}').filter(|(name, _)| made_of(name, "-") && *name == name.to_lowercase()) {
            Some((name, rest)) => text.extend([value(name)?.as_str(), rest]),
            None => text.extend(["{label.", part]),
        }
    }
    Ok(text)
}

/// What follows `NAME:` in the first such label, if that is safe to put in a command.
pub fn label_value(labels: &[String], name: &str) -> Result<String, Refusal> {
    let value = labels.iter().filter_map(|label| label.strip_prefix(name)?.strip_prefix(':')).min();
    match value {
        None => {
            Err(Refusal::Label(format!("this lane needs a label `{name}:VALUE`, and the ticket has none")))
        }
        Some(value) if is_safe(value) && !value.replace("...", "_").contains("..") => Ok(value.to_owned()),
        Some(value) => Err(Refusal::Label(format!(
            "the label {:?} is unsafe: its value may have only letters, digits and . _ / -, with no `..` and no leading - or /",
            format!("{name}:{value}")
        ))),
    }
}

pub(super) fn is_safe(value: &str) -> bool {
    made_of(value, "._/-") && !value.starts_with(['-', '/']) && !value.split('/').any(|name| name == "..")
}

pub fn with_container_paths(template: &str) -> String {
    template.replace("{task_file}", paths::TASK_FILE).replace("{run_dir}", paths::RUN_DIR)
}
