//! Simulated replicas behind a real vllm-router.

use super::{Running, Scratch, free_port, page, wait_until};

pub struct Routed {
    /// The value of `server` for them.
    pub server: String,
    pub replicas: Vec<Running>,
    _router: Running,
}

/// Each replica gets one item of `flags`, and the router gets `options`.
pub fn routed(scratch: &Scratch, flags: &[&str], options: &str) -> Routed {
    let program = std::env::var("SERVETUNE_TEST_ROUTER")
        .expect("SERVETUNE_TEST_ROUTER must name vllm-router's program");
    let (replicas, urls): (Vec<_>, Vec<_>) = flags.iter().map(|own| scratch.simulator(own)).unzip();
    let (port, own_port) = (free_port(), free_port());
    let line = format!(
        "--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {own_port} --log-level warning --worker-urls {} {options}",
        urls.join(" ")
    );
    let (mut router, url) = (
        scratch.launch(&program, &shlex::split(&line).unwrap()),
        format!("http://127.0.0.1:{port}"),
    );
    wait_until("the router", || {
        assert!(router.is_alive(), "{}", router.stderr());
        page(&url, "/readiness").is_ok_and(|answer| answer.contains(" 200 "))
    });
    let server = format!("{{url: '{url}', backends: {urls:?}, reset-cache: true}}");
    Routed {
        server,
        replicas,
        _router: router,
    }
}
