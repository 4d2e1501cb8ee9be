//! One call of an engine, and what a sweep file keeps of it.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail};
use indexmap::IndexMap;
use serde_json::Value;

use super::container::Deployment;
use super::files::Files;
use super::found::Today;
use crate::config::flag_values::overlay;
use crate::config::node::Node;
use crate::config::read_flags::{Reader, from_groups, read_flags};
use crate::config::secret_signs::is_harmless;
use crate::config::{Access, references, secrets::Secrets, units};
use crate::domain::{EngineName, Flags, text};
use crate::engine::{self, Engine, Group, Knob, Role, Takes, variables};
use crate::shell::{Call, Place, Shell, Surroundings};

#[derive(Clone, Default)]
pub struct Server {
    pub engine: EngineName,
    /// What follows the program.
    pub words: Vec<String>,
    pub env: IndexMap<String, String>,
    pub dir: PathBuf,
    pub place: Place,
    pub files: Rc<Files>,
    pub deployment: Deployment,
    /// Whether only its arguments suggest that it is vLLM.
    pub is_guess: bool,
}

impl Server {
    /// The server that a call starts in the same surroundings as this one.
    pub fn started_by(&self, call: &Call) -> Option<Server> {
        let (engine, length) = engine::started_by(&call.words)?;
        let (front, words) = call.words.split_at(length);
        if words
            .iter()
            .any(|word| word.starts_with("--help") || word == "-h" || word == "--version")
        {
            return None;
        }
        let in_front = front
            .iter()
            .filter_map(|word| word.split_once('='))
            .filter(|(name, _)| variables::is_own(name) || variables::affects_engine(name));
        let mut server = Server {
            engine,
            words: words.to_vec(),
            env: call.env.clone(),
            dir: call.dir.clone(),
            place: call.place.clone(),
            ..self.clone()
        };
        server
            .env
            .extend(in_front.map(|(name, value)| (name.to_owned(), value.to_owned())));
        server.deployment.unseen += &call.unseen;
        Some(server)
    }

    fn engine(&self) -> &'static dyn Engine {
        self.engine.engine()
    }

    fn values_of(&self, flag: &str) -> Vec<String> {
        let mut groups = engine::split(&self.words).1.into_iter();
        groups
            .rfind(|(name, _)| self.engine().setting_name(name) == flag)
            .map_or(Vec::new(), |(_, values)| values)
    }

    pub fn model(&self) -> Option<String> {
        engine::split(&self.words)
            .0
            .into_iter()
            .chain(self.values_of("model"))
            .next()
    }

    pub fn serves(&self, model: &str) -> bool {
        let last_part = |name: &str| {
            name.trim_end_matches('/')
                .rsplit('/')
                .next()
                .map(str::to_lowercase)
        };
        let mut names = self
            .model()
            .into_iter()
            .chain(self.values_of("served-model-name"));
        names.any(|name| last_part(&name) == last_part(model))
    }

    fn unset(&self, word: &str) -> Option<anyhow::Error> {
        let name = references::names(word).next()?;
        Some(anyhow!(
            "{}: nothing here sets {name}, which may hold any flag; export it and try again",
            self.place
        ))
    }

    /// A flag's values, once they are known to hide no other flag. Keys and unknown addresses become references.
    fn checked(&self, shell: &Shell, (name, mut values): Group) -> Result<Group> {
        let flag = self.engine().setting_name(&name);
        let secret = match self.engine().role(&flag) {
            Role::Secret(variable) | Role::Credential(variable) => Some(variable),
            _ => None,
        };
        let has_value = !matches!(
            self.engine().takes(&flag),
            Some(Takes::Switch | Takes::Bare)
        );
        let is_list = self.engine().takes(&flag) == Some(Takes::List);
        if let Some(doubt) = shell.doubts_in(&name).next() {
            bail!("{doubt}; write that flag out");
        }
        for (place, value) in values.iter_mut().enumerate() {
            let is_own = has_value && (place == 0 || (is_list && secret.is_some()));
            let is_excused =
                is_own && (secret.is_some() || self.engine().role(&flag).is_about_access());
            if let Some(doubt) = shell
                .doubts_in(value)
                .find(|doubt| !(is_excused && doubt.is_value))
            {
                let cure = if is_own && doubt.is_value {
                    format!("the value of --{flag}")
                } else {
                    "the flags".to_owned()
                };
                bail!("{doubt}; write {cure} out");
            } else if let Some(error) = self
                .unset(value)
                .filter(|_| !is_own && value.starts_with("${"))
            {
                return Err(error);
            } else if !has_value && units::switch(value).is_none()
                || place > 0 && self.engine().takes(&flag) == Some(Takes::Value)
            {
                bail!(
                    "{}: `{}` stands after --{flag}, which takes no such value; put the model first, and remove any stray word",
                    self.place,
                    text::excerpt(value, 60)
                );
            } else if shell.doubts_in(value).next().is_some() {
                *value = format!("${{{}}}", flag.to_uppercase().replace('-', "_"));
            }
        }
        Ok((name, values))
    }

    fn flags(&self, shell: &Shell, remarks: &mut Vec<String>) -> Result<Flags> {
        let (mut leading, groups) = engine::split(&self.words);
        let doubt = leading
            .iter()
            .flat_map(|word| shell.doubts_in(word))
            .chain(shell.doubts_in(&self.deployment.unseen))
            .next();
        if let Some(doubt) = doubt {
            bail!("{doubt}");
        } else if let Some(extra) = leading.get(1) {
            let stray = || {
                anyhow!(
                    "{}: `{}` is neither the model nor a flag",
                    self.place,
                    text::excerpt(extra, 60)
                )
            };
            return Err(self.unset(extra).unwrap_or_else(stray));
        }
        let groups = groups.into_iter().map(|group| self.checked(shell, group));
        let typed = read_flags(
            self.engine(),
            &from_groups(
                &Node::at(&self.place),
                leading.pop().as_ref(),
                groups.collect::<Result<_>>()?,
            ),
        )?;
        let mut all = Flags::new();
        if let Some(path) = typed
            .get("config")
            .map(|path| self.dir.join(text::word(path)))
        {
            if shell.written.contains(&path) {
                bail!(
                    "{}: the script writes its --config file {}; give that file as the running server has it",
                    self.place,
                    path.display()
                );
            }
            let text = self.files.file(&path).ok_or_else(|| {
                anyhow!(
                    "{}: its --config file {} cannot be read here; give that file",
                    self.place,
                    path.display()
                )
            })?;
            let mut reader = Reader {
                engine: self.engine,
                dir: &self.dir,
                secrets: &mut Secrets::default(),
                access: &mut Access::default(),
                warnings: remarks,
            };
            all = reader.config_file(&text, &path)?;
        }
        overlay(&mut all, &typed);
        all.shift_remove("config");
        Ok(all)
    }

    /// Puts references in place of the keys, and the address at which clients reach it in place of the container's.
    fn protect(&self, today: &mut Today) {
        let reads_variable = self.engine().contract().reads_key_variable;
        let has_variable =
            reads_variable && self.env.contains_key(self.engine().contract().key_variable);
        let keys = match today.flags.get(Knob::ApiKey.key()) {
            Some(Value::Array(keys)) => keys.len(),
            given => usize::from(
                given.is_some()
                    || has_variable
                    || (reads_variable && self.deployment.secret.is_some()),
            ),
        };
        if let Some(secret) = self
            .deployment
            .secret
            .as_ref()
            .filter(|_| reads_variable && !has_variable && !today.flags.contains_key("api-key"))
        {
            today.remarks.push(format!("the Secret {secret} may hold {}, so a key is assumed; remove `api-key` if it does not", self.engine().contract().key_variable));
        }
        today
            .flags
            .retain(|flag, value| match self.engine().role(flag) {
                Role::Credential(variable) => {
                    *value = format!("${{{variable}}}").into();
                    true
                }
                role => !role.is_secret(),
            });
        let mut references: Vec<Value> =
            variables::api_keys(self.engine().contract().key_variable, keys)
                .map(|name| format!("${{{name}}}").into())
                .collect();
        let value = if keys > 1 {
            Some(references.into())
        } else {
            references.pop()
        };
        today
            .flags
            .extend(value.map(|value| (Knob::ApiKey.to_string(), value)));
        today.flags.extend(
            self.deployment
                .published_on
                .iter()
                .map(|address| ("host".to_owned(), address.as_str().into())),
        );
    }

    pub fn read(&self, shell: &Shell) -> Result<Today> {
        let known = |text: &Option<String>| {
            text.clone()
                .filter(|text| shell.doubts_in(text).next().is_none() && !text.contains("${"))
        };
        let mut today = Today {
            engine: self.engine,
            image: known(&self.deployment.image),
            replicas: self.deployment.replicas,
            gpu: self.deployment.gpu.clone(),
            gpus: self.deployment.gpus,
            ..Today::default()
        };
        today.flags = self.flags(shell, &mut today.remarks)?;
        let model = today
            .flags
            .shift_remove("model")
            .map(|model| text::word(&model));
        today.model = model.map(|model| {
            self.files
                .on_host(&self.dir.join(&model))
                .map_or(model, |path| path.display().to_string())
        });
        self.protect(&mut today);
        for (name, value) in &self.env {
            match shell.doubts_in(value).next() {
                _ if name == self.engine().contract().key_variable => {}
                _ if !variables::affects_engine(name) => today.other_variables.push(name.clone()),
                Some(doubt) => bail!("{doubt}; write the value of {name} out"),
                None if is_harmless(name, value) && value != &format!("${{{name}}}") => {
                    drop(today.env.insert(name.clone(), value.clone()))
                }
                None => today.other_variables.push(name.clone()),
            }
        }
        Ok(today)
    }
}
