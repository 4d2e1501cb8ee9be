//! Which candidates share a start, and what a shared server says about a candidate's own. Pure.

mod dedicated;
mod finalists;
mod groups;

pub use dedicated::{Cramped, as_on_dedicated_server, without_graph_gain};
pub use finalists::{corrections, finalist_task};
pub use groups::{group, is_unsupported, same_server};
