//! Symbolic data: expressions over the ranks' inputs. Equal expressions have equal ids.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::Fault::WrongResult;
use super::{Finding, ensure};
use crate::{Rank, Shape};

pub type Id = u32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Expression {
    Input(Rank),
    Widen(Id),
    Narrow(Id),
    Average(Id),
    Combine(Id, Id),
    /// The zeroes before a label.
    Padding,
    /// A length, as this rank wrote it.
    Label(Rank, usize),
}

/// `len` bytes that hold an expression's values for consecutive bytes of the inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    pub value: Id,
    /// Where in the inputs it starts, counting their blocks as if packed. Widened data counts double.
    pub origin: usize,
    pub len: usize,
}

impl Piece {
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { value: self.value, origin: self.origin + offset, len }
    }
}

/// The contents of a span, piece after piece.
pub type Data = SmallVec<[Piece; 2]>;

/// Cuts two equally long runs of data at each other's boundaries.
pub fn align(a: &[Piece], b: &[Piece]) -> impl Iterator<Item = (Piece, Piece)> {
    let (mut a, mut b) = (a.iter().copied(), b.iter().copied());
    let (mut left, mut right) = (a.next(), b.next());
    std::iter::from_fn(move || {
        let (x, y) = (left?, right?);
        let len = x.len.min(y.len);
        left = if x.len > len { Some(x.part(len, x.len - len)) } else { a.next() };
        right = if y.len > len { Some(y.part(len, y.len - len)) } else { b.next() };
        Some((x.part(0, len), y.part(0, len)))
    })
}

pub struct Values {
    /// The bytes in an element as it is reduced.
    element: usize,
    expressions: Vec<Expression>,
    ids: HashMap<Expression, Id>,
}

impl Values {
    pub fn new(shape: &Shape) -> Self {
        let element = (shape.element as usize) << u32::from(shape.widen);
        Self { element, expressions: Vec::new(), ids: HashMap::new() }
    }

    pub fn id(&mut self, expression: Expression) -> Id {
        *self.ids.entry(expression).or_insert_with(|| {
            self.expressions.push(expression);
            self.expressions.len() as Id - 1
        })
    }

    pub fn expression(&self, id: Id) -> Expression {
        self.expressions[id as usize]
    }

    /// Applies a unary operation, which multiplies lengths by `scale.0 / scale.1`.
    pub fn map(&mut self, mut data: Data, operation: fn(Id) -> Expression, scale: (usize, usize)) -> Data {
        for piece in &mut data {
            let (origin, len) = (piece.origin * scale.0 / scale.1, piece.len * scale.0 / scale.1);
            *piece = Piece { value: self.id(operation(piece.value)), origin, len };
        }
        data
    }

    /// Reduces element by element.
    pub fn combine(&mut self, a: &[Piece], b: &[Piece]) -> Result<Data, Finding> {
        let combine = |(x, y): (Piece, Piece)| {
            let detail =
                || format!("byte {} of one input is combined with byte {} of another", x.origin, y.origin);
            ensure(x.origin == y.origin, WrongResult, detail)?;
            let is_whole = x.origin.is_multiple_of(self.element) && x.len.is_multiple_of(self.element);
            ensure(is_whole, WrongResult, || {
                format!("a reduction splits an element near byte {}", x.origin)
            })?;
            Ok(Piece { value: self.id(Expression::Combine(x.value, y.value)), ..x })
        };
        align(a, b).map(combine).collect()
    }
}
