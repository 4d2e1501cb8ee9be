//! Synthetic lengths, fitted to the context.

use std::fmt;

use anyhow::{Result, bail};

use super::length::Length;
use super::spec::{Prefix, WorkloadSpec};
use crate::engine::Knob::MaxLen;

/// No context is this long.
pub const MOST_TOKENS: u32 = 100_000_000;

/// Shortest and longest lengths. The input is the whole first prompt, shared prefix included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenBudget {
    pub input: (u32, u32),
    pub output: (u32, u32),
    pub prefix: Prefix,
    /// The most that a conversation's later turns and their answers add.
    pub later: u32,
}

impl TokenBudget {
    pub fn new(spec: &WorkloadSpec, context: Option<u32>) -> Result<TokenBudget> {
        let output = match spec.output.as_ref().and_then(Length::bounds) {
            _ if !spec.generates() => (0, 0),
            Some(bounds) => bounds,
            None => bail!("output-len needs a number or a range"),
        };
        let turns = spec.conversations.as_ref().and_then(|it| it.turns.as_ref());
        let later = turns
            .and_then(|(turns, length)| {
                Some((turns.bounds()?.1 - 1).saturating_mul(length.bounds()?.1 + output.1))
            })
            .unwrap_or(0);
        if later > MOST_TOKENS {
            bail!("a conversation could grow beyond {MOST_TOKENS} tokens; lower turns or turn-len");
        }
        let longest = output.1 + later;
        let input = match (&spec.input, context) {
            (Some(length), _) if let Some(bounds) = length.bounds() => bounds,
            (Some(Length::Max), Some(context)) if context > longest => {
                (context - longest, context - longest)
            }
            (Some(Length::Max), Some(context)) => {
                bail!(
                    "an output of {longest} tokens leaves no room for a prompt in the context \
                     of {context} tokens; lower it or raise {MaxLen}"
                )
            }
            (Some(Length::Max), None) => {
                bail!(
                    "`input-len: max` needs the context length, and the model's \
                     config could not be read; set {MaxLen} under server.args"
                )
            }
            _ => bail!("the workload needs input-len or a dataset"),
        };
        let budget = TokenBudget {
            input,
            output,
            later,
            prefix: spec.prefix,
        };
        if let Some(misfit) = context.and_then(|context| budget.misfit(context)) {
            bail!(misfit);
        }
        Ok(budget)
    }

    pub fn longest(&self) -> u32 {
        self.input.1 + self.output.1 + self.later
    }

    /// Why the lengths do not fit a context, and what would.
    pub fn misfit(&self, context: u32) -> Option<String> {
        let (input, output, total) = (self.input.1, self.output.1, self.longest());
        if self.later > 0 {
            return (total > context).then(|| format!("the longest conversation grows to {total} tokens, more than the context of {context}; lower turns, turn-len or output-len, or raise {MaxLen}"));
        }
        let mut cures = Vec::new();
        cures.extend(
            context
                .checked_sub(output)
                .filter(|room| *room > 0)
                .map(|room| format!("input-len {room}")),
        );
        cures.extend(
            context
                .checked_sub(input)
                .filter(|room| *room > 0)
                .map(|room| format!("output-len {room}")),
        );
        cures.push(format!("{MaxLen} {total}"));
        (total > context).then(|| {
            format!(
                "input-len {input} + output-len {output} = {total} tokens, more than the \
                 context of {context}; {} would fit",
                cures.join(", or ")
            )
        })
    }
}

impl fmt::Display for TokenBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |(low, high): (u32, u32)| Length::Between(low, high);
        let prefix = (self.prefix.of(self.input.0), self.prefix.of(self.input.1));
        let unique = (self.input.0 - prefix.0, self.input.1 - prefix.1);
        write!(
            f,
            "{} in ({} shared prefix + {} unique) + {} out",
            range(self.input),
            range(prefix),
            range(unique),
            range(self.output)
        )?;
        if self.later > 0 {
            write!(f, " + up to {} in later turns", self.later)?;
        }
        Ok(())
    }
}
