//! A sweep, resolved and validated. It is stored in the run's journal, and holds no secret that is stored with it.

use std::path::PathBuf;

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use super::capacity::{Capacity, Logged};
use super::hardware::Hardware;
use super::inputs::Inputs;
use super::secrets::Secrets;
use crate::domain::Fleet;
use crate::domain::Routing;
use crate::domain::{Candidate, Flags, Slo};
use crate::engine::{DEFAULT, Engine};
use crate::rate::{Demand, Settings};
use crate::space::Auto;
use crate::space::Quality;
use crate::workload::{Workload, WorkloadSpec};

/// The simulator's profile that follows from the model's config and the GPU.
pub const DERIVED: &str = "auto";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The model and the flags are appended to `words`.
    Command {
        words: Vec<String>,
        stop_words: Option<Vec<String>>,
    },
    /// The name of a simulator profile, which may be `DERIVED`.
    Simulate(String),
    Url(Endpoint),
}

impl Target {
    pub fn is_simulated(&self) -> bool {
        match self {
            Target::Simulate(_) => true,
            Target::Command { words, .. } => words.windows(2).any(|pair| pair == ["sim", "serve"]),
            Target::Url(_) => false,
        }
    }

    /// Whatever it takes to stop it or to be let in.
    pub fn is_same_server(&self, other: &Target) -> bool {
        match (self, other) {
            (Target::Command { words, .. }, Target::Command { words: others, .. }) => {
                words == others
            }
            (Target::Url(endpoint), Target::Url(other)) => {
                (&endpoint.url, &endpoint.backends) == (&other.url, &other.backends)
            }
            _ => self == other,
        }
    }
}

/// How production's server is reached and protected. Measurements go without it, and the winner gets it back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    /// Its address and its TLS.
    pub flags: Flags,
    /// How many API keys it accepts.
    pub keys: usize,
}

/// A server that someone else runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub url: String,
    pub api_key_env: Option<String>,
    /// Values may refer to variables as `${NAME}`.
    pub headers: IndexMap<String, String>,
    pub ca_cert: Option<PathBuf>,
    pub reset_cache: bool,
    pub gpus_per_replica: Option<u32>,
    /// The replicas behind it, if it is a router.
    #[serde(default)]
    pub backends: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedWorkload {
    pub name: String,
    pub spec: WorkloadSpec,
    pub slo: Slo,
    /// Whether that stands in the workload, and not at the top of the file.
    #[serde(default)]
    pub has_own_slo: bool,
    /// Filled in before the run: the context that it was fitted to, and what identifies its dataset's rows.
    pub context: Option<u32>,
    pub fingerprint: Option<String>,
    /// Whether no prompt is made up.
    #[serde(default)]
    pub has_own_text: bool,
    #[serde(default)]
    pub logged: Logged,
    /// Absent if a replica is measured with all of its traffic to itself.
    pub fleet: Option<Fleet>,
}

impl NamedWorkload {
    pub fn demand(&self, workload: &Workload) -> Demand {
        Demand {
            slo: self.slo.clone(),
            traffic: workload.long_run().into(),
            fleet: self.fleet,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slurm {
    pub sbatch_args: Vec<String>,
    pub max_jobs: usize,
    /// Shell lines that each job runs first.
    pub setup: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kubernetes {
    /// Both are filled in when a run begins. Inside a cluster there is no context.
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// The template is not stored with the run, because its variables may be secrets.
    pub pod_from: Option<PathBuf>,
    pub image: Option<String>,
    pub max_jobs: usize,
    pub labels: IndexMap<String, String>,
    pub lease_s: f64,
    pub binary: Option<PathBuf>,
}

/// One of `servers`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedServer {
    pub target: Target,
    pub image: Option<String>,
    /// Those that all of its candidates have.
    pub flags: Flags,
    /// The id of the candidate that has today's flags, as far as they apply to it.
    pub baseline: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub name: String,
    pub model: String,
    /// The sweep file's folder. Servers run in it, so that relative paths in their flags start there.
    pub dir: PathBuf,
    /// The sweep file, from which `resume` takes the values that are not stored.
    pub file: Option<PathBuf>,
    /// Of several servers, the first's. All are commands, or all are simulated.
    pub target: Target,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub servers: IndexMap<String, NamedServer>,
    /// Absent until a run begins, and in a run that did not record them.
    pub inputs: Option<Inputs>,
    #[serde(default)]
    pub access: Access,
    pub baseline_image: Option<String>,
    pub baseline_replicas: Option<u32>,
    pub baseline_file: Option<PathBuf>,
    pub gpus: Option<Vec<String>>,
    pub hardware: Option<Hardware>,
    /// Absent until a run begins, and where there is no GPU to size it for.
    pub sizes: Option<crate::model::Sizes>,
    #[serde(default)]
    pub share_gpus: bool,
    pub parallel: Option<usize>,
    pub wait_for_gpus_s: f64,
    pub startup_timeout_s: f64,
    /// Where `gpu-memory-utilization: auto` begins, if not at all of the memory.
    pub memory_ceiling: Option<f64>,
    pub candidates: Vec<Candidate>,
    /// With it, candidates are added during the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto: Option<Auto>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quality: Option<Quality>,
    pub workloads: Vec<NamedWorkload>,
    pub search: Settings,
    #[serde(default)]
    pub reuse_server: bool,
    pub stall_timeout_s: f64,
    pub time_limit_s: Option<f64>,
    pub warm_start: Option<PathBuf>,
    pub confirm_full_node: bool,
    pub capacity: Option<Capacity>,
    pub profile: bool,
    pub slurm: Option<Slurm>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<Kubernetes>,
    pub secrets: Secrets,
    pub warnings: Vec<String>,
}

impl Sweep {
    /// A sweep without `servers` has one that has no name.
    pub fn server_names(&self) -> Vec<Option<String>> {
        let unnamed = self.servers.is_empty().then_some(None);
        self.servers
            .keys()
            .cloned()
            .map(Some)
            .chain(unnamed)
            .collect()
    }

    /// As if it had only this server, whose own baseline counts as the baseline.
    pub fn of_server(&self, name: &Option<String>) -> Sweep {
        let mut own = self.clone();
        let Some(server) = name.as_ref().and_then(|name| self.servers.get(name)) else {
            return own;
        };
        own.target = server.target.clone();
        own.candidates.retain(|it| it.server == *name);
        for candidate in &mut own.candidates {
            candidate.baseline = Some(&candidate.id) == server.baseline.as_ref();
        }
        if let Some(auto) = &mut own.auto {
            let first = self.candidates.iter().take(auto.first);
            auto.first = first.filter(|it| it.server == *name).count();
            auto.fixed = server.flags.clone();
        }
        own
    }

    pub fn by_server(&self) -> Vec<Sweep> {
        self.server_names()
            .iter()
            .map(|name| self.of_server(name))
            .collect()
    }

    fn server_of(&self, candidate: &Candidate) -> Option<&NamedServer> {
        self.servers.get(candidate.server.as_ref()?)
    }

    pub fn target_of(&self, candidate: &Candidate) -> &Target {
        self.server_of(candidate)
            .map_or(&self.target, |it| &it.target)
    }

    /// Where its server has one of its own.
    pub fn image_of(&self, candidate: &Candidate) -> Option<&str> {
        self.server_of(candidate)?.image.as_deref()
    }

    /// The engine whose flags, routes and log its server has. The simulator has vLLM's, whichever scheduler it is given.
    pub fn interface_of(&self, candidate: &Candidate) -> &'static dyn Engine {
        match self.target {
            Target::Simulate(_) => DEFAULT,
            _ => candidate.engine(),
        }
    }

    /// The most jobs at once, if a cluster runs them.
    pub fn max_jobs(&self) -> Option<usize> {
        let slurm = self.slurm.as_ref().map(|it| it.max_jobs);
        slurm.or(self.kubernetes.as_ref().map(|it| it.max_jobs))
    }

    /// Whether its servers run on other machines, whose GPUs cannot be seen from here.
    pub fn is_on_cluster(&self) -> bool {
        self.max_jobs().is_some()
    }

    /// The replicas that are measured together.
    pub fn replicas(&self) -> usize {
        match &self.target {
            Target::Url(endpoint) => endpoint.backends.len().max(1),
            _ => 1,
        }
    }

    /// The fleet in which a replica would be measured for the target under this routing. A real router needs no stand-in.
    pub fn fleet(&self, workload: usize, routing: Option<Routing>) -> Option<Fleet> {
        let (capacity, named) = (self.capacity.as_ref()?, &self.workloads[workload]);
        let fleet = capacity.fleet(
            &named.spec,
            &named.logged,
            routing.unwrap_or(capacity.routing),
        );
        fleet.filter(|_| self.replicas() == 1)
    }

    pub fn is_simulated(&self) -> bool {
        let others = self.servers.values().map(|it| &it.target);
        others.chain([&self.target]).any(Target::is_simulated)
    }

    /// Whether its simulator has a profile of its own, whatever the model and the GPUs are.
    pub fn has_fixed_profile(&self) -> bool {
        matches!(&self.target, Target::Simulate(profile) if profile != DERIVED)
    }

    /// Whether the servers were given a value for `${NAME}`.
    pub fn had_variable(&self, name: &str) -> bool {
        match &self.inputs {
            Some(inputs) => inputs.values.get(name).is_some_and(Option::is_some),
            None => self.secrets.names().any(|it| it == name) || self.secrets.get(name).is_some(),
        }
    }

    pub fn check_any_valid(&self) -> anyhow::Result<()> {
        let listed = self
            .candidates
            .iter()
            .filter(|candidate| !candidate.only_compared);
        let reasons: Option<Vec<&String>> =
            listed.map(|candidate| candidate.invalid.as_ref()).collect();
        match reasons.as_deref() {
            Some([reason, ..]) => anyhow::bail!("no candidate is valid: {reason}"),
            _ => Ok(()),
        }
    }

    /// One candidate for each model that may be started.
    pub fn models(&self) -> Vec<Candidate> {
        let mut all: IndexMap<&String, &Candidate> = self
            .candidates
            .iter()
            .rev()
            .map(|it| (&it.model, it))
            .collect();
        for name in self.auto.iter().flat_map(|auto| auto.checkpoints.keys()) {
            all.entry(name).or_insert(&self.candidates[0]);
        }
        all.into_iter()
            .map(|(name, like)| Candidate {
                model: name.clone(),
                ..like.clone()
            })
            .collect()
    }

    /// Notes how far each candidate is from the baseline.
    pub fn note_diffs(&mut self) {
        let baseline = self.candidates.iter().find(|it| it.baseline).cloned();
        let Some(first) = self.candidates.first().cloned() else {
            return;
        };
        for candidate in &mut self.candidates {
            candidate.diff = match &baseline {
                Some(baseline) => candidate.diff_from(baseline),
                None => candidate.diff_without_baseline(&first),
            };
        }
    }

    /// Every swept key, in the order of the file.
    pub fn swept_keys(&self) -> Vec<&str> {
        let keys = self
            .candidates
            .iter()
            .flat_map(|candidate| candidate.swept.keys().map(String::as_str));
        keys.collect::<IndexSet<_>>().into_iter().collect()
    }
}
