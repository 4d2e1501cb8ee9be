//! From a word as it is typed to the words that a program gets.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use brush_parser::ParserOptions;
use brush_parser::ast::{ArithmeticExpr, ArithmeticTarget, BinaryOperator};
use brush_parser::word::{
    self, BraceExpressionOrText, Parameter, ParameterExpr, ParameterTestType, SpecialParameter,
    SubstringMatchKind, TildeExpr, WordPiece, WordPieceWithSource,
};
use regex::{NoExpand, Regex};

use super::state::{ARGUMENTS, ITEM_WORK, Shell};
use super::syntax::check_brackets;
use crate::domain::text;

/// Linux passes no longer word to a program.
const LONGEST_WORD: usize = 128 << 10;
/// Patterns are matched at every place of a value, so only in one of a path's size.
const LONGEST_MATCHED: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    None,
    Double,
    /// In a Compose file, where `$$` is a dollar sign and only variables are expanded.
    Template,
}

#[derive(Default)]
struct Fields {
    done: Vec<String>,
    open: Option<String>,
}

impl Fields {
    fn close(&mut self) {
        self.done.extend(self.open.take());
    }

    fn push(&mut self, text: &str, quoting: Quoting) {
        if quoting != Quoting::None {
            return self.open.get_or_insert_default().push_str(text);
        }
        for (place, part) in text.split([' ', '\t', '\n']).enumerate() {
            if place > 0 {
                self.close();
            }
            if !part.is_empty() {
                self.open.get_or_insert_default().push_str(part);
            }
        }
    }

    fn finish(mut self) -> Vec<String> {
        self.close();
        self.done
    }
}

/// `pattern` is a shell's, and is anchored by `form`.
pub(super) fn regex_for(pattern: &str, form: fn(String) -> String) -> Option<Regex> {
    let translated = brush_parser::pattern::pattern_to_regex_str(pattern, false).ok()?;
    Regex::new(&form(translated)).ok()
}

fn trimmed(value: &str, pattern: &str, at_start: bool, longest: bool) -> Option<String> {
    let whole = regex_for(pattern, |pattern| format!("(?s)^(?:{pattern})$"))?;
    let cuts = (0..=value.len()).filter(|cut| value.is_char_boundary(*cut));
    let mut rests = cuts
        .map(|cut| value.split_at(cut))
        .filter_map(|(head, tail)| {
            let (removed, rest) = if at_start { (head, tail) } else { (tail, head) };
            whole.is_match(removed).then_some(rest)
        });
    let rest = if at_start == longest {
        rests.next_back()
    } else {
        rests.next()
    };
    Some(rest.unwrap_or(value).to_owned())
}

impl Shell {
    pub(super) fn fields(&mut self, typed: &str) -> Result<Vec<String>> {
        let braces = typed
            .contains(',')
            .then(|| word::parse_brace_expansions(typed, &ParserOptions::default()).ok()?)
            .flatten();
        let mut fields = Fields::default();
        self.put_word(typed, Quoting::None, &mut fields)?;
        if braces
            .iter()
            .flatten()
            .any(|part| matches!(part, BraceExpressionOrText::Expr(_)))
        {
            let cause = format!(
                "a shell would make several words of `{}`",
                text::excerpt(typed, 60)
            );
            fields.push(&self.doubt(cause, false), Quoting::Double);
        }
        Ok(fields.finish())
    }

    /// As on the right of an assignment, where nothing is split.
    pub fn value(&mut self, typed: &str) -> Result<String> {
        check_brackets(typed).with_context(|| self.place.to_string())?;
        let mut fields = Fields::default();
        self.put_word(typed, Quoting::Double, &mut fields)?;
        Ok(fields.finish().join(" "))
    }

    /// A value of a Compose file with its variables filled in.
    pub fn interpolate(&mut self, template: &str) -> Result<String> {
        check_brackets(template).with_context(|| self.place.to_string())?;
        let mut fields = Fields::default();
        // Compose knows neither escapes nor commands, so those signs are kept from the parser.
        for part in template.split_inclusive(['\\', '`']) {
            let body = part.trim_end_matches(['\\', '`']);
            self.put_word(body, Quoting::Template, &mut fields)?;
            fields.push(&part[body.len()..], Quoting::Template);
        }
        Ok(fields.finish().join(" "))
    }

    fn put_word(&mut self, typed: &str, quoting: Quoting, fields: &mut Fields) -> Result<()> {
        let options = ParserOptions::default();
        let pieces = match quoting {
            Quoting::Template => word::parse_heredoc(typed, &options),
            _ => word::parse(typed, &options),
        };
        // The parser's own message would quote the word, which may be a secret.
        let pieces = pieces
            .ok()
            .with_context(|| format!("{}: a word is not valid shell syntax", self.place))?;
        self.put_pieces(typed, &pieces, quoting, fields)
    }

    fn put_pieces(
        &mut self,
        typed: &str,
        pieces: &[WordPieceWithSource],
        quoting: Quoting,
        fields: &mut Fields,
    ) -> Result<()> {
        for piece in pieces {
            let source = typed
                .get(piece.start_index..piece.end_index)
                .unwrap_or(typed);
            match &piece.piece {
                WordPiece::Text(text) => {
                    fields.push(text, quoting);
                    if quoting == Quoting::None && text.contains('*') && typed.contains('/') {
                        let cause = format!(
                            "`{}` depends on which files exist",
                            text::excerpt(typed, 60)
                        );
                        fields.push(&self.doubt(cause, true), Quoting::Double);
                    }
                }
                WordPiece::SingleQuotedText(text) => fields.push(text, Quoting::Double),
                WordPiece::AnsiCQuotedText(text) if !text.contains('\\') => {
                    fields.push(text, Quoting::Double)
                }
                WordPiece::EscapeSequence(text) => {
                    fields.push(text.strip_prefix('\\').unwrap_or(text), Quoting::Double)
                }
                WordPiece::DoubleQuotedSequence(inner)
                | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    if inner.is_empty() {
                        fields.push("", Quoting::Double);
                    }
                    self.put_pieces(typed, inner, Quoting::Double, fields)?;
                }
                WordPiece::TildeExpansion(TildeExpr::Home) => {
                    self.put_word("$HOME", Quoting::Double, fields)?
                }
                WordPiece::ParameterExpansion(expression) => {
                    self.put_parameter(source, expression, quoting, fields)?
                }
                WordPiece::CommandSubstitution(_) | WordPiece::ArithmeticExpression(_)
                    if quoting == Quoting::Template =>
                {
                    fields.push(source, quoting)
                }
                WordPiece::CommandSubstitution(command)
                | WordPiece::BackquotedCommandSubstitution(command)
                    if let Some(folder) = self.folder_named_by(command) =>
                {
                    fields.push(&folder, quoting)
                }
                WordPiece::ArithmeticExpression(sum)
                    if let Some(number) = self.arithmetic(&sum.value) =>
                {
                    fields.push(&number.to_string(), quoting)
                }
                _ => self.put_computed(source, fields),
            }
            let length = fields.open.as_ref().map_or(0, String::len);
            ensure!(
                length <= LONGEST_WORD,
                "{}: a value grows beyond {} KiB",
                self.place,
                LONGEST_WORD >> 10
            );
            self.spend(source.len() + ITEM_WORK)?;
        }
        Ok(())
    }

    fn put_computed(&mut self, source: &str, fields: &mut Fields) {
        let cause = format!("only a shell could compute `{}`", text::excerpt(source, 60));
        fields.push(&self.doubt(cause, true), Quoting::Double);
    }

    /// The usual ways in which a script asks for the present folder, or for its own.
    fn folder_named_by(&self, command: &str) -> Option<String> {
        static OWN_FOLDER: LazyLock<Regex> = LazyLock::new(|| {
            let script = r"(\$\((readlink-f|realpath))?\$\{?(0|BASH_SOURCE(\[0\])?)\}?\)?";
            let folder = format!(r"dirname(--)?{script}");
            Regex::new(&format!(
                r"^({folder}|cd(--)?\$\({folder}\)[^/]*(/dev/null[^/]*)?pwd(-P)?)$"
            ))
            .expect("the pattern is valid")
        });
        let folder = match command.replace([' ', '"'], "").as_str() {
            "pwd" => self.state.dir.as_path(),
            bare if OWN_FOLDER.is_match(bare) => self.script.parent()?,
            _ => return None,
        };
        Some(folder.display().to_string())
    }

    fn arithmetic(&mut self, typed: &str) -> Option<i64> {
        let expanded = self.value(typed).ok().filter(|sum| sum.len() <= 200)?;
        self.number(&brush_parser::arithmetic::parse(&expanded).ok()?)
    }

    fn number(&self, expression: &ArithmeticExpr) -> Option<i64> {
        match expression {
            ArithmeticExpr::Literal(number) => Some(*number),
            ArithmeticExpr::Reference(ArithmeticTarget::Variable(name)) => {
                self.values(name)?.first()?.parse().ok()
            }
            ArithmeticExpr::BinaryOp(operator, left, right) => {
                let (left, right) = (self.number(left)?, self.number(right)?);
                match operator {
                    BinaryOperator::Add => left.checked_add(right),
                    BinaryOperator::Subtract => left.checked_sub(right),
                    BinaryOperator::Multiply => left.checked_mul(right),
                    BinaryOperator::Divide => left.checked_div(right),
                    BinaryOperator::Power => left.checked_pow(right.try_into().ok()?),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Its name, and its words unless nothing sets it.
    fn parameter(&self, parameter: &Parameter) -> (String, Option<Vec<String>>) {
        let item = |name: &str, index: Option<usize>| {
            Some(Vec::from_iter(self.values(name)?.get(index?).cloned()))
        };
        let all = |name: &str, joined: bool| {
            let values = self.values(name)?;
            Some(if joined {
                vec![values.join(" ")]
            } else {
                values
            })
        };
        match parameter {
            Parameter::Named(name) => (name.clone(), item(name, Some(0))),
            Parameter::NamedWithIndex { name, index } => {
                (format!("{name}[{index}]"), item(name, index.parse().ok()))
            }
            Parameter::NamedWithAllIndices { name, concatenate } => {
                (name.clone(), all(name, *concatenate))
            }
            Parameter::Positional(place) => (
                format!("${place}"),
                item(ARGUMENTS, (*place as usize).checked_sub(1)),
            ),
            Parameter::Special(SpecialParameter::AllPositionalParameters { concatenate }) => {
                ("$@".to_owned(), all(ARGUMENTS, *concatenate))
            }
            Parameter::Special(SpecialParameter::PositionalParameterCount) => (
                "$#".to_owned(),
                self.values(ARGUMENTS)
                    .map(|values| vec![values.len().to_string()]),
            ),
            Parameter::Special(special) => (format!("${special}"), None),
        }
    }

    fn put_values(
        &mut self,
        parameter: &Parameter,
        quoting: Quoting,
        fields: &mut Fields,
    ) -> Result<()> {
        let values = match self.parameter(parameter) {
            (_, Some(values)) => values,
            (name, None) if !name.contains(['$', '[']) => vec![format!("${{{name}}}")],
            (name, None) => {
                let cause = format!(
                    "`{name}` depends on how the script is called; give the call, as in --baseline 'bash SCRIPT ARGUMENTS'"
                );
                vec![self.doubt(cause, name != "$@")]
            }
        };
        let is_list = matches!(
            parameter,
            Parameter::NamedWithAllIndices { .. } | Parameter::Special(_)
        );
        if values.is_empty() && !is_list {
            fields.push("", quoting);
        }
        for (place, value) in values.iter().enumerate() {
            if place > 0 {
                fields.close();
            }
            self.spend(value.len() + ITEM_WORK * (1 + value.matches([' ', '\t', '\n']).count()))?;
            fields.push(value, quoting);
        }
        Ok(())
    }

    /// `None` if nothing sets it.
    fn is_set(&self, parameter: &Parameter, test: &ParameterTestType) -> Option<bool> {
        let values = self.parameter(parameter).1?;
        Some(match test {
            ParameterTestType::Unset => !values.is_empty(),
            ParameterTestType::UnsetOrNull => values.iter().any(|value| !value.is_empty()),
        })
    }

    fn put_parameter(
        &mut self,
        source: &str,
        expression: &ParameterExpr,
        quoting: Quoting,
        fields: &mut Fields,
    ) -> Result<()> {
        use ParameterExpr::*;
        match expression {
            Parameter {
                parameter: word::Parameter::Special(SpecialParameter::ProcessId),
                ..
            } if quoting == Quoting::Template => fields.push("$", quoting),
            Parameter {
                parameter,
                indirect: false,
            }
            | IndicateErrorIfNullOrUnset {
                parameter,
                indirect: false,
                ..
            } => self.put_values(parameter, quoting, fields)?,
            UseDefaultValues {
                parameter,
                indirect: false,
                test_type,
                default_value,
            }
            | AssignDefaultValues {
                parameter,
                indirect: false,
                test_type,
                default_value,
            } => {
                let (name, default) = (
                    self.parameter(parameter).0,
                    default_value.as_deref().unwrap_or_default(),
                );
                match self.is_set(parameter, test_type) {
                    Some(true) => return self.put_values(parameter, quoting, fields),
                    Some(false) => {}
                    None => drop(self.defaulted.insert(name.clone())),
                }
                if matches!(expression, AssignDefaultValues { .. }) {
                    let value = self.value(default)?;
                    self.set(&name, vec![value]);
                }
                fields.push("", quoting);
                self.put_word(default, quoting, fields)?;
            }
            UseAlternativeValue {
                parameter,
                indirect: false,
                test_type,
                alternative_value,
            } => match self.is_set(parameter, test_type) {
                Some(true) => self.put_word(
                    alternative_value.as_deref().unwrap_or_default(),
                    quoting,
                    fields,
                )?,
                Some(false) => fields.push("", quoting),
                None => {
                    let cause = format!(
                        "this depends on whether {} is set, and nothing here sets it",
                        self.parameter(parameter).0
                    );
                    fields.push(&self.doubt(cause, false), Quoting::Double);
                }
            },
            _ => match self.edited(expression) {
                Some(value) => fields.push(&value, quoting),
                None => self.put_computed(source, fields),
            },
        }
        Ok(())
    }

    /// A known value with a part removed or replaced, or in another letter case.
    fn edited(&mut self, expression: &ParameterExpr) -> Option<String> {
        use ParameterExpr::*;
        let known = |shell: &Self, parameter| match &shell.parameter(parameter).1?[..] {
            [value] if shell.is_known(value) && value.len() <= LONGEST_MATCHED => {
                Some(value.clone())
            }
            _ => None,
        };
        let (parameter, pattern, at_start, longest) = match expression {
            RemoveSmallestPrefixPattern {
                parameter,
                indirect: false,
                pattern,
            } => (parameter, pattern, true, false),
            RemoveLargestPrefixPattern {
                parameter,
                indirect: false,
                pattern,
            } => (parameter, pattern, true, true),
            RemoveSmallestSuffixPattern {
                parameter,
                indirect: false,
                pattern,
            } => (parameter, pattern, false, false),
            RemoveLargestSuffixPattern {
                parameter,
                indirect: false,
                pattern,
            } => (parameter, pattern, false, true),
            LowercasePattern {
                parameter,
                indirect: false,
                pattern: None,
            } => return Some(known(self, parameter)?.to_lowercase()),
            UppercasePattern {
                parameter,
                indirect: false,
                pattern: None,
            } => return Some(known(self, parameter)?.to_uppercase()),
            ReplaceSubstring {
                parameter,
                indirect: false,
                pattern,
                replacement,
                match_kind,
            } => {
                let count = match match_kind {
                    SubstringMatchKind::FirstOccurrence => 1,
                    SubstringMatchKind::Anywhere => 0,
                    _ => return None,
                };
                let (value, pattern) = (known(self, parameter)?, self.known_value(pattern)?);
                let replacement = self.known_value(replacement.as_deref().unwrap_or_default())?;
                let found = regex_for(&pattern, |pattern| pattern)?;
                return Some(
                    found
                        .replacen(&value, count, NoExpand(&replacement))
                        .into_owned(),
                );
            }
            _ => return None,
        };
        let (value, pattern) = (
            known(self, parameter)?,
            self.known_value(pattern.as_deref()?)?,
        );
        trimmed(&value, &pattern, at_start, longest)
    }

    /// One that is short enough to be matched.
    pub(super) fn known_value(&mut self, typed: &str) -> Option<String> {
        let value = self.value(typed).ok()?;
        self.spend(LONGEST_MATCHED).ok()?;
        (self.is_known(&value) && value.len() <= LONGEST_MATCHED).then_some(value)
    }
}
