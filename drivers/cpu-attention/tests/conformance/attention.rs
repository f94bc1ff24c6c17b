//! The shared cases of attention.

macro_rules! tests {
    ($($list:ident),*) => {$(
        #[test]
        fn $list() {
            ork_conformance::nodes::attention::$list(&crate::sets::all());
        }
    )*};
}

tests!(
    every_pair_of_cache_types,
    head_sizes,
    groups_of_heads,
    masks_with_each_option,
    streams,
    masked_cells_may_hold_anything,
    long_contexts,
    many_blocks,
    extreme_sizes_of_numbers,
    random_mixtures
);
