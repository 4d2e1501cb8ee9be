//! Simple commands: assignments, the built-in commands that change variables, and calls of other scripts.

use std::path::Path;

use anyhow::Result;
use brush_parser::ast::IoFileRedirectKind::{Append, Clobber, Write};
use brush_parser::ast::{
    Assignment, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item,
    IoFileRedirectTarget, IoRedirect, SimpleCommand,
};

use super::flow::Status;
use super::state::{ARGUMENTS, Call, Jump, Shell, Variable};
use crate::domain::text;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];
const DECLARING: [&str; 5] = ["export", "declare", "typeset", "readonly", "local"];
/// Files that choose a Python environment or set up a login, and hold no setting of a server.
const ENVIRONMENTS: [&str; 7] = [
    "activate",
    "conda.sh",
    "mamba.sh",
    ".bashrc",
    ".profile",
    ".bash_profile",
    "profile",
];
/// These name a command without running it.
const QUOTING: [&str; 10] = [
    "echo", "printf", "logger", "pgrep", "pkill", "grep", "which", "type", "trap", "alias",
];

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

fn assigned(word: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    word.split_once('=').filter(|(name, _)| is_name(name))
}

impl Shell {
    fn assign(&mut self, assignment: &Assignment) -> Result<String> {
        let (AssignmentName::VariableName(name) | AssignmentName::ArrayElementName(name, _)) =
            &assignment.name;
        let mut values = if assignment.append {
            self.values(name).unwrap_or_default()
        } else {
            Vec::new()
        };
        match &assignment.value {
            AssignmentValue::Scalar(word)
                if matches!(assignment.name, AssignmentName::VariableName(_)) =>
            {
                values.resize(values.len().max(1), String::new());
                values[0] += &self.value(&word.value)?;
                self.spend(values[0].len())?;
            }
            AssignmentValue::Array(items) if items.iter().all(|(key, _)| key.is_none()) => {
                for (_, word) in items {
                    values.extend(self.fields(&word.value)?);
                }
            }
            _ => {
                values = vec![self.doubt(
                    format!("{name} is set by index or key, which is not followed"),
                    false,
                )]
            }
        }
        self.set(name, values);
        Ok(name.clone())
    }

    fn mark_exported(&mut self, name: &str) {
        if let Some(values) = self.values(name) {
            self.state.variables.insert(
                name.to_owned(),
                Variable {
                    values,
                    is_exported: true,
                },
            );
        }
    }

    pub(super) fn simple(&mut self, command: &SimpleCommand) -> Result<Status> {
        let prefix = command.prefix.iter().flat_map(|prefix| &prefix.0);
        let mut assignments = prefix.filter_map(|item| match item {
            Item::AssignmentWord(assignment, _) => Some(assignment),
            _ => None,
        });
        let suffix = command.suffix.as_ref().map_or(&[][..], |suffix| &suffix.0);
        let Some(name) = &command.word_or_name else {
            return assignments
                .try_for_each(|it| self.assign(it).map(drop))
                .map(|()| Some(true));
        };
        if DECLARING.contains(&name.value.as_str()) {
            return self.declare(&name.value, suffix).map(|()| Some(true));
        }
        let mut words = self.fields(&name.value)?;
        for item in suffix {
            match item {
                Item::Word(word) | Item::AssignmentWord(_, word) => {
                    if let Some(span) = word.loc.as_ref().filter(|_| self.counts_lines) {
                        self.place.line = span.start.line;
                    }
                    words.extend(self.fields(&word.value)?);
                }
                Item::ProcessSubstitution(..) => {
                    words.push(self.doubt("only a shell could compute `<(...)`".to_owned(), true))
                }
                Item::IoRedirect(redirect) => self.note_written(redirect)?,
            }
        }
        if let Some(span) = name.loc.as_ref().filter(|_| self.counts_lines) {
            self.place.line = span.start.line;
        }
        if command.prefix.is_none() {
            return self.call(&words);
        }
        self.in_subshell(|shell| {
            for assignment in assignments {
                let name = shell.assign(assignment)?;
                shell.mark_exported(&name);
            }
            shell.call(&words)
        })
    }

    pub(super) fn note_written(&mut self, redirect: &IoRedirect) -> Result<()> {
        if let IoRedirect::File(_, Write | Append | Clobber, IoFileRedirectTarget::Filename(file)) =
            redirect
        {
            let file = self.value(&file.value)?;
            self.written.insert(self.state.dir.join(file));
        }
        Ok(())
    }

    fn declare(&mut self, command: &str, items: &[Item]) -> Result<()> {
        let mut exports = command == "export";
        for item in items {
            if let ("local", Item::AssignmentWord(_, word) | Item::Word(word)) = (command, item) {
                let name = word.value.split(['=', '+']).next().unwrap_or_default();
                self.hidden
                    .push((name.to_owned(), self.state.variables.get(name).cloned()));
            }
            let words = match item {
                Item::AssignmentWord(assignment, _) => vec![self.assign(assignment)?],
                Item::Word(word) => self.fields(&word.value)?,
                _ => Vec::new(),
            };
            for word in words {
                let name = match assigned(&word) {
                    Some((name, value)) => {
                        self.set(name, vec![value.to_owned()]);
                        name
                    }
                    None => &word,
                };
                if self.doubts_in(name).next().is_some() {
                    self.state.unseen = name.to_owned();
                } else if name.starts_with('-') {
                    exports = (exports || name.contains('x')) && name != "-n";
                } else if exports {
                    self.mark_exported(name);
                }
            }
        }
        Ok(())
    }

    /// Follows a command whose words are final, such as a container's.
    pub fn call(&mut self, words: &[String]) -> Result<Status> {
        let Some((program, arguments)) = words.split_first() else {
            return Ok(Some(true));
        };
        if let Some((body, origin)) = self.functions.get(program).cloned() {
            let outer = std::mem::replace(&mut self.place.origin, origin);
            self.with_arguments(arguments, |shell| {
                shell.until(Jump::Return, |shell| shell.compound(&body).map(drop))
            })?;
            self.place.origin = outer;
            return Ok(None);
        }
        let texts: Vec<&str> = arguments.iter().map(String::as_str).collect();
        match (program.as_str(), &texts[..]) {
            (":" | "true", _) => {}
            ("false", _) => return Ok(Some(false)),
            ("test", test) | ("[", [test @ .., "]"]) => return Ok(self.test(test)),
            ("exit", _) => self.state.has_left = true,
            ("return", _) => self.jump(Jump::Return)?,
            ("break", _) => self.jump(Jump::Break)?,
            ("continue", _) => self.jump(Jump::Continue)?,
            ("cd", [.., folder]) => self.state.dir.push(folder),
            ("unset", names) => names.iter().for_each(|name| {
                drop(
                    self.state
                        .variables
                        .insert((*name).to_owned(), Variable::default()),
                )
            }),
            ("set", options) => self.set_options(options),
            ("shift", count) => {
                let count = count
                    .first()
                    .and_then(|count| count.parse().ok())
                    .unwrap_or(1);
                if let Some(arguments) = self.state.variables.get_mut(ARGUMENTS) {
                    arguments.values.drain(..arguments.values.len().min(count));
                }
            }
            ("read" | "mapfile" | "readarray" | "getopts", names)
            | ("printf", ["-v", names @ ..]) => {
                for name in names {
                    let marker =
                        self.doubt(format!("only running `{program}` could tell {name}"), false);
                    self.set(name, vec![marker]);
                }
                return Ok(None);
            }
            ("source" | ".", [file, ..]) => self.source(file)?,

            ("eval", _) => self.follow(&texts.join(" "))?,
            ("exec", [first, ..]) if !first.starts_with('-') => {
                self.run_program(arguments)?;
                self.state.has_left = true;
            }
            _ => return self.run_program(words).map(|()| None),
        }
        Ok(Some(true))
    }

    fn jump(&mut self, jump: Jump) -> Result<()> {
        let state = self.copy_state()?;
        self.jumps.push((jump, state));
        self.state.has_left = true;
        Ok(())
    }

    fn set_options(&mut self, options: &[&str]) {
        for (place, option) in options.iter().enumerate() {
            let previous = options[..place].last().copied().unwrap_or_default();
            if *option == "--" || !(option.starts_with(['-', '+']) || previous.ends_with('o')) {
                let arguments = options[place + usize::from(*option == "--")..].iter();
                return self.set(
                    ARGUMENTS,
                    arguments.map(|word| (*word).to_owned()).collect(),
                );
            } else if *option == "allexport" {
                self.state.exports_all = previous.starts_with('-');
            } else if option.starts_with(['-', '+']) && option.contains('a') {
                self.state.exports_all = option.starts_with('-');
            }
        }
    }

    /// Runs a function or a script, whose arguments and local variables end with it.
    fn with_arguments(
        &mut self,
        arguments: &[String],
        run: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let earlier = self.hidden.len();
        self.hidden.push((
            ARGUMENTS.to_owned(),
            self.state.variables.get(ARGUMENTS).cloned(),
        ));
        self.set(ARGUMENTS, arguments.to_vec());
        run(self)?;
        for (name, outer) in self.hidden.drain(earlier..).rev() {
            self.state.variables.shift_remove(&name);
            self.state
                .variables
                .extend(outer.map(|outer| (name, outer)));
        }
        Ok(())
    }

    fn source(&mut self, file: &str) -> Result<()> {
        if ENVIRONMENTS.contains(&file_name(file)) {
            return Ok(());
        }
        let path = self.state.dir.join(file);
        match self
            .surroundings
            .file(&path)
            .filter(|_| !self.written.contains(&path))
        {
            Some(text) => self.follow_file(&text, &path, file)?,
            None => {
                let cause = format!(
                    "`{}` may set any variable, and cannot be read here",
                    text::excerpt(file, 80)
                );
                self.state.unseen = self.doubt(cause, false);
            }
        }
        Ok(())
    }

    /// Another process, which sees only the exported variables.
    fn run_program(&mut self, words: &[String]) -> Result<()> {
        if QUOTING.contains(&file_name(&words[0])) {
            return Ok(());
        }
        let program = file_name(&words[0]);
        let edits =
            ["sed", "yq"].contains(&program) && words.iter().any(|word| word.starts_with("-i"));
        if edits || ["tee", "cp", "mv"].contains(&program) {
            self.written
                .extend(words.last().map(|file| self.state.dir.join(file)));
        }
        self.in_subshell(|shell| {
            shell
                .state
                .variables
                .retain(|_, variable| variable.is_exported);
            // Wrappers such as `env` and `sudo` take variables before the program.
            let is_wrapper = |word: &String| {
                ["env", "sudo", "nohup", "setsid", "command", "time"].contains(&file_name(word))
            };
            let front = words
                .iter()
                .take_while(|word| is_wrapper(word) || assigned(word).is_some() || *word == "-E")
                .count();
            for (name, value) in words[..front].iter().filter_map(|word| assigned(word)) {
                shell.export(name, value.to_owned());
            }
            match &words[front..] {
                [program, rest @ ..]
                    if SHELLS.contains(&file_name(program)) && shell.run_shell(rest)? =>
                {
                    Ok(())
                }
                [script, rest @ ..]
                    if script.contains('/') && shell.run_script(script, rest, true)? =>
                {
                    Ok(())
                }
                words => {
                    shell.calls.push(Call {
                        words: words.to_vec(),
                        env: shell
                            .variables()
                            .map(|(name, value)| (name.to_owned(), value))
                            .collect(),
                        dir: shell.state.dir.clone(),
                        place: shell.place.clone(),
                        unseen: shell.state.unseen.clone(),
                    });
                    Ok(())
                }
            }
        })
    }

    /// Returns whether its script could be followed.
    fn run_shell(&mut self, arguments: &[String]) -> Result<bool> {
        let is_option = |place: &usize| {
            arguments[*place].starts_with('-')
                || arguments[..*place]
                    .last()
                    .is_some_and(|last| last.ends_with('o'))
        };
        let (options, rest) =
            arguments.split_at((0..arguments.len()).take_while(is_option).count());
        let has_text = options.iter().any(|option| {
            option.starts_with('-') && !option.starts_with("--") && option.contains('c')
        });
        match rest {
            [text, named @ ..] if has_text => self
                .with_arguments(named.get(1..).unwrap_or_default(), |shell| {
                    shell.follow(text)
                })
                .map(|()| true),
            [script, arguments @ ..] => self.run_script(script, arguments, false),
            [] => Ok(false),
        }
    }

    /// Returns whether it could be followed. A file that is run by its own name may be in any language.
    fn run_script(&mut self, script: &str, arguments: &[String], by_name: bool) -> Result<bool> {
        let path = self.state.dir.join(script);
        let is_shell = |text: &String| {
            let first = text.lines().next().unwrap_or_default();
            let names_shell = first
                .split_whitespace()
                .any(|word| SHELLS.contains(&file_name(word)));
            !by_name
                || !first.starts_with("#!")
                    && Path::new(script).extension().is_some_and(|it| it == "sh")
                || names_shell
        };
        // pip may write `vllm` itself as a shell script.
        let Some(text) = self
            .surroundings
            .file(&path)
            .filter(is_shell)
            .filter(|_| !["vllm", "sglang"].contains(&file_name(script)))
        else {
            return Ok(false);
        };
        self.with_arguments(arguments, |shell| shell.follow_file(&text, &path, script))
            .map(|()| true)
    }
}
