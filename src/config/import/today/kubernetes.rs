//! The containers in Kubernetes manifests: in any pod template, and in KServe's InferenceService.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::container::{Container, Deployment};
use super::files::Source;
use super::search::Search;
use crate::config::node::{Kind, Node};
use crate::config::read_flags::item_words;
use crate::config::references::expand_for_kubernetes;
use crate::shell::Shell;

/// Where KServe puts the files of `storageUri`.
const KSERVE_MODELS: &str = "/mnt/models";
/// Parts of the node labels that name a GPU, in NVIDIA's operator and at the large clouds.
const GPU_LABELS: [&str; 5] = [
    "gpu.product",
    "accelerator",
    "gpu-name",
    "gpu-type",
    "gpu.nvidia.com/",
];

struct Objects<'a>(Vec<&'a Node>);

impl<'a> Objects<'a> {
    fn named(&self, kinds: &[&str], name: &str) -> Option<&'a Node> {
        self.0.iter().copied().find(|object| {
            object
                .text_at(&["kind"])
                .is_some_and(|kind| kinds.contains(&kind.as_str()))
                && object
                    .text_at(&["metadata", "name"])
                    .is_some_and(|own| own == name)
        })
    }

    /// A Secret's values are never read.
    fn data(&self, kind: &str, name: &str) -> Option<IndexMap<String, String>> {
        let object = self.named(&[kind], name)?;
        let entries = ["data", "stringData"]
            .into_iter()
            .filter_map(|key| object.find(&[key])?.entries().ok());
        let value = |key: &str, node: &Node| {
            if kind == "Secret" {
                format!("${{{key}}}")
            } else {
                node.text().unwrap_or_default()
            }
        };
        Some(
            entries
                .flatten()
                .map(|(key, node)| (key.clone(), value(key, node)))
                .collect(),
        )
    }

    fn add_variables(&self, shell: &mut Shell, spec: &Node, container: &mut Container) {
        let missing = |shell: &mut Shell, node: &Node, name: &str, is_value| {
            shell.move_to(node.place());
            shell.doubt(
                format!("the ConfigMap {name} is not in this file; add it as another document"),
                is_value,
            )
        };
        for source in spec.list_at(&["envFrom"]) {
            let prefix = source.text_at(&["prefix"]).unwrap_or_default();
            for (kind, key) in [("ConfigMap", "configMapRef"), ("Secret", "secretRef")] {
                let Some(name) = source.text_at(&[key, "name"]) else {
                    continue;
                };
                match self.data(kind, &name) {
                    Some(data) => container.env.extend(
                        data.into_iter()
                            .map(|(key, value)| (prefix.clone() + &key, value)),
                    ),
                    None if kind == "Secret" => container.deployment.secret = Some(name),
                    None => container.deployment.unseen += &missing(shell, source, &name, false),
                }
            }
        }
        for variable in spec.list_at(&["env"]) {
            let Some(name) = variable.text_at(&["name"]) else {
                continue;
            };
            let in_map = |part: &str| variable.text_at(&["valueFrom", "configMapKeyRef", part]);
            let value = match in_map("name").zip(in_map("key")) {
                Some((map, key)) => self
                    .data("ConfigMap", &map)
                    .and_then(|data| data.get(&key).cloned())
                    .unwrap_or_else(|| missing(shell, variable, &map, true)),
                None if variable.find(&["valueFrom"]).is_some() => format!("${{{name}}}"),
                None => expand_for_kubernetes(
                    &variable.text_at(&["value"]).unwrap_or_default(),
                    |name| container.env.get(name),
                ),
            };
            container.env.insert(name, value);
        }
    }

    fn add_mounts(&self, spec: &Node, pod: &Node, container: &mut Container) {
        for mount in spec.list_at(&["volumeMounts"]) {
            let volume = pod
                .list_at(&["volumes"])
                .iter()
                .find(|volume| volume.text_at(&["name"]) == mount.text_at(&["name"]));
            let data = volume.and_then(|volume| {
                self.data("ConfigMap", &volume.text_at(&["configMap", "name"])?)
            });
            let path = mount.text_at(&["mountPath"]).unwrap_or_default();
            for (key, text) in data.into_iter().flatten() {
                let inside = match mount.text_at(&["subPath"]) {
                    None => Path::new(&path).join(key),
                    Some(chosen) if chosen == key => path.clone().into(),
                    Some(_) => continue,
                };
                container.mounts.push((inside, Source::Text(text)));
            }
        }
    }

    /// `specs` are laid over each other, and their arguments add up.
    fn container(
        &self,
        shell: &mut Shell,
        specs: &[&Node],
        pod: &Node,
        replicas: Option<u32>,
    ) -> Result<Container> {
        let mut container = Container {
            deployment: Deployment {
                replicas,
                gpu: gpu_name(pod),
                ..Deployment::default()
            },
            ..Container::default()
        };
        for spec in specs {
            self.add_variables(shell, spec, &mut container);
            self.add_mounts(spec, pod, &mut container);
        }
        for spec in specs {
            let words = |key: &str| -> Result<Vec<String>> {
                let typed = spec
                    .list_at(&[key])
                    .iter()
                    .map(item_words)
                    .collect::<Result<Vec<_>>>()?;
                Ok(typed
                    .concat()
                    .iter()
                    .map(|word| expand_for_kubernetes(word, |name| container.env.get(name)))
                    .collect())
            };
            let (command, args) = (words("command")?, words("args")?);
            container.entrypoint = Some(command)
                .filter(|command| !command.is_empty())
                .or(container.entrypoint);
            container.args.extend(args);
            container.place = spec
                .find(&["args"])
                .or(spec.find(&["command"]))
                .unwrap_or(spec)
                .place();
            container.image = spec.text_at(&["image"]).or(container.image);
            container.dir = spec.text_at(&["workingDir"]).map(Into::into);
            let limits = spec
                .find(&["resources", "limits"])
                .and_then(|limits| limits.entries().ok());
            let gpus = limits
                .into_iter()
                .flatten()
                .find(|(resource, _)| resource.ends_with("/gpu"));
            container.deployment.gpus = gpus.and_then(|(_, count)| count.text().ok()?.parse().ok());
        }
        Ok(container)
    }

    fn inference_service(
        &self,
        shell: &mut Shell,
        predictor: &Node,
        model: &Node,
    ) -> Result<Container> {
        let runtime = model
            .text_at(&["runtime"])
            .and_then(|name| self.named(&["ServingRuntime", "ClusterServingRuntime"], &name));
        let base = runtime.and_then(|runtime| runtime.list_at(&["spec", "containers"]).first());
        let specs: Vec<&Node> = base.into_iter().chain([model]).collect();
        let replicas = predictor
            .text_at(&["minReplicas"])
            .and_then(|count| count.parse().ok());
        let mut container = self.container(shell, &specs, predictor, replicas)?;
        let storage = model
            .text_at(&["storageUri"])
            .map(|uri| uri.trim_start_matches("hf://").to_owned());
        let mut args: Vec<String> = storage
            .iter()
            .flat_map(|model| ["--model".to_owned(), model.clone()])
            .collect();
        // Its Hugging Face runtime spreads the model over all the GPUs that it has.
        let is_own_runtime = base.is_none()
            && model
                .text_at(&["modelFormat", "name"])
                .is_some_and(|name| name == "huggingface");
        let gpus = container
            .deployment
            .gpus
            .filter(|gpus| is_own_runtime && *gpus > 1);
        args.extend(gpus.map(|gpus| format!("--tensor-parallel-size={gpus}")));
        let typed = container
            .entrypoint
            .take()
            .into_iter()
            .flatten()
            .chain(std::mem::take(&mut container.args));
        // KServe's own server takes vLLM's flags, and has other names for these.
        for word in typed
            .skip_while(|word| !word.starts_with("--"))
            .filter(|word| !word.starts_with("--backend=") && !word.contains("{{"))
        {
            let word = word
                .replace("--model_name", "--served-model-name")
                .replace("--model_id", "--model")
                .replace("--model_dir", "--model");
            args.push(word.replace(KSERVE_MODELS, storage.as_deref().unwrap_or(KSERVE_MODELS)));
        }
        (container.entrypoint, container.args) =
            (Some(vec!["vllm".to_owned(), "serve".to_owned()]), args);
        Ok(container)
    }

    /// `replicas` is the count of the nearest object around `node`.
    fn search(&self, search: &mut Search, node: &Node, replicas: Option<u32>) -> Result<()> {
        let own = ["replicas", "minReplicas"]
            .iter()
            .find_map(|key| node.text_at(&[key])?.parse().ok());
        let replicas = own.or(replicas);
        if let Some((predictor, model)) = node
            .find(&["predictor"])
            .zip(node.find(&["predictor", "model"]))
        {
            let container = self.inference_service(&mut search.shell, predictor, model)?;
            return search.container(container);
        }
        for spec in node.list_at(&["containers"]) {
            let container = self.container(&mut search.shell, &[spec], node, replicas)?;
            search.container(container)?;
        }
        match &node.kind {
            Kind::Map(entries) => entries
                .iter()
                .try_for_each(|(_, node)| self.search(search, node, replicas)),
            Kind::List(items) => items
                .iter()
                .try_for_each(|node| self.search(search, node, replicas)),
            Kind::Scalar(_) => Ok(()),
        }
    }
}

fn gpu_name(pod: &Node) -> Option<String> {
    let names_gpu = |label: &str| GPU_LABELS.iter().any(|part| label.contains(part));
    let selectors = pod
        .find(&["nodeSelector"])
        .and_then(|selector| selector.entries().ok());
    let selected = selectors
        .into_iter()
        .flatten()
        .find(|(label, _)| names_gpu(label))
        .map(|(_, value)| value);
    let terms = pod.list_at(&[
        "affinity",
        "nodeAffinity",
        "requiredDuringSchedulingIgnoredDuringExecution",
        "nodeSelectorTerms",
    ]);
    let mut rules = terms
        .iter()
        .flat_map(|term| term.list_at(&["matchExpressions"]));
    let required = rules.find(|rule| {
        rule.text_at(&["key"])
            .is_some_and(|label| names_gpu(&label))
            && rule.text_at(&["operator"]).is_some_and(|it| it == "In")
    });
    selected
        .or(required.and_then(|rule| rule.list_at(&["values"]).first()))?
        .text()
        .ok()
}

pub fn read(search: &mut Search, documents: &[Node]) -> Result<()> {
    let listed = documents
        .iter()
        .flat_map(|document| document.list_at(&["items"]));
    let objects = Objects(
        documents
            .iter()
            .filter(|document| document.find(&["items"]).is_none())
            .chain(listed)
            .collect(),
    );
    let is_server = |object: &&&Node| {
        object
            .text_at(&["kind"])
            .is_none_or(|kind| !kind.ends_with("ServingRuntime"))
    };
    objects
        .0
        .iter()
        .filter(is_server)
        .try_for_each(|object| objects.search(search, object, None))
}
