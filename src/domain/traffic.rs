//! Requests as a scheduler sees them: lengths and times, without text.

/// One request's lengths in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub input: u32,
    pub output: u32,
    /// Leading prompt tokens that an earlier request also had.
    pub shared: u32,
    /// Which of the workload's prefixes it begins with.
    pub group: u32,
    /// Its place in a mix, and its place in the order of the mix's priorities.
    pub class: u8,
    pub priority: u8,
    /// Equal for the turns of one conversation, and 0 outside any.
    pub conversation: u32,
    /// Leading prompt tokens that its conversation's earlier turns had, answers included.
    pub history: u32,
    /// Between the previous turn's answer and this request.
    pub pause_s: f32,
}

impl Shape {
    pub fn follows(&self, previous: &Shape) -> bool {
        self.conversation != 0 && self.conversation == previous.conversation
    }
}

/// A long stretch of a workload, on which the performance model runs in place of the GPU.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub shapes: Vec<Shape>,
    /// Arrival times at one request a second. A conversation's turns stand together, each with the time of the first.
    pub unit_times: Vec<f64>,
}

impl Traffic {
    pub fn has_conversations(&self) -> bool {
        self.shapes.iter().any(|shape| shape.conversation != 0)
    }

    /// Quick forecasts use only the beginning, whose rate must not be off by chance. Conversations crowd each other for so
    /// long that evening out their rate would take away the worst of it.
    pub fn even_out(&mut self) {
        const PART: usize = 4000;
        if self.has_conversations() {
            return;
        }
        let (mut raw_start, mut start) = (0.0, 0.0);
        for times in self.unit_times.chunks_mut(PART) {
            let (raw_end, span) = (times[times.len() - 1], times.len() as f64);
            times.iter_mut().for_each(|time| {
                *time = start + span * (*time - raw_start) / (raw_end - raw_start)
            });
            (raw_start, start) = (raw_end, start + span);
        }
    }

    /// Over all requests, whether or not a pause comes before them, with each cut to `longest_s`.
    pub fn mean_pause_s(&self, longest_s: f64) -> f64 {
        self.shapes
            .iter()
            .map(|shape| f64::from(shape.pause_s).min(longest_s))
            .sum::<f64>()
            / self.shapes.len() as f64
    }

    /// The part of the requests that is of this class.
    pub fn share_of(&self, class: u8) -> f64 {
        let own = self.shapes.iter().filter(|shape| shape.class == class);
        own.count() as f64 / self.shapes.len() as f64
    }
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

/// The same on every machine and in every release, and no protection against forgery.
pub fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |hash, byte| mix(hash, (*byte).into()))
}

/// The `index`th number in [0, 1) of a fixed stream.
pub fn uniform(stream: u64, index: usize) -> f64 {
    (mix(stream, index as u64) >> 11) as f64 / (1u64 << 53) as f64
}
