//! Sends products that share an input in one batch, though ggml asks for them in several.
//!
//! llama.cpp rotates Q before it asks for K and V, which makes one round trip in five. So when a
//! batch has the very input of the one before, its products are remembered as that one's followers.
//! The next time they run with their leader, into spare memory, and are copied out when ggml asks.
//! A result is only used for the same weight and the same input bytes.

use std::collections::HashMap;
use std::ops::Range;

use crate::job::Job;
use crate::product::Rows;

/// The size of the spare memory.
pub const SPARE_BYTES: usize = 256 << 10;
/// With a larger input, comparing and copying cost more than the round trip.
const MOST_INPUT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Lookahead {
    /// By the address of the leading batch's first weight.
    followers: HashMap<usize, Vec<Job>>,
    leader: usize,
    input: Vec<u8>,
    /// The leader's followers that ggml has not asked for yet.
    early: Vec<Job>,
}

impl Lookahead {
    /// The input of `jobs`, if they all have the same small one.
    pub fn common_input(jobs: &[Job]) -> Option<Rows> {
        let x = jobs.first()?.step.x;
        let is_common = jobs.iter().all(|job| job.step.x == x && job.step.ids.is_none());
        (is_common && x.span().len() <= MOST_INPUT_BYTES).then_some(x)
    }

    /// Takes the jobs whose results are ready out of `jobs`, and returns the copies that deliver
    /// them. Or adds the jobs that will be asked for next, with outputs from `spare` on.
    ///
    /// `input` is the bytes of their [`Lookahead::common_input`].
    pub fn revise(
        &mut self,
        jobs: &mut Vec<Job>,
        input: &[u8],
        spare: usize,
    ) -> Vec<(Range<usize>, usize)> {
        if input != self.input || jobs[0].tensor == self.leader {
            self.lead(jobs, input, spare);
            return Vec::new();
        }
        let mut copies = Vec::new();
        jobs.retain(|job| {
            let ready = self.early.iter().position(|early| is_same_product(early, job));
            copies.extend(
                ready.map(|at| (self.early.swap_remove(at).step.y.span(), job.step.y.address)),
            );
            ready.is_none()
        });
        let followers = self.followers.entry(self.leader).or_default();
        for job in jobs {
            if followers.iter().all(|known| known.tensor != job.tensor) {
                followers.push(*job);
            }
        }
        copies
    }

    fn lead(&mut self, jobs: &mut Vec<Job>, input: &[u8], spare: usize) {
        if !self.early.is_empty() {
            // The graph has changed.
            self.followers.remove(&self.leader);
            self.early.clear();
        }
        self.leader = jobs[0].tensor;
        input.clone_into(&mut self.input);
        let (x, mut address) = (jobs[0].step.x, spare);
        for mut job in self.followers.get(&self.leader).into_iter().flatten().copied() {
            (job.step.x, job.step.y) = (x, Rows { address, rows: x.rows, ..job.step.y });
            address = job.step.y.span().end;
            if address <= spare + SPARE_BYTES && job.step.weight.spec.k == x.columns {
                self.early.push(job);
            }
        }
        jobs.extend(&self.early);
    }
}

fn is_same_product(one: &Job, other: &Job) -> bool {
    let identity = |job: &Job| (job.tensor, job.step.weight, job.step.x, job.precision);
    identity(one) == identity(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPARE: usize = 1 << 20;

    /// The weights that are sent for a request, and the copies.
    fn ask(
        lookahead: &mut Lookahead,
        weights: &[usize],
        input: u8,
    ) -> (Vec<usize>, Vec<(Range<usize>, usize)>) {
        let mut jobs: Vec<_> = weights.iter().map(|&w| Job::example(w, 0, 16 * w)).collect();
        let copies = lookahead.revise(&mut jobs, &[input; 16], SPARE);
        (jobs.iter().map(|job| job.tensor).collect(), copies)
    }

    fn trained() -> Lookahead {
        let mut lookahead = Lookahead::default();
        assert_eq!(ask(&mut lookahead, &[1], 7).0, [1]);
        assert_eq!(ask(&mut lookahead, &[2, 3], 7).0, [2, 3]);
        assert_eq!(ask(&mut lookahead, &[4], 8).0, [4]);
        assert_eq!(ask(&mut lookahead, &[1], 9).0, [1, 2, 3]);
        lookahead
    }

    #[test]
    fn followers_run_with_their_leader_and_are_copied_out() {
        let copies = vec![(SPARE..SPARE + 16, 32), (SPARE + 16..SPARE + 32, 48)];
        assert_eq!(ask(&mut trained(), &[2, 3], 9), (vec![], copies));
    }

    #[test]
    fn another_input_is_computed_afresh_and_ends_the_guessing() {
        let mut lookahead = trained();
        assert_eq!(ask(&mut lookahead, &[2, 3], 10), (vec![2, 3], vec![]));
        assert_eq!(ask(&mut lookahead, &[1], 11).0, [1]);
    }

    #[test]
    fn another_weight_is_computed_afresh() {
        assert_eq!(ask(&mut trained(), &[5], 9), (vec![5], vec![]));
    }
}
