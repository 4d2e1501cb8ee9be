//! An HTTP server on loopback that answers as a test tells it to, and remembers what it was asked.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    /// In lower case, one to a line.
    pub headers: String,
    pub body: Value,
    pub at: Instant,
}

impl Request {
    pub fn generates(&self) -> bool {
        self.path.ends_with("/completions")
    }

    pub fn ids(&self) -> Vec<u64> {
        self.body["prompt"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_u64)
            .collect()
    }

    pub fn text(&self) -> &str {
        self.body["prompt"]
            .as_str()
            .or(self.body["messages"][0]["content"].as_str())
            .unwrap_or_default()
    }

    /// A token is an id or a word.
    pub fn prompt_tokens(&self) -> usize {
        self.ids().len() + self.text().split_whitespace().count()
    }

    pub fn wanted(&self) -> usize {
        self.body["max_tokens"]
            .as_u64()
            .or(self.body["max_completion_tokens"].as_u64())
            .unwrap_or(0) as usize
    }
}

pub struct Reply {
    pub status: u16,
    /// Each is sent after a pause of so many milliseconds.
    pub pieces: Vec<(u64, String)>,
    /// Whether to close the connection afterwards, without having said so.
    pub hang_up: bool,
}

impl Reply {
    pub fn json(status: u16, body: Value) -> Reply {
        Reply {
            status,
            pieces: vec![(0, body.to_string())],
            hang_up: false,
        }
    }

    pub fn events(events: impl IntoIterator<Item = (u64, Value)>) -> Reply {
        let pieces = events
            .into_iter()
            .map(|(ms, event)| (ms, format!("data: {event}\n\n")));
        Reply {
            status: 200,
            pieces: pieces.chain([(0, "data: [DONE]\n\n".to_owned())]).collect(),
            hang_up: false,
        }
    }

    /// An answer of `output` tokens after `wait_ms`, to a prompt that was counted as `prompt`.
    pub fn counted(prompt: usize, output: usize, wait_ms: u64) -> Reply {
        let token = |place| {
            (
                if place == 0 { wait_ms } else { 0 },
                json!({"choices": [{"text": "a", "delta": {"content": "a"}}]}),
            )
        };
        let usage =
            json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}});
        Reply::events((0..output).map(token).chain([(0, usage)]))
    }

    /// What a plain server of the model `m` would answer.
    pub fn usual(request: &Request) -> Reply {
        match request.path.as_str() {
            "/v1/models" => Reply::json(200, json!({"data": [{"id": "m"}]})),
            _ if request.generates() => {
                Reply::counted(request.prompt_tokens(), request.wanted(), 2)
            }
            _ => Reply::json(404, json!({"detail": "Not Found"})),
        }
    }
}

type Answer = dyn Fn(&Request) -> Option<Reply> + Send + Sync;

pub struct StandIn {
    pub url: String,
    pub port: u16,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl StandIn {
    /// Where `answer` gives nothing, the usual reply is sent.
    pub fn new(answer: impl Fn(&Request) -> Option<Reply> + Send + Sync + 'static) -> StandIn {
        StandIn::on(TcpListener::bind("127.0.0.1:0").unwrap(), None, answer)
    }

    pub fn on(
        listener: TcpListener,
        tls: Option<Arc<rustls::ServerConfig>>,
        answer: impl Fn(&Request) -> Option<Reply> + Send + Sync + 'static,
    ) -> StandIn {
        let (address, seen, answer) = (
            listener.local_addr().unwrap(),
            Arc::default(),
            Arc::new(answer),
        );
        let stand_in = StandIn {
            url: format!("http://{address}"),
            port: address.port(),
            seen: Arc::clone(&seen),
        };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (seen, answer, tls) = (Arc::clone(&seen), Arc::clone(&answer), tls.clone());
                stream.set_nodelay(true).unwrap();
                std::thread::spawn(move || match tls {
                    Some(tls) => converse(
                        rustls::StreamOwned::new(
                            rustls::ServerConnection::new(tls).unwrap(),
                            stream,
                        ),
                        &*answer,
                        &seen,
                    ),
                    None => converse(stream, &*answer, &seen),
                });
            }
        });
        stand_in
    }

    pub fn requests(&self) -> Vec<Request> {
        self.seen.lock().unwrap().clone()
    }

    pub fn generations(&self) -> Vec<Request> {
        self.requests()
            .into_iter()
            .filter(Request::generates)
            .collect()
    }

    pub fn bench(&self, flags: &str) -> String {
        format!(
            "bench --json --base-url {} --num-prompts 5 --random-input-len 20 \
             --random-output-len 3 {flags}",
            self.url
        )
    }

    /// A sweep of one rate, which takes about two seconds.
    pub fn sweep(&self, workload: &str) -> String {
        format!(
            "model: m\nserver: {{url: '{}'}}\nworkload: {{{workload}}}\nsearch: \
             {{rates: [100], max-trial-time: 0.5s}}\n",
            self.url
        )
    }
}

fn converse(stream: impl Read + Write, answer: &Answer, seen: &Mutex<Vec<Request>>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let head: Vec<String> = stream
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let (path, headers) = (
            head.first()?.split(' ').nth(1)?.to_owned(),
            head.join("\n").to_lowercase(),
        );
        let length = headers
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).ok()?;
        let request = Request {
            path,
            headers,
            body: serde_json::from_slice(&body).unwrap_or_default(),
            at: Instant::now(),
        };
        seen.lock().unwrap().push(request.clone());
        let reply = answer(&request).unwrap_or_else(|| Reply::usual(&request));
        let length: usize = reply.pieces.iter().map(|(_, piece)| piece.len()).sum();
        let head = format!(
            "HTTP/1.1 {} X\r\ncontent-type: text/event-stream\r\ncontent-length: {length}\r\n\r\n",
            reply.status
        );
        for (pause_ms, piece) in [(0, head)].into_iter().chain(reply.pieces) {
            std::thread::sleep(Duration::from_millis(pause_ms));
            stream
                .get_mut()
                .write_all(piece.as_bytes())
                .and_then(|()| stream.get_mut().flush())
                .ok()?;
        }
        (!reply.hang_up).then_some(())?;
    }
}
