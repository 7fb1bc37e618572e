//! Cartesian grids of ranks.

use allhands_core::complete_shape;
use allhands_core::wait::block_on;

use crate::{Graph, Neighbour, Result, Team};

/// A team's ranks as a grid with `D` axes, in row-major order, from [`Team::grid`].
///
/// ```
/// use allhands::Neighbour;
///
/// # allhands::threads(6, |world| {
/// let grid = world.grid([0, 0], [false, true])?;
/// assert_eq!(grid.shape(), [3, 2]);
/// if grid.coordinates() == [0, 1] {
///     assert_eq!(grid.neighbour([1, 0]), Neighbour::Rank(3));
///     assert_eq!(grid.neighbour([0, 1]), Neighbour::Rank(0)); // this axis wraps around
///     assert_eq!(grid.neighbour([-1, 0]), Neighbour::Nobody);
/// }
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Grid<const D: usize> {
    team: Team,
    shape: [usize; D],
    periodic: [bool; D],
}

impl<const D: usize> Grid<D> {
    /// The number of ranks along each axis.
    pub fn shape(&self) -> [usize; D] {
        self.shape
    }

    /// This rank's place.
    pub fn coordinates(&self) -> [usize; D] {
        let (mut coordinates, mut rest) = ([0; D], self.team.rank());
        for axis in (0..D).rev() {
            (coordinates[axis], rest) = (rest % self.shape[axis], rest / self.shape[axis]);
        }
        coordinates
    }

    /// The rank at this offset from this one, or nobody if that lies beyond an axis that is not periodic.
    pub fn neighbour(&self, offset: [isize; D]) -> Neighbour {
        let mut rank = 0;
        for (axis, own) in self.coordinates().into_iter().enumerate() {
            let (extent, place) = (self.shape[axis] as i128, own as i128 + offset[axis] as i128);
            if !self.periodic[axis] && !(0..extent).contains(&place) {
                return Neighbour::Nobody;
            }
            rank = rank * self.shape[axis] + place.rem_euclid(extent) as usize;
        }
        Neighbour::Rank(rank)
    }

    /// The graph whose sources and destinations are both the neighbours at these offsets. It is a collective.
    ///
    /// List each offset with its opposite. The block that is sent toward one arrives as the receiver's block for the
    /// other, also where a periodic axis has only one or two ranks.
    pub fn graph(&self, offsets: &[[isize; D]]) -> Result<Graph> {
        block_on(self.graph_async(offsets))
    }

    /// As [`graph`](Self::graph), without blocking. Like any collective, it starts at the call.
    pub fn graph_async(&self, offsets: &[[isize; D]]) -> impl Future<Output = Result<Graph>> + Send {
        // Both ends order their edges by the direction in which the data travels.
        let list = |sign: i128| {
            offsets
                .iter()
                .map(|offset| (self.neighbour(*offset), offset.map(|it| sign * it as i128)))
                .collect()
        };
        Graph::start(&self.team, list(-1), list(1))
    }
}

impl Team {
    /// Arranges the ranks in a grid of this shape, whose `periodic` axes wrap around. It sends nothing.
    ///
    /// Extents of 0 are chosen to be as equal as possible, with the longest first.
    pub fn grid<const D: usize>(&self, mut shape: [usize; D], periodic: [bool; D]) -> Result<Grid<D>> {
        complete_shape(&mut shape, self.size())?;
        Ok(Grid { team: self.clone(), shape, periodic })
    }
}
