//! Products with a weight, on the kernels that serve single products too.

use std::ops::Range;

use ork_driver_api::Rounding;
use ork_graph::DataType::{F32, I32};
use ork_graph::{Node, Operator, View};
use ork_tensor::Precision;

use super::chain::{Chain, ChainOp, Kind, RowSpread};
use super::{Builder, Built, Fixed};
use crate::gpu::word;
use crate::graph::launch::{Launch, Operand, X_BINDING, Y_BINDING, folded, in_array, strides};
use crate::kernel::{DispatchSizes, Kernel, Method};
use crate::output_blocks::most_panels;
use crate::stage::Form;
use crate::tactics;
use crate::weights::{GROUP, PANEL_ROWS, Panels, cut, per_buffer};

/// Every workgroup computes a source for itself, which for more columns than this takes longer
/// than a barrier.
const MOST_COLUMNS_FOR_A_SOURCE: usize = 16_384;
/// The room in `job.glsl` and in `routes.comp`.
const SOURCE_PARAMETERS: usize = 20;
const MOST_EXPERTS: usize = 1024;

struct ProductKernel {
    node: usize,
    panels: Panels,
    kernel: Kernel,
    is_routed: bool,
    /// The rounding for which its rows are checked. Sums in f32 are not, at the usual precision.
    check: Option<Rounding>,
}

/// Where a kernel gets X.
enum Input {
    /// Rows in its [`Form`].
    Rows(View),
    /// A chain that computes the one row.
    Source(Chain, RowSpread),
}

impl Builder<'_> {
    /// Products that have the same X.
    pub fn products(&mut self, nodes: &[usize]) -> Built {
        let all = &self.graph.graph.nodes;
        let x = all[nodes[0]].inputs[0];
        if !x.layout.ty.is_float() {
            return Err(self.decline("operand-type", "is a product of integers"));
        }
        let products: Vec<_> =
            nodes.iter().map(|&it| self.choose(it, nodes.len())).collect::<Built<_>>()?;
        if let Some(mut chain) = self.source(&x, &products) {
            self.chain = None;
            for product in &products {
                let spread = spread(product);
                self.multiply(product, &Input::Source(chain.clone(), spread))?;
                chain = chain.without_stores();
            }
            return Ok(());
        }
        let wants_floats = products.iter().any(|product| product.kernel.form() == Form::F32);
        let wants_halves = products.iter().any(|product| product.check.is_some());
        // With two forms, X must be stored for the second.
        let readers = if wants_floats && wants_halves { 0 } else { nodes.len() };
        let halves = wants_halves.then(|| self.stage_x(x, readers, Form::ScaledF16)).transpose()?;
        let floats = wants_floats.then(|| self.stage_x(x, readers, Form::F32)).transpose()?;
        let mut results = Vec::new();
        for product in &products {
            let x = if product.kernel.form() == Form::F32 { floats } else { halves };
            results.push(self.multiply(product, &Input::Rows(x.expect("it was staged")))?);
        }
        // These come last, so that no barrier comes between the products.
        for (product, y) in products.iter().zip(results) {
            if let Some((rounding, x)) = product.check.zip(halves) {
                self.check(product, rounding, x, y)?;
            }
        }
        Ok(())
    }

    fn choose(&mut self, index: usize, together: usize) -> Built<ProductKernel> {
        self.node = index;
        let node = &self.graph.graph.nodes[index];
        let panels = self.engine.panels(self.graph.weights[index].expect("it is a product"))?;
        let (spec, rows) = (panels.spec, node.output.layout.rows());
        let is_routed = spec.experts > 1 || matches!(node.operator, Operator::MatmulId(_));
        if is_routed
            && (spec.experts > MOST_EXPERTS || panels.count() > per_buffer(self.caps, &panels))
        {
            return Err(self.decline("too-large", "has more experts than one dispatch can bind"));
        }
        let asked = node.operator.product().expect("it is a product").precision;
        let is_high = asked.for_weights(spec.ty) != Precision::Auto;
        let can_check = self.can_hold_rows(spec.k);
        if is_high && !can_check {
            return Err(self.decline("row-too-long", "has rows that no workgroup can hold"));
        }
        let experts = spec.experts.min(rows);
        let (sizes, together) = ([rows.div_ceil(experts), spec.n], together * experts);
        let kernel =
            tactics::in_graph(self.caps, panels.format, sizes, together, can_check && !is_high);
        let check = match kernel.form() {
            Form::ScaledF16 => Some(Rounding::F16),
            _ => is_high.then_some(Rounding::F32),
        };
        self.launches.tactics.insert(index, kernel.tile.method.tactic());
        Ok(ProductKernel { node: index, panels, kernel, is_routed, check })
    }

    /// The open chain, if each of the products can run it for itself.
    fn source(&self, x: &View, products: &[ProductKernel]) -> Option<Chain> {
        let chain = self.chain_holding(x, products.len()).filter(|_| x.layout.rows() == 1)?;
        let can_run = |product: &ProductKernel| {
            let (spread, y) = (spread(product), self.graph.graph.nodes[product.node].output);
            let row_chunks = spread.threads * spread.items / 8 * 9;
            let room = self
                .caps
                .shared_bytes
                .saturating_sub(16 * (row_chunks + product.kernel.shared_chunks()));
            !product.is_routed
                && product.check.is_none()
                && product.panels.spec.n <= MOST_COLUMNS_FOR_A_SOURCE
                && chain.fits(spread, SOURCE_PARAMETERS, room)
                && !chain.operands().any(|operand| operand.view.overlaps(&y))
        };
        // One workgroup stores while others still read.
        let overwrites = |store: Operand| {
            store.writes && chain.operands().any(|it| !it.writes && it.conflicts_with(&store))
        };
        let suits = products.iter().all(can_run) && !chain.operands().any(overwrites);
        suits.then_some(chain)
    }

    /// The rows of X in a form, with any padding as part of each.
    fn stage_x(&mut self, x: View, readers: usize, form: Form) -> Built<View> {
        let (k, rows) = (x.layout.sizes[0], x.layout.rows());
        if form == Form::F32
            && self.has_chain_rows(&x, F32)
            && k.is_multiple_of(GROUP)
            && x.layout.row_stride().is_some_and(|stride| stride.is_multiple_of(16))
        {
            return self.end_chain().map(|()| x);
        }
        let staged = self.scratch(I32, &[form.pitch(k) / 4, rows]);
        let kind = if form == Form::F32 { Kind::PadF32 } else { Kind::ScaleToF16 };
        let mut op = ChainOp::new(kind, 0, &[form.pitch(k) / 16]);
        op.operands.push(Operand::write(staged));
        self.extend_chain(x, readers, &[op]).map(|()| staged)
    }

    /// Returns the evenly spaced rows that it has written.
    fn multiply(&mut self, product: &ProductKernel, x: &Input) -> Built<View> {
        self.node = product.node;
        let mut written = self.graph.graph.nodes[product.node].output;
        let is_even = written.layout.row_stride().is_some();
        self.write_output(written, (F32, is_even), |this, y| {
            written = y;
            match (product.is_routed, x) {
                (true, &Input::Rows(x)) => this.multiply_routed(product, x, y),
                _ => this.multiply_dense(product, x, y),
            }
        })?;
        Ok(written)
    }

    /// A launch for each buffer of the weight, and more if one would take too long.
    fn multiply_dense(&mut self, product: &ProductKernel, x: &Input, y: View) -> Built {
        let (ProductKernel { panels, kernel, .. }, rows) = (product, y.layout.rows());
        let panel_seconds = self.rates.kernel_seconds(kernel, panels, rows, 1);
        let buffers = cut(0..panels.count(), per_buffer(self.caps, panels));
        for part in buffers.flat_map(|buffer| cut(buffer, most_panels(panel_seconds))) {
            let y = y.part(0, part.start * PANEL_ROWS..panels.spec.n.min(part.end * PANEL_ROWS));
            let seconds = panel_seconds * part.len() as f64;
            let launch = self.kernel_launch(product, x, y, part);
            self.launch(Launch { seconds, ..launch })?;
        }
        Ok(())
    }

    fn multiply_routed(&mut self, product: &ProductKernel, x: View, y: View) -> Built {
        let (ProductKernel { panels, kernel, .. }, rows) = (product, y.layout.rows());
        let (experts, tile_rows) = (panels.spec.experts, kernel.block()[0]);
        let tiles = self.route(rows, experts, tile_rows)?;
        let mut launch = self.kernel_launch(product, &Input::Rows(x), y, 0..panels.per_expert());
        launch.program.spirv = match kernel.tile.method {
            Method::Coopmat => ork_shaders::COOPMAT_ROUTED,
            Method::Tiled => ork_shaders::TILED_ROUTED,
            _ => ork_shaders::GEMV_ROUTED,
        };
        launch.panels = Some(0..panels.count());
        launch.operands.extend(in_array([Some(Operand::read(tiles))]));
        launch.push.extend([experts, rows / x.layout.rows()]);
        launch.workgroups[0] = tiles.layout.rows();
        let count = tiles.layout.rows() * panels.per_expert();
        launch.seconds = self.rates.kernel_seconds(kernel, panels, tile_rows, count);
        self.launch(launch)
    }

    /// Sorts the rows of the node in hand into tiles that each have one expert.
    fn route(&mut self, rows: usize, experts: usize, tile_rows: usize) -> Built<View> {
        let ids = self.ids(&[rows])?;
        let key = (ids, experts, tile_rows);
        // Tiles serve again, unless a launch since has overwritten their ids.
        if let Some((tiles, seen)) = self.routes.get_mut(&key) {
            let since = &self.launches.list[std::mem::replace(seen, self.launches.list.len())..];
            let mut operands = since.iter().flat_map(|(_, launch)| &launch.operands);
            if !operands.any(|(_, it)| it.conflicts_with(&Operand::read(ids))) {
                return Ok(*tiles);
            }
        }
        let count = rows.min(rows / tile_rows + experts);
        let tiles = self.scratch(I32, &[1 + tile_rows, count]);
        let numbers = [self.start(&ids), rows, experts, tile_rows, count];
        let operands = [Operand::read(ids), Operand::write(tiles), self.flags()].map(Some);
        self.launch(Launch {
            push: [&ids.layout.sizes, &strides(&ids), &numbers[..]].concat(),
            seconds: self.traffic_seconds(rows * self.caps.usable_cores()),
            ..Launch::new(ork_shaders::ROUTES, &[self.threads()], operands)
        })?;
        self.routes.insert(key, (tiles, self.launches.list.len()));
        Ok(tiles)
    }

    fn kernel_launch(
        &self,
        product: &ProductKernel,
        x: &Input,
        y: View,
        panels: Range<usize>,
    ) -> Launch {
        let (rows, columns, y_start) = (y.layout.rows(), y.layout.sizes[0], self.start(&y));
        let (y_pitch, mut program) = (pitch(&y) / 4, product.kernel.program(self.caps));
        let is_ragged =
            product.kernel.tile.method == Method::Coopmat && (y_start | y_pitch | columns) % 4 != 0;
        program.constants.push(is_ragged.into());
        let (mut operands, x_pitch, parameters) = match x {
            Input::Rows(x) => (vec![(X_BINDING, Operand::read(*x))], pitch(x), Vec::new()),
            Input::Source(chain, spread) => {
                program.spirv = ork_shaders::GEMV_SOURCE;
                program.constants.extend(chain.constants(*spread).into_iter().map(word));
                (in_array(chain.operands().map(Some)), 0, chain.parameters())
            }
        };
        operands.push((Y_BINDING, Operand::write(y)));
        let sizes =
            DispatchSizes { rows, panels: panels.len(), x_pitch, y_start, y_pitch, columns };
        let push = [sizes.push_constants(&product.panels), parameters].concat();
        let [across, down] = product.kernel.workgroups(rows, columns);
        let (panels, workgroups) = (Some(panels), [across, down, 1]);
        Launch { program, operands, panels, push, workgroups, seconds: 0.0 }
    }

    /// The host cannot judge rows that stay on the device, so `check.comp` does.
    fn check(&mut self, product: &ProductKernel, rounding: Rounding, x: View, y: View) -> Built {
        self.node = product.node;
        let (groups, rows) = (product.panels.groups, y.layout.rows());
        let demands = self.append(Fixed::Header, F32, &[groups + 1]);
        self.launches.demands.push((product.node, demands.offset, rounding));
        let operands = [x, y, demands].map(Operand::read);
        let operands = operands.into_iter().chain([self.flags()]).map(Some);
        let of_x = [rows, groups, pitch(&x) / 16, rows / x.layout.rows()];
        self.launch(Launch {
            push: [&of_x[..], &[self.start(&y), pitch(&y) / 4, y.layout.sizes[0]]].concat(),
            workgroups: folded(rows),
            seconds: self.traffic_seconds(x.layout.elements()),
            ..Launch::new(ork_shaders::CHECK, &[], operands)
        })
    }

    /// `get_rows`.
    pub fn weight_rows(&mut self, node: &Node) -> Built {
        let panels = self.engine.panels(self.graph.weights[self.node].expect("it is a product"))?;
        if self.graph.given_ids[self.node].is_none() {
            return Err(self.decline("computed-ids", "has ids that the graph computes"));
        } else if panels.count() > per_buffer(self.caps, &panels) {
            return Err(self.decline("too-large", "has more rows than one dispatch can bind"));
        }
        let (y, rows, padded) = (node.output, node.output.layout.rows(), panels.groups * GROUP);
        let is_direct = self.is_plain(&y, F32) && padded == panels.spec.k;
        let decoded = if is_direct { y } else { self.scratch(F32, &[padded, rows]) };
        let kernel = tactics::rows(self.caps, panels.format);
        self.launches.tactics.insert(self.node, kernel.tile.method.tactic());
        let product =
            ProductKernel { node: self.node, panels, kernel, is_routed: false, check: None };
        let ids = Input::Rows(self.ids(&[rows])?);
        let [across, down] = kernel.workgroups(rows, panels.groups);
        let launch = self.kernel_launch(&product, &ids, decoded, 0..panels.count());
        let seconds = self.rates.kernel_seconds(&kernel, &panels, rows, 0);
        self.launch(Launch { workgroups: [across, down, 1], seconds, ..launch })?;
        if is_direct { Ok(()) } else { self.copy(decoded.part(0, 0..panels.spec.k), y) }
    }
}

/// A product's workgroup holds all of the one row, in whole groups.
fn spread(product: &ProductKernel) -> RowSpread {
    let threads = product.kernel.invocations();
    RowSpread {
        threads,
        lanes: threads,
        items: (product.panels.groups * GROUP / 4).div_ceil(threads),
    }
}

fn pitch(rows: &View) -> usize {
    rows.layout.row_stride().expect("its rows are evenly spaced")
}
