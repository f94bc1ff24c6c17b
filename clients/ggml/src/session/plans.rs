//! The splits that have been translated and prepared, so that running one again is just the call.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use ork_client::PreparedGraph;

use crate::abi::Graph;
use crate::translate::InputCopy;

/// A server alternates between a few shapes, and a model that is partly left to ggml has several
/// splits a layer.
const MOST_GRAPHS: usize = 256;
/// Enough for a dozen shapes of a 30-layer model. Each node takes some memory in the daemon.
const MOST_NODES: usize = 12_000;
/// A quota that had no room may have some by now.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(10);

/// How one split runs.
pub struct Plan {
    pub key: Key,
    pub parts: Vec<Part>,
    /// What a run adds to the count of each operator's nodes that other backends computed.
    pub elsewhere: Vec<(&'static str, i64)>,
    /// When the daemon refused one of its graphs.
    pub refused_at: Option<Instant>,
}

/// Consecutive nodes, and their translation for the daemon, unless they are left to ggml.
pub struct Part {
    pub nodes: Range<usize>,
    pub translation: Option<PreparedTranslation>,
}

pub struct PreparedTranslation {
    pub graph: PreparedGraph,
    pub copies: Vec<InputCopy>,
}

/// What a split is recognised by.
#[derive(Clone, Copy)]
pub struct Key {
    number: Option<u64>,
    fingerprint: u64,
}

/// The latest used comes first.
#[derive(Default)]
pub struct Plans(VecDeque<Plan>);

impl Plans {
    /// Takes a split's plan out, or else gives the key for a new one.
    pub fn take(&mut self, graph: Graph) -> Result<Plan, Key> {
        let number = graph.number;
        if let Some(plan) = self.take_where(|key| number.is_some() && key.number == number) {
            return Ok(plan);
        }
        let key = Key { number, fingerprint: graph.fingerprint() };
        let plan = self.take_where(|other| other.fingerprint == key.fingerprint);
        plan.map(|plan| Plan { key, ..plan }).ok_or(key)
    }

    /// Keeps a plan that has just run, and drops the oldest if there are too many.
    pub fn put(&mut self, plan: Plan) {
        self.0.push_front(plan);
        let (mut graphs, mut nodes) = (0, 0);
        let is_within_limits = |plan: &&Plan| {
            graphs += plan.parts.len().max(1);
            nodes += plan.parts.last().map_or(0, |part| part.nodes.end);
            graphs <= MOST_GRAPHS && nodes <= MOST_NODES
        };
        let kept = self.0.iter().take_while(is_within_limits).count();
        self.0.truncate(kept.max(1));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn take_where(&mut self, matches: impl Fn(Key) -> bool) -> Option<Plan> {
        let plan = self.0.remove(self.0.iter().position(|plan| matches(plan.key))?);
        plan.filter(|plan| plan.refused_at.is_none_or(|at| at.elapsed() < REFUSAL_LIFETIME))
    }
}
