use super::*;

fn tensor(ty: WeightType, ne: [usize; 4]) -> Tensor {
    // SAFETY: every field is a number or a pointer that may be null.
    let mut tensor: Tensor = unsafe { std::mem::zeroed() };
    let row = ty.row_bytes(ne[0]);
    tensor.ty = ty.gguf_id();
    tensor.ne = ne;
    tensor.nb = [ty.block_bytes(), row, row * ne[1], row * ne[1] * ne[2]];
    tensor
}

fn floats(ne: [usize; 4]) -> Tensor {
    tensor(WeightType::F32, ne)
}

fn steps(y: &Tensor, w: &Tensor, x: &Tensor, ids: Option<&Tensor>) -> Vec<Step> {
    Product::new(y, w, x, ids).unwrap().steps().collect()
}

#[test]
fn the_prism_types_pass_through() {
    for (id, ty) in [(142, WeightType::PQ2_0), (143, WeightType::PTQ1_0)] {
        let w = tensor(ty, [256, 8, 1, 1]);
        assert_eq!(w.ty, id);
        let steps = steps(&floats([8, 3, 1, 1]), &w, &floats([256, 3, 1, 1]), None);
        assert_eq!(steps[0].weight, Part::whole(WeightSpec::new(ty, 8, 256).unwrap()));
    }
}

#[test]
fn planes_against_one_weight_are_one_step() {
    let steps = steps(&floats([8, 1, 5, 2]), &floats([32, 8, 1, 1]), &floats([32, 1, 5, 2]), None);
    assert_eq!(steps.len(), 1);
    assert_eq!((steps[0].x.rows, steps[0].x.stride, steps[0].y.rows), (10, 128, 10));
}

#[test]
fn consecutive_planes_share_a_matrix() {
    let steps = steps(&floats([8, 3, 4, 1]), &floats([32, 8, 2, 1]), &floats([32, 3, 4, 1]), None);
    let offsets: Vec<_> =
        steps.iter().map(|s| (s.weight.offset, s.x.address, s.y.address)).collect();
    assert_eq!(offsets, [(0, 0, 0), (0, 384, 96), (1024, 768, 192), (1024, 1152, 288)]);
}

#[test]
fn expert_ids_keep_their_stride_and_uneven_tokens_go_one_by_one() {
    let (y, w) = (floats([8, 2, 3, 1]), floats([32, 8, 6, 1]));
    let (mut x, mut ids) = (floats([32, 2, 3, 1]), floats([2, 3, 1, 1]));
    ids.nb[1] = 24;
    let shape = |step: &Step| {
        let ids = step.ids.unwrap();
        (step.x.rows, step.y.rows, ids.rows, ids.address, ids.stride)
    };
    let shapes = |x: &Tensor| steps(&y, &w, x, Some(&ids)).iter().map(shape).collect::<Vec<_>>();
    assert_eq!(shapes(&x), [(6, 6, 3, 0, 24)]);
    x.nb[2] *= 2;
    assert_eq!(shapes(&x), [(2, 2, 1, 0, 24), (2, 2, 1, 24, 24), (2, 2, 1, 48, 24)]);
}

#[test]
fn precision_flags_are_honoured() {
    let (w, x) = (tensor(WeightType::Q8_0, [32, 8, 1, 1]), floats([32, 1, 1, 1]));
    for (accumulator, narrowest_x, expected) in [
        (0, 0, Precision::Auto),
        (0, 30, Precision::Auto),
        (0, 40, Precision::Auto),
        (10, 0, Precision::High),
        (0, 10, Precision::High),
        (0, 15, Precision::High),
        (0, 20, Precision::High),
    ] {
        let mut y = floats([8, 1, 1, 1]);
        (y.op_params[0], y.op_params[3]) = (accumulator, narrowest_x);
        let product = Product::new(&y, &w, &x, None).unwrap();
        assert_eq!(product.precision(Precision::Auto), expected);
        assert_eq!(product.precision(Precision::High), Precision::High);
    }
}

#[test]
fn unknown_types_and_transposed_activations_are_declined() {
    let (y, mut w, mut x) = (floats([8, 4, 1, 1]), floats([32, 8, 1, 1]), floats([32, 4, 1, 1]));
    w.ty = 16;
    assert!(Product::new(&y, &w, &x, None).is_none());
    w.ty = 0;
    (x.nb[0], x.nb[1]) = (16, 4);
    assert!(Product::new(&y, &w, &x, None).is_none());
}
