//! Tests of strings and numbers. The answer is `None` where it depends on files, programs or unknown values.

use brush_parser::ast::{BinaryPredicate, ExtendedTestExpr, UnaryPredicate};

use super::expand::regex_for;
use super::state::Shell;

pub(super) fn both(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    match (left, right) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        _ => left.and(right),
    }
}

pub(super) fn either(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    both(left.map(|it| !it), right.map(|it| !it)).map(|it| !it)
}

fn compare(left: &str, operator: &str, right: &str) -> Option<bool> {
    let order = || {
        Some(
            left.trim()
                .parse::<i64>()
                .ok()?
                .cmp(&right.trim().parse().ok()?),
        )
    };
    Some(match operator {
        "=" | "==" => left == right,
        "!=" => left != right,
        "-eq" => order()?.is_eq(),
        "-ne" => order()?.is_ne(),
        "-lt" => order()?.is_lt(),
        "-le" => order()?.is_le(),
        "-gt" => order()?.is_gt(),
        "-ge" => order()?.is_ge(),
        _ => return None,
    })
}

impl Shell {
    /// The arguments of `test`.
    pub(super) fn test(&self, words: &[&str]) -> Option<bool> {
        match words {
            _ if !words.iter().all(|word| self.is_known(word)) => None,
            [] => Some(false),
            [word] | ["-n", word] => Some(!word.is_empty()),
            ["-z", word] => Some(word.is_empty()),
            ["!", rest @ ..] if rest.len() <= 3 => self.test(rest).map(|holds| !holds),
            [left, operator, right] => compare(left, operator, right),
            _ => None,
        }
    }

    /// Both are as they were typed. Quotes take the meaning from a pattern's signs.
    pub(super) fn matches(&mut self, word: &str, pattern: &str) -> Option<bool> {
        let (value, wanted) = (self.known_value(word)?, self.known_value(pattern)?);
        if pattern.starts_with(['"', '\'']) && pattern.ends_with(['"', '\'']) {
            return Some(value == wanted);
        }
        Some(regex_for(&wanted, |pattern| format!("(?s)^(?:{pattern})$"))?.is_match(&value))
    }

    /// What stands inside `[[ ]]`.
    pub(super) fn extended_test(&mut self, test: &ExtendedTestExpr) -> Option<bool> {
        use ExtendedTestExpr::*;
        match test {
            And(left, right) => both(self.extended_test(left), self.extended_test(right)),
            Or(left, right) => either(self.extended_test(left), self.extended_test(right)),
            Not(inner) => self.extended_test(inner).map(|holds| !holds),
            Parenthesized(inner) => self.extended_test(inner),
            UnaryTest(UnaryPredicate::StringHasZeroLength, word) => {
                Some(self.known_value(&word.value)?.is_empty())
            }
            UnaryTest(UnaryPredicate::StringHasNonZeroLength, word) => {
                Some(!self.known_value(&word.value)?.is_empty())
            }
            UnaryTest(..) => None,
            BinaryTest(BinaryPredicate::StringExactlyMatchesPattern, word, pattern) => {
                self.matches(&word.value, &pattern.value)
            }
            BinaryTest(BinaryPredicate::StringDoesNotExactlyMatchPattern, word, pattern) => self
                .matches(&word.value, &pattern.value)
                .map(|holds| !holds),
            BinaryTest(operator, left, right) => compare(
                &self.known_value(&left.value)?,
                &operator.to_string(),
                &self.known_value(&right.value)?,
            ),
        }
    }
}
