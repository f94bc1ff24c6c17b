//! The layouts of ggml's function tables. `api_version` alone does not tell them apart.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null;

/// One word of a table: a function, an object's address, or null.
pub type Slot = *const c_void;

/// A family of ggml versions whose tables agree, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    /// ggml 0.9.1 to 0.9.11.
    Plain,
    /// From ggml 0.10, which added two-dimensional copies.
    Copies2d,
    /// From ggml 0.26 or shortly before, which added allocation of lists of tensors.
    ListAllocation,
    /// ggml 1.0, which added copies of lists of tensors.
    ListCopies,
}

/// The symbol that each layout introduced, newest first.
const MARKERS: [(&CStr, Layout); 3] = [
    (c"ggml_backend_tensor_set_n", Layout::ListCopies),
    (c"ggml_backend_buft_alloc_buffer_n", Layout::ListAllocation),
    (c"ggml_backend_tensor_set_2d", Layout::Copies2d),
];

impl Layout {
    /// The versions that [`Layout::detect`] accepts, for messages.
    pub const KNOWN: &str = "0.9.1 to 1.0";

    /// The layout that a ggml's exported symbols show, if its version allows that one.
    ///
    /// A build between two releases gives the older one's number, and may have the next layout.
    pub fn detect(version: &str, exports: impl Fn(&CStr) -> bool) -> Option<Self> {
        let mut numbers = version.split(['.', '-']).map(|number| number.parse::<u32>().ok());
        let allowed = match (numbers.next()??, numbers.next()??, numbers.next()??) {
            (0, 9, 1..=11) => Self::Plain..=Self::Copies2d,
            (0, 10..=25, _) => Self::Copies2d..=Self::ListAllocation,
            (0, 26.., _) => Self::ListAllocation..=Self::ListCopies,
            (1, 0, _) => Self::ListCopies..=Self::ListCopies,
            _ => return None,
        };
        let newest_marker = MARKERS.into_iter().find(|(symbol, _)| exports(symbol));
        let by_symbols = newest_marker.map_or(Self::Plain, |(_, layout)| layout);
        allowed.contains(&by_symbols).then_some(by_symbols)
    }

    /// `GGML_BACKEND_API_VERSION`.
    pub fn api_version(self) -> c_int {
        if self >= Self::ListAllocation { 3 } else { 2 }
    }

    /// `count` empty slots, if this layout has what `since` introduced.
    fn added(self, since: Self, count: usize) -> Vec<Slot> {
        vec![null(); if self >= since { count } else { 0 }]
    }

    /// `ggml_backend_buffer_type_i`.
    pub fn buffer_type_table(self, [name, allocate, alignment, is_host]: [Slot; 4]) -> Vec<Slot> {
        let for_lists = self.added(Self::ListAllocation, 1);
        let (max_size, allocation_size) = (null(), null());
        let sizes = [alignment, max_size, allocation_size];
        [&[name, allocate], &for_lists[..], &sizes, &for_lists, &[is_host]].concat()
    }

    /// `ggml_backend_buffer_i`.
    pub fn buffer_table(self, [free, base, fill, set, get, clear]: [Slot; 6]) -> Vec<Slot> {
        let (init_tensor, copy, reset) = (null(), null(), null());
        let first = [free, base, init_tensor, fill, set, get];
        let (in_2d, for_lists) = (self.added(Self::Copies2d, 2), self.added(Self::ListCopies, 3));
        [&first[..], &in_2d, &[copy, clear, reset], &for_lists].concat()
    }

    /// The length of [`Layout::buffer_table`].
    pub fn buffer_slots(self) -> usize {
        match self {
            Self::Plain => 9,
            Self::Copies2d | Self::ListAllocation => 11,
            Self::ListCopies => 14,
        }
    }

    /// `ggml_backend_i`.
    pub fn backend_table(self, [name, free, compute]: [Slot; 3]) -> Vec<Slot> {
        let in_2d = self.added(Self::Copies2d, 2);
        let (asynchronous, graph_plans, events_and_optimise) =
            ([null(); 4], [null(); 4], [null(); 3]);
        [&[name, free], &asynchronous[..], &in_2d, &graph_plans, &[compute], &events_and_optimise]
            .concat()
    }

    /// The length of [`Layout::backend_table`].
    pub fn backend_slots(self) -> usize {
        if self == Self::Plain { 14 } else { 16 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(version: &str, markers: usize) -> Option<Layout> {
        let exported = &MARKERS[MARKERS.len() - markers..];
        Layout::detect(version, |symbol| exported.iter().any(|(marker, _)| *marker == symbol))
    }

    #[test]
    fn version_and_symbols_must_agree() {
        assert_eq!(detect("0.9.11", 0), Some(Layout::Plain));
        assert_eq!(detect("0.12.0-dirty", 1), Some(Layout::Copies2d));
        assert_eq!(detect("0.26.0", 2), Some(Layout::ListAllocation));
        assert_eq!(detect("1.0.0", 3), Some(Layout::ListCopies));
        for (version, markers) in
            [("0.9.11", 2), ("0.21.0", 0), ("0.25.1", 3), ("1.0.0", 2), ("1.1.0", 3)]
        {
            assert_eq!(detect(version, markers), None, "{version}");
        }
        for version in ["0.9.0", "0.0.6000", "unknown", ""] {
            assert_eq!(detect(version, 0), None, "{version}");
        }
    }

    #[test]
    fn symbols_decide_between_releases() {
        assert_eq!(detect("0.9.11", 1), Some(Layout::Copies2d));
        assert_eq!(detect("0.22.0", 1), Some(Layout::Copies2d));
        assert_eq!(detect("0.25.1", 1), Some(Layout::Copies2d));
        assert_eq!(detect("0.25.1", 2), Some(Layout::ListAllocation));
        assert_eq!(detect("0.26.0", 3), Some(Layout::ListCopies));
    }

    #[test]
    fn tables_have_the_lengths_in_ggmls_headers() {
        for (layout, lengths) in [
            (Layout::Plain, [6, 9, 14]),
            (Layout::Copies2d, [6, 11, 16]),
            (Layout::ListAllocation, [8, 11, 16]),
            (Layout::ListCopies, [8, 14, 16]),
        ] {
            let tables = [
                layout.buffer_type_table([null(); 4]),
                layout.buffer_table([null(); 6]),
                layout.backend_table([null(); 3]),
            ];
            assert_eq!(tables.map(|table| table.len()), lengths, "{layout:?}");
            assert_eq!([layout.buffer_slots(), layout.backend_slots()], lengths[1..]);
        }
    }
}
