//! Parses and applies label and field selectors in kubectl's syntax, for when there is no API server to apply them.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct LabelSelector(Vec<(String, Requirement)>);

#[derive(Clone, Debug)]
enum Requirement {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

impl FromStr for LabelSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_list = false;
        let parts = text.split(|char| {
            is_in_list = char == '(' || (is_in_list && char != ')');
            char == ',' && !is_in_list
        });
        let parse = |part: &str| {
            requirement(part.trim()).ok_or_else(|| {
                format!("{part:?} is not a label selector; write app=web, app!=web, 'app in (a,b)', app or '!app'")
            })
        };
        parts.filter(|_| !text.trim().is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(text: &str) -> Option<(String, Requirement)> {
    let is_in_word = |char: char| char.is_ascii_alphanumeric() || "-_./".contains(char);
    let word = |text: &str| text.trim().chars().all(is_in_word).then(|| text.trim().to_owned());
    let list =
        |text: &str| text.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').map(word).collect::<Option<_>>();
    if let Some(key) = text.strip_prefix('!') {
        return Some((word(key).filter(|key| !key.is_empty())?, Requirement::Absent));
    }
    let (key, rest) = text.split_at(text.find(|char| !is_in_word(char)).unwrap_or(text.len()));
    let rest = rest.trim_start();
    let operator = ["==", "=", "!=", "notin", "in", ">", "<"].into_iter().find(|operator| rest.starts_with(operator));
    let test = match operator.map(|operator| (operator, &rest[operator.len()..])) {
        None if rest.is_empty() => Requirement::Exists,
        Some(("==" | "=", value)) => Requirement::In(vec![word(value)?]),
        Some(("!=", value)) => Requirement::NotIn(vec![word(value)?]),
        Some(("in", values)) => Requirement::In(list(values)?),
        Some(("notin", values)) => Requirement::NotIn(list(values)?),
        Some((">", number)) => Requirement::Above(number.trim().parse().ok()?),
        Some(("<", number)) => Requirement::Below(number.trim().parse().ok()?),
        _ => return None,
    };
    (!key.is_empty()).then(|| (key.to_owned(), test))
}

impl LabelSelector {
    pub fn matches(&self, labels: &BTreeMap<&str, &str>) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = labels.get(key.as_str());
            let is_among = |values: &[String]| value.is_some_and(|value| values.iter().any(|each| each == value));
            let number = value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Requirement::In(values) => is_among(values),
                Requirement::NotIn(values) => !is_among(values),
                Requirement::Exists => value.is_some(),
                Requirement::Absent => value.is_none(),
                Requirement::Above(bound) => number.is_some_and(|number| number > *bound),
                Requirement::Below(bound) => number.is_some_and(|number| number < *bound),
            }
        })
    }
}

/// Reads labels from a map, or from Contiv's list of keys and values.
pub fn labels(labels: &Value) -> BTreeMap<&str, &str> {
    fn text(value: &Value) -> &str {
        value.as_str().unwrap_or_default()
    }
    match labels {
        Value::Object(labels) => labels.iter().map(|(key, value)| (key.as_str(), text(value))).collect(),
        Value::Array(labels) => labels.iter().map(|label| (text(&label["key"]), text(&label["value"]))).collect(),
        _ => BTreeMap::new(),
    }
}

/// Returns whether `object` matches a field selector. Any field may be selected, whereas an API server allows only a
/// few fields for each kind.
pub fn fields_match(selector: &str, object: &Value) -> Result<bool, String> {
    let mut matches = true;
    for part in selector.split(',').filter(|part| !part.is_empty()) {
        let (path, wanted) =
            part.split_once('=').ok_or_else(|| format!("{part:?} is not a field selector; write spec.a=b"))?;
        let (path, is_negated) = path.strip_suffix('!').map_or((path, false), |path| (path, true));
        let wanted = wanted.strip_prefix('=').unwrap_or(wanted);
        let is_equal = match path.split('.').fold(object, |value, name| &value[name]) {
            Value::Null => ["", "false", "0"].contains(&wanted),
            Value::String(text) => text == wanted,
            other => wanted.parse().is_ok_and(|wanted: Value| wanted == *other),
        };
        matches &= is_equal != is_negated;
    }
    Ok(matches)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn label_selectors_read_as_kubectl_reads_them() {
        let matches = |text: &str| {
            text.parse()
                .map(|selector: LabelSelector| selector.matches(&[("a.io/b", "x"), ("n", "5"), ("e", "")].into()))
        };
        for text in ["", "a.io/b=x", "a.io/b == x , n", "z!=x", "n in (4, 5),!z", "z notin (x)", "n>4,n<6", "e="] {
            assert_eq!(matches(text), Ok(true), "{text}");
        }
        for text in ["a.io/b!=x", "z", "!n", "n notin (5,6)", "z in (x)", "z=", "n=5,e=x", "a.io/b>0"] {
            assert_eq!(matches(text), Ok(false), "{text}");
        }
        for text in ["=x", "n=5,", "n in 5", "n in (5", "n 5", "!", "!n=5", "n>x", "n=é"] {
            assert!(matches(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_field_that_is_absent_is_empty_or_false() {
        let matches = |text| fields_match(text, &json!({"spec": {"a": "x", "on": true}}));
        assert_eq!(matches("spec.a==x,spec.on=true,spec.b=,spec.off=false,spec.a!=y"), Ok(true));
        assert_eq!([matches("spec.a=y"), matches("spec.b!=")], [Ok(false), Ok(false)]);
        assert!(matches("spec.a").is_err());
    }
}
