//! Who sends requests: once, or turn after turn.

use crate::domain::Shape;

/// One request, before it is given words.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drawn {
    pub shape: Shape,
    /// When its caller arrives, at one request a second.
    pub unit_time: f64,
    /// The leading tokens that come from its group's prefix.
    pub prefix: u32,
    pub row: Option<usize>,
    /// How many times the dataset has been gone through. Each pass gets other words, so that reuse is not a cache hit.
    pub pass: u64,
    /// Unless 0, keys all that it shares with no other caller, so that none of that is in the cache yet.
    pub salt: u64,
    pub adapter: usize,
    /// Whether another replica of a fleet gets it, so that it only adds to the history.
    pub is_elsewhere: bool,
    /// The part of its pause that went on such turns.
    pub elsewhere_s: f32,
}

impl Drawn {
    /// With at least so many tokens from its group's prefix.
    pub fn sharing(mut self, tokens: u32) -> Drawn {
        self.prefix = self.prefix.max(tokens);
        self.shape.shared = self.prefix;
        self
    }
}

#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// Keys its own tokens, within one run.
    pub number: u64,
    /// At one request a second.
    pub unit_time: f64,
    /// In a closed loop, what is left of the pause that it is in when the trial begins.
    pub delay_s: f64,
    /// At least one, and the last reaches the server.
    pub turns: Vec<Drawn>,
    /// The one to send next.
    pub turn: usize,
    /// What the server answered to the latest turns before that, where it did.
    answers: Vec<Option<Box<str>>>,
}

impl Caller {
    pub fn new(turns: Vec<Drawn>) -> Caller {
        Caller {
            unit_time: turns[0].unit_time,
            turn: turns.iter().take_while(|drawn| drawn.is_elsewhere).count(),
            turns,
            ..Caller::default()
        }
    }

    pub fn drawn(&self) -> &Drawn {
        &self.turns[self.turn]
    }

    pub fn has_next_turn(&self) -> bool {
        self.turn + 1 < self.turns.len()
    }

    /// Moves on to the next turn that reaches the server, and returns the pause before it.
    pub fn hear(&mut self, answer: Option<String>) -> Option<f64> {
        self.has_next_turn().then(|| {
            self.answers.push(answer.map(String::into_boxed_str));
            self.turn += 1;
            while self.drawn().is_elsewhere {
                self.answers.push(None);
                self.turn += 1;
            }
            self.drawn().shape.pause_s.into()
        })
    }

    pub(super) fn answer_to(&self, turn: usize) -> Option<&str> {
        self.answers
            .get((turn + self.answers.len()).checked_sub(self.turn)?)?
            .as_deref()
    }
}
