//! How a server is reached: its address, headers, certificates and proxy.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use regex::Regex;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, ClientBuilder, Url};

use crate::config::Endpoint;
use crate::config::secrets::Secrets;
use crate::workload::Api;

#[derive(Clone)]
pub struct Connection {
    /// Without the API's version and without a closing slash.
    root: String,
    /// What follows the root in OpenAI's routes, such as `/v1`.
    version: String,
    /// The full URL of the one route to use, where that is not the usual one.
    route: Option<String>,
    headers: HeaderMap,
    certificates: Vec<Certificate>,
    loopback: bool,
    /// Whether to accept any certificate.
    pub insecure: bool,
    /// With a value, each request under load is named by it and a number.
    pub request_id_prefix: Option<String>,
}

fn builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("servetune/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(20))
}

/// A client for the model hub, if this machine has the certificates for one.
pub fn hub_client() -> Option<Client> {
    builder()
        .connect_timeout(Duration::from_secs(5))
        .read_timeout(Duration::from_secs(30))
        .build()
        .ok()
}

impl Connection {
    /// The URL may end at the host, at a version such as `/v1`, or at a completion route.
    pub fn new(endpoint: &Endpoint, secrets: &Secrets) -> Result<Connection> {
        let url = Url::parse(&endpoint.url)
            .ok()
            .filter(Url::has_host)
            .with_context(|| {
                format!(
                    "`{}` is not a URL such as http://127.0.0.1:8000",
                    endpoint.url
                )
            })?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "the URL may hold no password; send it in a header"
        );
        let mut root = url.as_str().trim_end_matches('/');
        for ending in ["/completions", "/chat", "/embeddings", "/rerank"] {
            root = root.strip_suffix(ending).unwrap_or(root);
        }
        static VERSION: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^(\w+://.+)(/v\d+((alpha|beta)\d*)?(/openai)?)$")
                .expect("the pattern is valid")
        });
        let (root, version) = VERSION
            .captures(root)
            .map_or((root.to_owned(), "/v1".to_owned()), |found| {
                (found[1].to_owned(), found[2].to_owned())
            });
        let mut headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let key = endpoint
            .api_key_env
            .as_ref()
            .and_then(|name| secrets.get(name))
            .map(|key| (AUTHORIZATION.to_string(), format!("Bearer {}", key.trim())));
        for (name, value) in key.into_iter().chain(
            endpoint
                .headers
                .iter()
                .map(|(name, value)| (name.clone(), secrets.expand(value))),
        ) {
            let invalid = || anyhow!("the header {name} has a character that HTTP does not allow");
            let mut value = HeaderValue::try_from(value).map_err(|_| invalid())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(&name).map_err(|_| invalid())?, value);
        }
        let certificates = endpoint.ca_cert.iter().map(|path| {
            let found = Certificate::from_pem_bundle(
                &std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
            );
            found
                .ok()
                .filter(|found| !found.is_empty())
                .with_context(|| format!("{} holds no PEM certificate", path.display()))
        });
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        Ok(Connection {
            root,
            version,
            route: ["/completions", "/embeddings", "/rerank"]
                .iter()
                .any(|ending| url.path().ends_with(ending))
                .then(|| url.to_string())
                .filter(|url| !url.contains("/v1/")),
            headers,
            certificates: certificates.collect::<Result<Vec<_>>>()?.concat(),
            loopback: host == "localhost"
                || host
                    .parse::<std::net::IpAddr>()
                    .is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified()),
            insecure: false,
            request_id_prefix: None,
        })
    }

    /// Sends requests to exactly this URL.
    pub fn with_route(self, url: String) -> Connection {
        Connection {
            route: Some(url),
            ..self
        }
    }

    pub fn url(&self, path: &str) -> String {
        match path.strip_prefix("/v1") {
            Some(route) => format!("{}{}{route}", self.root, self.version),
            None => format!("{}{path}", self.root),
        }
    }

    pub fn generation_url(&self, api: Api) -> String {
        self.route.clone().unwrap_or_else(|| self.url(api.route()))
    }

    pub fn client(&self) -> Result<Client> {
        let mut builder = builder()
            .default_headers(self.headers.clone())
            // A redirect would carry our headers to another host, and a hidden retry would hide a failure.
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            // vLLM closes idle connections after 5 s.
            .pool_idle_timeout(Duration::from_secs(3))
            .tls_danger_accept_invalid_certs(self.insecure);
        if self.loopback {
            builder = builder.no_proxy();
        }
        // Plain HTTP needs no certificates, and loading the system's takes time and may fail.
        builder = if self.root.starts_with("https") {
            builder.tls_certs_merge(self.certificates.clone())
        } else {
            builder.tls_certs_only([])
        };
        builder
            .build()
            .map_err(|error| anyhow!("cannot set up HTTP: {}", describe(&error)))
    }
}

/// The innermost cause of an error, which is the one that says what happened.
pub fn describe(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    causes.last().map(ToString::to_string).unwrap_or_default()
}

/// Each stream is an open file. Raises the limit as far as it goes, and fails if that is too few for `streams`.
pub fn raise_file_limit(streams: usize) -> Result<()> {
    const OTHER_FILES: u64 = 40;
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let allowed = hard.min(1 << 20);
    setrlimit(Resource::RLIMIT_NOFILE, allowed, hard)?;
    let needed = streams as u64 + OTHER_FILES;
    ensure!(
        allowed >= needed,
        "{streams} streams need {needed} open files, but the hard limit is {hard}; \
         raise it with `ulimit -Hn`, or lower the concurrency"
    );
    Ok(())
}
