//! A namespace on the node that `.ci/kubernetes` has started, and a user there who has only the shipped Role.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Ended, Scratch, wait_until};

pub const IMAGE: &str = "vllm/vllm-openai:v0.35.0";
const API_SERVER: &str = "127.0.0.1:6443";

/// Only the cluster that was started for the test is ever spoken to.
pub fn kubectl(scratch: &Scratch, line: &str) -> Ended {
    let config = std::env::var("SERVETUNE_TEST_KUBECONFIG").expect("run this under .ci/kubernetes");
    let words = shlex::split(&format!("--kubeconfig {config} {line}")).unwrap();
    scratch.launch("kubectl", &words).wait()
}

/// The user's way to the API server, with its open connections and the time until which it takes no new ones.
#[derive(Clone)]
pub struct Network(Arc<Mutex<(Vec<TcpStream>, Instant)>>);

impl Network {
    fn start() -> (Network, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let network = Network(Arc::new(Mutex::new((Vec::new(), Instant::now()))));
        let shared = network.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.0.lock().unwrap();
                if Instant::now() < state.1 {
                    continue;
                }
                let server = TcpStream::connect(API_SERVER).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || {
                        let _ = std::io::copy(&mut from, &mut to);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
                state.0.retain(|open| open.peer_addr().is_ok());
                state.0.push(client);
            }
        });
        (network, port)
    }

    pub fn cut(&self, lasting: Duration) {
        let mut state = self.0.lock().unwrap();
        state.1 = Instant::now() + lasting;
        for connection in state.0.drain(..) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }
}

pub struct Team {
    /// It holds today's `deployment.yaml`, and its processes have the user's kubeconfig.
    pub scratch: Scratch,
    pub name: String,
    pub network: Network,
}

impl Team {
    /// Each has a resource of its own for GPUs, so that tests can run side by side.
    pub fn new(name: &str, gpus: u32, sweep: &str) -> Team {
        let (scratch, (network, port)) = (Scratch::with(sweep), Network::start());
        let config = scratch.path("kubeconfig");
        let caches = scratch.path(".kube");
        let scratch = scratch
            .set("KUBECONFIG", config.display())
            .set("KUBECACHEDIR", caches.display());
        let team = Team {
            scratch,
            name: name.to_owned(),
            network,
        };
        team.admin(&format!("create namespace {name}"));
        team.admin(&format!(
            "apply -f {}/examples/kubernetes/role.yaml",
            env!("CARGO_MANIFEST_DIR")
        ));
        team.admin("create secret generic hub --from-literal token=of-production");
        team.set_gpus(gpus);

        let token = team.admin("create token servetune --duration 2h");
        let api = "client.authentication.k8s.io/v1";
        let credential =
            json!({"apiVersion": api, "kind": "ExecCredential", "status": {"token": token.trim()}});
        team.scratch
            .script("log-in", &format!("echo '{credential}'"));
        let plugin = json!({"apiVersion": api, "command": team.scratch.path("log-in"), "interactiveMode": "Never"});
        let authority = team.admin("config view -o jsonpath={..certificate-authority} --raw");
        let admin = std::path::PathBuf::from(std::env::var("SERVETUNE_TEST_KUBECONFIG").unwrap());
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "tls-server-name": "kubernetes", "certificate-authority": admin.with_file_name(authority)});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "team",
            "clusters": [{"name": "node", "cluster": cluster}],
            "users": [{"name": "user", "user": {"exec": plugin}}],
            "contexts": [{"name": "team", "context": {"cluster": "node", "user": "user", "namespace": name}}],
        });
        team.scratch.write("kubeconfig", config.to_string());
        let manifest = include_str!("../../cases/kubernetes/deployment.yaml")
            .replace("nvidia.com", &format!("{name}.test"));
        team.scratch.write("deployment.yaml", manifest);
        team
    }

    pub fn set_gpus(&self, count: u32) {
        let (resource, count) = (format!("{}.test/gpu", self.name), count.to_string());
        let patch =
            json!({"status": {"capacity": {&resource: count}, "allocatable": {&resource: count}}});
        self.admin(&format!(
            "patch node node --subresource status --patch '{patch}'"
        ));
    }

    /// A command of the cluster's administrator in this namespace.
    #[track_caller]
    pub fn admin(&self, line: &str) -> String {
        kubectl(&self.scratch, &format!("--namespace {} {line}", self.name))
            .exits(0)
            .stdout
    }

    pub fn list(&self, what: &str) -> Vec<Value> {
        let list: Value =
            serde_json::from_str(&self.admin(&format!("get {what} -o json"))).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    pub fn names(&self, what: &str) -> Vec<String> {
        let names = self.admin(&format!("get {what} -o name"));
        names.lines().map(str::to_owned).collect()
    }

    pub fn wait_for(&self, what: &str, mut holds: impl FnMut(&Team) -> bool) {
        wait_until(what, || {
            std::thread::sleep(Duration::from_millis(500));
            holds(self)
        });
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(self.names("jobs,pods --selector servetune/run"), [""; 0]);
    }
}
