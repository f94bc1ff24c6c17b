//! Time by operator, for `status --profile`.

use ork_graph::Operator;
use ork_protocol::OperatorProfile;

/// Nodes and seconds for each operator, in the order of [`Operator::NAMES`].
#[derive(Clone, Debug, Default)]
pub struct Profile([(u64, f64); Operator::NAMES.len()]);

/// An operator's place in a [`Profile`].
#[derive(Clone, Copy, Debug)]
pub struct ProfileRow(usize);

impl ProfileRow {
    pub fn of(operator: &Operator) -> Self {
        let row = Operator::NAMES.iter().position(|&name| name == operator.name());
        Self(row.expect("every operator's name is listed"))
    }
}

impl Profile {
    pub fn count(&mut self, ProfileRow(row): ProfileRow, seconds: f64) {
        self.0[row] = (self.0[row].0 + 1, self.0[row].1 + seconds);
    }

    pub fn add(&mut self, other: &Self) {
        for (mine, (calls, seconds)) in self.0.iter_mut().zip(other.0) {
            *mine = (mine.0 + calls, mine.1 + seconds);
        }
    }

    /// The operators that have run.
    pub fn report(&self) -> Vec<OperatorProfile> {
        let rows = Operator::NAMES.iter().zip(self.0).filter(|(_, (calls, _))| *calls > 0);
        rows.map(|(&name, (calls, seconds))| OperatorProfile {
            operator: name.into(),
            calls,
            seconds,
        })
        .collect()
    }
}
