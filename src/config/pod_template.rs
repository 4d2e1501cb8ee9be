//! The pod that serves the model today, as a manifest describes it.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::inputs::value_digest;
use super::node::{Node, read_text};

/// Parts of the names under which device plugins offer accelerators.
const ACCELERATORS: [&str; 5] = ["gpu", "/mig-", "/tpu", "/gaudi", "/neuron"];

#[derive(Clone, Debug)]
pub struct PodTemplate {
    /// Of the object that holds it.
    pub namespace: Option<String>,
    pub metadata: Value,
    /// Without its containers.
    pub spec: Value,
    /// The server's.
    pub container: Value,
    /// The labels by which the file's objects select pods, each with the object's kind and name.
    selectors: Vec<(String, Map<String, Value>)>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn title(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    format!(
        "the {} {}",
        text(&object["kind"]),
        text(&object["metadata"]["name"])
    )
}

fn objects(path: &Path) -> Result<Vec<Value>> {
    let documents = Node::parse_manifests(&read_text(path)?, &path.display().to_string())?;
    let each = documents
        .into_iter()
        .map(|it| match it["items"].as_array() {
            Some(listed) => listed.clone(),
            None => vec![it],
        });
    Ok(each.flatten().filter(|it| it["kind"].is_string()).collect())
}

/// A Pod, or whatever has its form at any depth. KServe's runtimes have it too, but no pod is made from them alone.
fn pods(value: &Value) -> Vec<&Value> {
    match value {
        _ if value["kind"]
            .as_str()
            .is_some_and(|it| it.ends_with("ServingRuntime")) =>
        {
            Vec::new()
        }
        _ if value["spec"]["containers"].is_array() => vec![value],
        Value::Object(fields) => fields.values().flat_map(pods).collect(),
        Value::Array(values) => values.iter().flat_map(pods).collect(),
        _ => Vec::new(),
    }
}

fn selector(object: &Value) -> Option<(String, Map<String, Value>)> {
    let selector = &object["spec"]["selector"];
    let labels = selector
        .get("matchLabels")
        .unwrap_or(selector)
        .as_object()?;
    (!labels.is_empty()).then(|| (title(object), labels.clone()))
}

impl PodTemplate {
    /// For a sweep that names only an image.
    pub fn bare() -> PodTemplate {
        PodTemplate {
            namespace: None,
            metadata: json!({}),
            // A Service named like the engine would set the variable of its port.
            spec: json!({"enableServiceLinks": false}),
            container: json!({"name": "server"}),
            selectors: Vec::new(),
        }
    }

    fn all(objects: &[Value]) -> Vec<(String, PodTemplate)> {
        let mut all = Vec::new();
        for object in objects {
            for pod in pods(object) {
                let mut spec = pod["spec"].clone();
                let containers = spec["containers"].take();
                // A StatefulSet gives each pod a claim of its own.
                let claims = items(&object["spec"]["volumeClaimTemplates"]).map(|claim| {
                    let template = json!({"volumeClaimTemplate": {"spec": claim["spec"]}});
                    json!({"name": claim["metadata"]["name"], "ephemeral": template})
                });
                spec["volumes"] = items(&spec["volumes"]).cloned().chain(claims).collect();
                let template = |container: &Value| PodTemplate {
                    namespace: object["metadata"]["namespace"].as_str().map(Into::into),
                    metadata: pod["metadata"].clone(),
                    spec: spec.clone(),
                    container: container.clone(),
                    selectors: Vec::new(),
                };
                let containers = items(&containers).filter(|it| it.is_object());
                all.extend(containers.map(|it| (title(object), template(it))));
            }
        }
        all
    }

    pub fn is_in(path: &Path) -> bool {
        objects(path).is_ok_and(|objects| objects.iter().any(|it| !pods(it).is_empty()))
    }

    /// The container that is most like a server of this model.
    pub fn read(path: &Path, model: &str) -> Result<PodTemplate> {
        let (objects, name) = (objects(path)?, path.display());
        let mut all = PodTemplate::all(&objects);
        let best = all.iter().map(|(_, it)| it.likeness(model)).max();
        all.retain(|(_, it)| Some(it.likeness(model)) == best);
        let Some((_, first)) = all.first() else {
            bail!(
                "{name} has no pod template; give a Deployment or a Pod, such as `kubectl get pod NAME -o yaml` prints"
            );
        };
        if all
            .iter()
            .any(|(_, other)| other.digest() != first.digest())
        {
            let each = all.iter().take(10).map(|(object, it)| {
                format!(
                    "{} in {object}",
                    it.container["name"].as_str().unwrap_or("one")
                )
            });
            bail!(
                "{name} has several containers that may be the server: {}; give a file with only one",
                each.collect::<Vec<_>>().join(", ")
            );
        }
        ensure!(
            first.container["resources"]["claims"].is_null() || first.gpus().is_some(),
            "the server in {name} gets its GPUs by a ResourceClaim, whose size is fixed; give a pod that asks for \
             nvidia.com/gpu"
        );
        Ok(PodTemplate {
            selectors: objects.iter().filter_map(selector).collect(),
            ..first.clone()
        })
    }

    /// The strongest sign first.
    fn likeness(&self, model: &str) -> [bool; 3] {
        let given = ["command", "args", "env"].map(|key| self.container[key].to_string());
        let (given, image) = (given.concat(), self.container["image"].to_string());
        let is_in_name = |c: char| c.is_alphanumeric() || "/._-".contains(c);
        [
            self.gpus().is_some(),
            given.split(|c| !is_in_name(c)).any(|word| word == model),
            crate::engine::is_named_in(&(image + &given)),
        ]
    }

    /// The resource by which it asks for accelerators, and how many.
    pub fn gpus(&self) -> Option<(&str, u32)> {
        let resources = &self.container["resources"];
        let lists = ["limits", "requests"].map(|key| resources[key].as_object());
        let mut asked = lists.into_iter().flatten().flatten();
        let (name, count) =
            asked.find(|(name, _)| ACCELERATORS.iter().any(|it| name.contains(it)))?;
        let count = crate::domain::text::word(count).parse().unwrap_or(1);
        Some((name, count))
    }

    pub fn variable_names(&self) -> impl Iterator<Item = &str> {
        items(&self.container["env"]).filter_map(|variable| variable["name"].as_str())
    }

    /// An object of the file whose selector these labels would match.
    pub fn selecting(&self, labels: &IndexMap<String, String>) -> Option<&str> {
        let has = |(name, value): (&String, &Value)| {
            labels.get(name).is_some_and(|own| value == own.as_str())
        };
        let mut selectors = self.selectors.iter();
        let (object, _) = selectors.find(|(_, selector)| selector.iter().all(has))?;
        Some(object)
    }

    /// Of what a server gets from it. The command and the number of GPUs are the candidate's.
    pub fn digest(&self) -> String {
        let own = ["image", "env", "envFrom", "volumeMounts"].map(|key| &self.container[key]);
        let mut given = json!([own, self.spec]);
        given.sort_all_objects();
        value_digest(&given.to_string())
    }
}
