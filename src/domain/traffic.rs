//! Requests as a scheduler sees them: lengths and times, without text.

/// One request's lengths in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub input: u32,
    pub output: u32,
    /// Leading prompt tokens that an earlier request also had.
    pub shared: u32,
    /// Which of the workload's prefixes it begins with.
    pub group: u32,
}

/// A long stretch of a workload, on which the twin runs in place of the GPU.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub shapes: Vec<Shape>,
    /// Arrival times at one request a second.
    pub unit_times: Vec<f64>,
}

/// Derives an independent seed or key from two numbers (the SplitMix64 finaliser).
pub fn mix(a: u64, b: u64) -> u64 {
    let mut x = a
        .rotate_left(23)
        .wrapping_add(b.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

/// The `index`th number in [0, 1) of a fixed stream.
pub fn uniform(stream: u64, index: usize) -> f64 {
    (mix(stream, index as u64) >> 11) as f64 / (1u64 << 53) as f64
}
