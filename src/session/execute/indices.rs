//! One run's private, checked copies of its [`IndexLists`](crate::session::program::IndexLists).
//!
//! Row numbers and experts become addresses. A client could change one between its check and its use, and
//! so reach memory that is not its own. So each list is copied out of shared memory first, and only that copy
//! is checked and used.

use ork_driver_api::Tensor;
use ork_graph::{DataType, Operator};
use ork_planner::Step;

use super::Halt;
use super::bindings::{Bindings, Fusion};
use crate::quota::{Charge, Limit, to_usize, try_vec};
use crate::service::Service;
use crate::session::program::{IndexList, IndexSource, Program};

/// Ids up to this size are not charged, so that one client's long lists cannot make the daemon
/// refuse another's usual ones. The number of sessions bounds them.
const FREE_BYTES: usize = 256 << 10;

pub struct Indices<'r> {
    program: &'r Program,
    values: Vec<i32>,
    /// The lists of destinations in which a row comes twice.
    with_repeats: Vec<usize>,
    _charge: Option<Charge>,
}

impl<'r> Indices<'r> {
    /// Copies the lists that the graph does not compute itself.
    pub fn of_client(
        program: &'r Program,
        bindings: &Bindings,
        service: &Service,
    ) -> Result<Self, Halt> {
        let (count, lists) = (program.indices.count, &program.indices.lists);
        let bytes = count * size_of::<i32>();
        let limit = || Limit::Bytes("limits.id_memory", to_usize(service.limits().id_memory));
        let _charge =
            (bytes > FREE_BYTES).then(|| service.id_bytes.charge(bytes, limit())).transpose()?;
        let mut values = try_vec(count)?;
        values.resize(count, 0);
        let mut indices = Self { program, values, with_repeats: Vec::new(), _charge };
        for list in (0..lists.len()).filter(|&list| lists[list].step.is_none()) {
            indices.copy(list, bindings)?;
        }
        Ok(indices)
    }

    /// Copies the lists that earlier steps have computed for this one.
    pub fn copy_computed(
        &mut self,
        index: usize,
        step: &Step,
        bindings: &Bindings,
    ) -> Result<(), Halt> {
        let all = &self.program.indices;
        for (node, list) in step.nodes().filter_map(|node| Some((node, all.by_node[node]?))) {
            if (all.lists[list].step, all.lists[list].node) == (Some(index), node) {
                self.copy(list, bindings)?;
            }
        }
        Ok(())
    }

    /// Every list, one after another.
    pub fn all(&self) -> &[i32] {
        &self.values
    }

    /// A node's indices: none, if it has no list.
    pub fn of(&self, node: usize) -> &[i32] {
        self.program.indices.of(node).map_or(&[], |list| &self.values[list.range.clone()])
    }

    /// Whether a node scatters two rows to one place.
    pub fn has_repeats(&self, node: usize) -> bool {
        self.program.indices.by_node[node].is_some_and(|list| self.with_repeats.contains(&list))
    }

    fn copy(&mut self, list: usize, bindings: &Bindings) -> Result<(), Halt> {
        let IndexList { source, node, ref range, .. } = self.program.indices.lists[list];
        let values = &mut self.values[range.clone()];
        match source {
            IndexSource::Stack { rows, matrices, .. } => {
                let ids = (0..).take(matrices).cycle();
                values.chunks_mut(rows).zip(ids).for_each(|(rows, id)| rows.fill(id));
            }
            IndexSource::View { view, least, count, is_destination } => {
                let is_valid = |&id: &i32| usize::try_from(id).map_or(id >= least, |id| id < count);
                // SAFETY: the view was checked, and a list of indices is never fused away.
                let read = unsafe { read_each(bindings.tensor(&view, &Fusion::default())) };
                for (value, id) in values.iter_mut().zip(read) {
                    let Some(id) = i32::try_from(id).ok().filter(is_valid) else {
                        let whole = counted(&self.program.graph.nodes[node].operator, count);
                        return Err(Halt::BadIndex {
                            node,
                            cause: format!("id {id} is out of range: {whole}"),
                        });
                    };
                    *value = id;
                }
                if is_destination && values.chunks(view.layout.sizes[0]).any(has_repeats) {
                    self.with_repeats.push(list);
                }
            }
        }
        Ok(())
    }
}

/// Each element in order, read exactly once.
///
/// # Safety
/// The tensor is of i32 or i64, aligned, and mapped while the result lives.
unsafe fn read_each(ids: Tensor) -> impl Iterator<Item = i64> {
    let layout = *ids.layout();
    let rows = (0..layout.rows()).map(move |row| ids.row_at(layout.row_position(row)));
    let elements = rows.flat_map(move |row| {
        (0..layout.sizes[0]).map(move |column| row.wrapping_add(column * layout.strides[0]))
    });
    // SAFETY: each address is that of an element, for which the caller vouches.
    elements.map(move |element| unsafe {
        match layout.ty {
            DataType::I64 => element.cast::<i64>().read_volatile(),
            _ => element.cast::<i32>().read_volatile().into(),
        }
    })
}

fn has_repeats(ids: &[i32]) -> bool {
    let is_rising = |ids: &[i32]| ids.is_sorted_by(|a, b| a < b);
    !is_rising(ids) && {
        let mut sorted = ids.to_vec();
        sorted.sort_unstable();
        !is_rising(&sorted)
    }
}

/// What an operator's indices choose among.
fn counted(operator: &Operator, count: usize) -> String {
    match operator {
        Operator::MatmulId(_) => format!("the weight has {count} experts"),
        Operator::GetRows(_) => format!("the weight has {count} rows"),
        Operator::Scatter => format!("y has {count} rows"),
        Operator::SsmScan => format!("there are {count} states"),
        _ => format!("the table has {count} rows"),
    }
}
