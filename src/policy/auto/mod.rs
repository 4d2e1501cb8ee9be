//! `sweep: auto`: asks what limits the best candidate so far, and proposes the change that should help most.

mod combinations;
mod diagnosis;
mod explorer;
mod layouts;
mod line_search;
mod moves;
mod mutation;
mod opportunity;
mod parallelism;
mod surrogate;
mod symptoms;
mod untried;

pub use explorer::{Explorer, Scope};
pub use layouts::{all_setups, first_candidates, layouts};
pub use moves::possible_moves;
pub use mutation::inherit;
pub use opportunity::Proposal;
pub use untried::untried;
