//! Four-dimensional arrays that own their elements.

/// Elements in logical order: axis 0 changes fastest.
pub struct Array<T = f64> {
    pub sizes: [usize; 4],
    pub elements: Vec<T>,
}

/// Every position within these sizes, in logical order.
pub fn positions([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |n| [n % a, n / a % b, n / a / b % c, n / a / b / c])
}

/// An element that is used as an index, if it is below `limit`.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is checked first")]
pub fn index(id: f64, limit: usize) -> Result<usize, String> {
    if (0.0..limit as f64).contains(&id) {
        Ok(id as usize)
    } else {
        Err(format!("index {id} is out of range"))
    }
}

/// As [`index`], where -1 stands for none.
pub fn optional_index(id: f64, limit: usize) -> Result<Option<usize>, String> {
    if id == -1.0 { Ok(None) } else { index(id, limit).map(Some) }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl<T: Copy> Array<T> {
    pub fn new(sizes: [usize; 4], elements: Vec<T>) -> Self {
        assert_eq!(elements.len(), sizes.iter().product(), "elements for {sizes:?}");
        Self { sizes, elements }
    }

    pub fn from_fn(sizes: [usize; 4], element: impl FnMut([usize; 4]) -> T) -> Self {
        Self::new(sizes, positions(sizes).map(element).collect())
    }

    /// An array whose rows are given by their positions along axes 1, 2 and 3.
    pub fn from_rows(
        sizes: [usize; 4],
        mut row: impl FnMut([usize; 3]) -> Result<Vec<T>, String>,
    ) -> Result<Self, String> {
        let rows = positions([1, sizes[1], sizes[2], sizes[3]]).map(|[_, a, b, c]| row([a, b, c]));
        Ok(Self::new(sizes, rows.collect::<Result<Vec<_>, _>>()?.concat()))
    }

    fn number(&self, at: [usize; 4]) -> usize {
        assert!((0..4).all(|axis| at[axis] < self.sizes[axis]), "{at:?} in {:?}", self.sizes);
        (0..4).rev().fold(0, |number, axis| number * self.sizes[axis] + at[axis])
    }

    pub fn at(&self, at: [usize; 4]) -> T {
        self.elements[self.number(at)]
    }

    /// The element at a position in this array's endless repetition.
    pub fn tiled(&self, at: [usize; 4]) -> T {
        self.at(std::array::from_fn(|axis| at[axis] % self.sizes[axis]))
    }

    pub fn row(&self, [a, b, c]: [usize; 3]) -> &[T] {
        &self.elements[self.number([0, a, b, c])..][..self.sizes[0]]
    }

    pub fn row_mut(&mut self, [a, b, c]: [usize; 3]) -> &mut [T] {
        let first = self.number([0, a, b, c]);
        &mut self.elements[first..][..self.sizes[0]]
    }

    pub fn map(&self, f: impl Fn(T) -> T) -> Self {
        Self::new(self.sizes, self.elements.iter().copied().map(f).collect())
    }

    /// Replaces each row by a function of its position and its elements. The length may change.
    pub fn map_rows(&self, f: impl Fn([usize; 3], &[T]) -> Vec<T>) -> Self {
        let [_, a, b, c] = self.sizes;
        let rows = positions([1, a, b, c]).map(|[_, at @ ..]| f(at, self.row(at)));
        let elements = Vec::from_iter(rows.flatten());
        Self::new([elements.len() / (a * b * c), a, b, c], elements)
    }
}
