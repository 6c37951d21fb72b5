//! Whether a `sensor_scope` is its check's command on fewer paths.

use super::placeholders::is_safe;
use super::values::made_of;

/// Checks that `scope` is the `declared` command, run on the same paths or fewer.
pub fn narrows(declared: &str, scope: &str) -> Result<(), String> {
    let ((declared_settings, declared), (settings, scope)) = (assignments(declared), assignments(scope));
    if settings != declared_settings {
        return Err("its leading NAME=value words differ from the sensor's".to_owned());
    }
    // A scope could quote the check's `&&`, which would compare equal and become a mere argument.
    let declared =
        words(declared).ok_or("the sensor's command uses shell syntax, so it cannot be narrowed")?;
    let scope = words(scope).ok_or("it uses shell syntax other than quoting")?;

    let mut given = scope.iter().peekable();
    let mut has_path = false;
    for (index, word) in declared.iter().enumerate() {
        let Some(first) = given.next() else { return Err(format!("it leaves out `{word}`")) };
        let is_path = index > 0 && is_path_word(word);
        has_path |= is_path;
        if first != word && !(is_path && is_under(first, word)) {
            return Err(format!("it has `{first}` where the sensor has `{word}`"));
        }
        while is_path
            && given.next_if(|more| Some(*more) != declared.get(index + 1) && is_under(more, word)).is_some()
        {
        }
    }
    given.find(|extra| has_path || !is_safe(extra)).map_or(Ok(()), |extra| Err(format!("it adds `{extra}`")))
}

/// Splits off the leading `NAME=value` words, as they are written.
pub(super) fn assignments(command: &str) -> (Vec<&str>, &str) {
    let (mut found, mut rest) = (Vec::new(), command.trim());
    while rest.split_once('=').is_some_and(|(name, _)| made_of(name, "_")) {
        let (mut quote, mut depth, mut escaped) = (None, 0, false);
        let end = rest.find(|c: char| {
            match (std::mem::take(&mut escaped), quote, c) {
                (true, ..) => {}
                (_, Some(open), _) if c == open => quote = None,
                (_, None | Some('"'), '\\') => escaped = true,
                (_, Some(_), _) => {}
                (.., '\'' | '"' | '`') => quote = Some(c),
                (.., '(' | '{') => depth += 1,
                (.., ')' | '}') => depth -= 1,
                _ => return depth <= 0 && " \t\n;|&<>".contains(c),
            }
            false
        });
        let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
        found.push(word);
        rest = after.trim_start_matches([' ', '\t']);
    }
    (found, rest)
}

/// The words of a command in which the shell would do nothing but remove quotes.
fn words(command: &str) -> Option<Vec<String>> {
    let (mut quote, mut escaped, mut starts_word) = (None, false, true);
    for c in command.chars() {
        let was_escaped = std::mem::take(&mut escaped);
        match (quote, c) {
            (_, '\n') => return None,
            _ if was_escaped => {}
            (Some(open), _) if c == open => quote = None,
            (None | Some('"'), '\\') => escaped = true,
            (None | Some('"'), '$' | '`') => return None,
            (Some(_), _) => {}
            (None, '\'' | '"') => quote = Some(c),
            (None, _) if ";|&<>()*?[]{}!".contains(c) || starts_word && "#~".contains(c) => return None,
            (None, _) => {}
        }
        starts_word = !was_escaped && quote.is_none() && matches!(c, ' ' | '\t');
    }
    shlex::split(command).filter(|words| !words.is_empty())
}

fn is_path_word(word: &str) -> bool {
    let folder = word.rsplit_once('/').is_some_and(|(_, last)| last == "." || !last.contains('.'));
    word == "." || word.ends_with("...") || folder && !word.starts_with('-')
}

fn is_under(path: &str, root: &str) -> bool {
    fn names(path: &str) -> impl Iterator<Item = &str> {
        path.strip_suffix("...").unwrap_or(path).split('/').filter(|name| !matches!(*name, "" | "."))
    }
    let mut inner = names(path);
    is_safe(path) && !root.starts_with('/') && names(root).all(|name| inner.next() == Some(name))
}
