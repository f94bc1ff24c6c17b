//! The CPU's attention, and its products of two views.
//!
//! Both read operands that nobody has packed, and both have two methods. A few rows are multiplied
//! straight from memory by dot products. Many rows are transposed into *panels*, in which each lane
//! belongs to one row, and share each element of the other operand.
//!
//! `attention` and `matmul` cut a node into jobs and loop over tiles, in code that is compiled once.
//! `routines` has the inner loops, which are compiled for each instruction set, and `fp16` has
//! faster ones for Arm.

mod ahead;
mod attention;
mod fp16;
mod kernels;
mod matmul;
mod routines;
mod rows;
mod scratch;
mod tiling;

pub use kernels::Kernels;
use ork_driver_api::{Cancelled, Pacer, Tensor};
use ork_graph::Operator;

impl Kernels {
    /// Runs a node of [`Operator::Attention`] or [`Operator::MatmulViews`]. The result has the same
    /// bits on any number of threads.
    ///
    /// # Safety
    /// The node has passed [`ork_graph::check::node`], and all rows of its tensors are valid.
    ///
    /// # Panics
    /// For any other operator.
    pub unsafe fn run(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        pacer: &mut Pacer,
    ) -> Result<(), Cancelled> {
        match *operator {
            Operator::Attention(parameters) => {
                // SAFETY: the caller vouches for the node.
                let node = unsafe { attention::Node::new(parameters, inputs, output) };
                attention::run(self, &node, pacer)
            }
            Operator::MatmulViews => {
                // SAFETY: as above.
                let node = unsafe { matmul::Node::new(inputs, output) };
                matmul::run(self, &node, pacer)
            }
            _ => panic!("{} is neither attention nor a product of views", operator.name()),
        }
    }
}
