//! How the simulator refuses to start.

/// Why the server does not start, and the status with which vLLM would exit.
pub struct Refusal(pub i32, pub String);
