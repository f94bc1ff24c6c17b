//! How much of a model is offered to the daemon.
//!
//! The loader asks about each matrix before it reads any, and at that point nobody can tell whether
//! the daemon has the same one already, from another program. Reserving its memory would refuse such
//! twins, and evict others' copies for nothing. So matrices are counted against the daemon's whole
//! budget. One that then finds no room is multiplied by ggml's CPU code inside the plug-in.

use foldhash::HashSet;
use ork_client::WeightSpec;

#[derive(Default)]
pub struct Allowance {
    /// By name and shape, so that loading a model again, as `--fit` does, counts nothing twice.
    promised: HashSet<(String, WeightSpec)>,
    promised_bytes: usize,
    /// The daemon's, as it was when this load began.
    budget: Option<usize>,
    declined_last_matrix: bool,
}

impl Allowance {
    /// Counts a matrix, or says why there is no room. `budget` asks the daemon, which may be away.
    pub fn promise(
        &mut self,
        name: &str,
        spec: WeightSpec,
        budget: impl FnOnce() -> Option<usize>,
    ) -> Result<(), String> {
        let matrix = (name.to_owned(), spec);
        if self.promised.contains(&matrix) {
            return Ok(());
        }
        if let Some(budget) =
            self.budget(budget).filter(|&budget| self.promised_bytes + spec.bytes() > budget)
        {
            let mebibytes = budget >> 20;
            return Err(format!(
                "the daemon's limits.memory, {mebibytes} MiB, has no room for them"
            ));
        }
        self.promised_bytes += spec.bytes();
        self.promised.insert(matrix);
        Ok(())
    }

    /// The daemon's budget, which `ask` gets once for each load.
    pub fn budget(&mut self, ask: impl FnOnce() -> Option<usize>) -> Option<usize> {
        self.budget = self.budget.or_else(ask);
        self.budget
    }

    /// Forgets the promises to models that were only tried, or have been freed.
    pub fn keep_only(&mut self, loaded: impl Iterator<Item = (String, WeightSpec)>) {
        let promised: HashSet<_> = loaded.collect();
        let promised_bytes = promised.iter().map(|(_, spec)| spec.bytes()).sum();
        *self = Self { promised, promised_bytes, ..Self::default() };
    }

    pub fn note_matrix(&mut self, is_taken: bool) {
        self.declined_last_matrix = !is_taken;
    }

    /// Small weights should stay with the matrices that are loaded beside them. Otherwise a layer
    /// that ggml multiplies would call the daemon for each of its norms.
    pub fn took_last_matrix(&self) -> bool {
        !self.declined_last_matrix
    }
}

#[cfg(test)]
mod tests {
    use ork_client::WeightType;

    use super::*;

    #[test]
    fn a_matrix_counts_once_and_only_while_it_is_loaded() {
        let spec = WeightSpec::new(WeightType::F32, 512, 512).unwrap();
        let mut allowance = Allowance::default();
        let fits = |allowance: &mut Allowance, name| {
            allowance.promise(name, spec, || Some(2 << 20)).is_ok()
        };
        assert_eq!(
            ["a", "b", "a", "c"].map(|name| fits(&mut allowance, name)),
            [true, true, true, false]
        );

        allowance.keep_only([("b".to_owned(), spec)].into_iter());
        assert_eq!(["c", "a", "b"].map(|name| fits(&mut allowance, name)), [true, false, true]);
    }
}
