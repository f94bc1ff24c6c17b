//! Operations on their way to the daemon, and how they are cut into batches.

use ork_client::{MAX_BATCH_OPS, Precision};

use crate::product::{Rows, Step};

/// An operation, and the address of the tensor that its weight is part of.
#[derive(Clone, Copy)]
pub struct Job {
    pub tensor: usize,
    pub step: Step,
    pub precision: Precision,
}

/// How many of these jobs can go in one batch. ggml reuses an input's memory once it has been read,
/// but a batch must leave its inputs as they were, so that it can be run again.
pub fn batch_len(jobs: &[Job]) -> usize {
    let overwrites_an_input = |&index: &usize| {
        let output = jobs[index].step.y.span();
        let inputs = jobs[..index].iter().flat_map(|job| job.step.ids.iter().chain([&job.step.x]));
        inputs.map(Rows::span).any(|input| input.start < output.end && output.start < input.end)
    };
    let most = jobs.len().min(MAX_BATCH_OPS);
    (1..most).find(overwrites_an_input).unwrap_or(most)
}

#[cfg(test)]
mod tests {
    use ork_tensor::{ElementType, WeightSpec, WeightType};

    use super::*;
    use crate::product::Part;

    impl Job {
        /// One row of four floats at `x`, times a square weight, to `y`.
        pub fn example(tensor: usize, x: usize, y: usize) -> Self {
            let row =
                |address| Rows { address, ty: ElementType::F32, rows: 1, columns: 4, stride: 16 };
            let weight = Part::whole(WeightSpec::new(WeightType::F32, 4, 4).unwrap());
            let step = Step { weight, x: row(x), ids: None, y: row(y) };
            Self { tensor, step, precision: Precision::Auto }
        }
    }

    #[test]
    fn a_batch_ends_before_an_output_that_reuses_an_input() {
        let job = |x, y| Job::example(0, x, y);
        assert_eq!(batch_len(&[]), 0);
        assert_eq!(batch_len(&[job(0, 16), job(0, 32), job(32, 48)]), 3);
        assert_eq!(batch_len(&[job(0, 32), job(0, 48), job(32, 12)]), 2);
        let many: Vec<_> = (1..=MAX_BATCH_OPS + 1).map(|index| job(0, 16 * index)).collect();
        assert_eq!(batch_len(&many), MAX_BATCH_OPS);
    }
}
