//! Lists, branches, loops and functions. Where a condition cannot be decided, both paths are followed.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use brush_parser::ast::{
    AndOr, CaseItem, Command, CompoundCommand, CompoundList, CompoundListItem, Pipeline,
    SeparatorOperator, SourceLocation,
};

use super::conditions::{both, either};
use super::state::{ITEM_WORK, Jump, Place, Shell};
use super::syntax::parse;

/// Of branches, functions and scripts inside each other.
const MOST_DEPTH: usize = 100;
/// More rounds than a script has arguments. A longer loop is one that restarts a server.
const MOST_ROUNDS: usize = 200;

/// Whether a command succeeds, where that is known.
pub(super) type Status = Option<bool>;

impl Shell {
    /// Follows a script that is part of something else, and so has no lines of its own.
    pub fn follow(&mut self, text: &str) -> Result<()> {
        let counted = std::mem::replace(&mut self.counts_lines, false);
        let outcome = self.program(text);
        self.counts_lines = counted;
        outcome
    }

    /// Follows the script at `path`, which messages call `name`.
    pub fn follow_file(&mut self, text: &str, path: &Path, name: &str) -> Result<()> {
        let place = Place {
            origin: name.into(),
            line: 0,
        };
        let outer = (
            std::mem::replace(&mut self.place, place),
            std::mem::replace(&mut self.script, path.to_owned()),
            std::mem::replace(&mut self.counts_lines, true),
        );
        self.until(Jump::Return, |shell| shell.program(text))?;
        (self.place, self.script, self.counts_lines) = outer;
        Ok(())
    }

    fn program(&mut self, text: &str) -> Result<()> {
        self.spend(ITEM_WORK * text.len())?;
        let program = parse(text).with_context(|| self.place.to_string())?;
        let mut lists = program.complete_commands.iter();
        lists.try_for_each(|list| self.list(list).map(drop))
    }

    fn list(&mut self, list: &CompoundList) -> Result<Status> {
        self.depth += 1;
        ensure!(
            self.depth <= MOST_DEPTH,
            "{}: functions or scripts call each other without end",
            self.place
        );
        let mut status = Some(true);
        for CompoundListItem(chain, separator) in &list.0 {
            let run = |shell: &mut Self| {
                let mut status = shell.pipeline(&chain.first)?;
                for next in &chain.additional {
                    status = match next {
                        AndOr::And(next) => {
                            both(status, shell.when(status, |shell| shell.pipeline(next))?)
                        }
                        AndOr::Or(next) => either(
                            status,
                            shell.when(status.map(|it| !it), |shell| shell.pipeline(next))?,
                        ),
                    };
                }
                Ok(status)
            };
            status = match separator {
                SeparatorOperator::Sequence => run(self)?,
                SeparatorOperator::Async => self.in_subshell(run)?,
            };
        }
        self.depth -= 1;
        Ok(status)
    }

    pub(super) fn in_subshell<T>(&mut self, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (before, jumps) = (self.copy_state()?, self.jumps.len());
        let outcome = run(self);
        self.state = before;
        self.jumps.truncate(jumps);
        outcome
    }

    fn when(
        &mut self,
        holds: Status,
        run: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        self.choose(holds, run, |_| Ok(None))
    }

    fn choose(
        &mut self,
        holds: Status,
        then: impl FnOnce(&mut Self) -> Result<Status>,
        otherwise: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        match holds {
            Some(true) => then(self),
            Some(false) => otherwise(self),
            None => {
                let (before, place) = (self.copy_state()?, self.place.clone());
                otherwise(self)?;
                let other = std::mem::replace(&mut self.state, before);
                then(self)?;
                self.place = place;
                self.merge(other);
                Ok(None)
            }
        }
    }

    /// Runs something that `jump` leaves, and joins the paths that left it.
    pub(super) fn until(
        &mut self,
        jump: Jump,
        run: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let earlier = self.jumps.len();
        run(self)?;
        let left: Vec<_> = self
            .jumps
            .extract_if(earlier.., |(kind, _)| *kind == jump)
            .collect();
        left.into_iter().for_each(|(_, state)| self.merge(state));
        Ok(())
    }

    fn pipeline(&mut self, pipeline: &Pipeline) -> Result<Status> {
        let status = match &pipeline.seq[..] {
            _ if self.state.has_left => None,
            [command] => self.command(command)?,
            commands => {
                for command in commands {
                    self.in_subshell(|shell| shell.command(command))?;
                }
                None
            }
        };
        Ok(status.map(|succeeded| succeeded != pipeline.bang))
    }

    fn command(&mut self, command: &Command) -> Result<Status> {
        self.spend(ITEM_WORK)?;
        if let Some(span) = command.location().filter(|_| self.counts_lines) {
            self.place.line = span.start.line;
        }
        match command {
            Command::Simple(simple) => self.simple(simple),
            Command::Compound(compound, redirects) => {
                let mut redirects = redirects.iter().flat_map(|list| &list.0);
                redirects.try_for_each(|redirect| self.note_written(redirect))?;
                self.compound(compound)
            }
            Command::ExtendedTest(test, _) => Ok(self.extended_test(&test.expr)),
            Command::Function(function) => {
                let body = (Rc::new(function.body.0.clone()), self.place.origin.clone());
                self.functions.insert(function.fname.value.clone(), body);
                Ok(Some(true))
            }
        }
    }

    pub(super) fn compound(&mut self, command: &CompoundCommand) -> Result<Status> {
        match command {
            CompoundCommand::BraceGroup(group) => return self.list(&group.list),
            CompoundCommand::Subshell(group) => {
                return self.in_subshell(|shell| shell.list(&group.list));
            }
            CompoundCommand::IfClause(clause) => {
                let others = clause
                    .elses
                    .iter()
                    .flatten()
                    .map(|it| (it.condition.as_ref(), &it.body));
                let first = (Some(&clause.condition), &clause.then);
                self.branches(&[first].into_iter().chain(others).collect::<Vec<_>>())?;
            }
            CompoundCommand::CaseClause(clause) => {
                return self.cases(&clause.value.value, &clause.cases);
            }
            CompoundCommand::ForClause(clause) => {
                let typed = clause
                    .values
                    .iter()
                    .flatten()
                    .map(|word| word.value.as_str());
                let mut values = Vec::new();
                for typed in typed.chain(clause.values.is_none().then_some("\"$@\"")) {
                    values.extend(self.fields(typed)?);
                }
                self.until(Jump::Break, |shell| {
                    values.into_iter().try_for_each(|value| {
                        let is_sure = shell.is_known(&value).then_some(true);
                        shell.set(&clause.variable_name, vec![value]);
                        shell.round(is_sure, &clause.body.list)
                    })
                })?;
            }
            CompoundCommand::WhileClause(clause) => self.repeat(&clause.0, true, &clause.1.list)?,
            CompoundCommand::UntilClause(clause) => {
                self.repeat(&clause.0, false, &clause.1.list)?
            }
            CompoundCommand::ArithmeticForClause(clause) => {
                self.until(Jump::Break, |shell| shell.round(None, &clause.body.list))?
            }
            CompoundCommand::Arithmetic(_) | CompoundCommand::Coprocess(_) => {}
        }
        Ok(None)
    }

    fn branches(&mut self, branches: &[(Option<&CompoundList>, &CompoundList)]) -> Result<Status> {
        let [(condition, body), rest @ ..] = branches else {
            return Ok(None);
        };
        ensure!(
            branches.len() <= MOST_DEPTH,
            "{}: an `if` has too many branches",
            self.place
        );
        let holds = condition.map_or(Ok(Some(true)), |condition| self.list(condition))?;
        self.choose(
            holds,
            |shell| shell.list(body),
            |shell| shell.branches(rest),
        )
    }

    fn cases(&mut self, word: &str, cases: &[CaseItem]) -> Result<Status> {
        let [case, rest @ ..] = cases else {
            return Ok(None);
        };
        ensure!(
            cases.len() <= MOST_DEPTH,
            "{}: a `case` has too many branches",
            self.place
        );
        let each = case
            .patterns
            .iter()
            .map(|pattern| match pattern.value.as_str() {
                "*" => Some(true),
                pattern => self.matches(word, pattern),
            });
        let holds = each.fold(Some(false), either);
        let then = |shell: &mut Self| case.cmd.as_ref().map_or(Ok(None), |list| shell.list(list));
        self.choose(holds, then, |shell| shell.cases(word, rest))
    }

    fn round(&mut self, happens: Status, body: &CompoundList) -> Result<()> {
        self.until(Jump::Continue, |shell| {
            shell.when(happens, |shell| shell.list(body)).map(drop)
        })
    }

    fn repeat(
        &mut self,
        condition: &CompoundList,
        goes_on_if: bool,
        body: &CompoundList,
    ) -> Result<()> {
        self.until(Jump::Break, |shell| {
            for _ in 0..MOST_ROUNDS {
                let before = shell.copy_state()?;
                let happens = shell.list(condition)?.map(|holds| holds == goes_on_if);
                shell.round(happens, body)?;
                if happens != Some(true) || shell.state == before {
                    break;
                }
            }
            Ok(())
        })
    }
}
