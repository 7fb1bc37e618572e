//! The collectives of vectors whose lengths the receivers do not know.

use allhands_core::{Block, Irregular, Prepared, Request, Vectors};

use super::{Blocks, irregular};
use crate::cuda::require_host;
use crate::transfer::bytes;
use crate::{Buffer, Element, Result, Team};

fn vectors<'a, T: Element>(
    (team, started): (&Team, bool),
    (kind, root): (Irregular, usize),
    (input, sent): (Result<*const [u8], String>, &'a [Block]),
    output: &mut Vec<T>,
    received: &mut Vec<Block>,
) -> Result<Vectors<'a>> {
    const { assert!(size_of::<T>() > 0, "the elements of a vector of unknown length must not be empty") };
    let input = input.map_err(|cause| team.inner.refuse_irregular(kind, &cause, started))?;
    Ok(Vectors { kind, root, element: size_of::<T>(), input, sent, output, received })
}

fn on_host(input: &impl Buffer) -> Result<*const [u8], String> {
    require_host(input.locate().1, "the input").map(|()| bytes(input))
}

/// Implements [`Operation`](crate::Operation), given the kind and root, the input and the two outputs.
///
/// The buffers are in a box, since the engine resizes the vectors, which must not move meanwhile.
macro_rules! of_vectors {
    ($name:ident<$parameter:ident: $bound:path> holds $buffers:ty, |$this:ident| $describe:expr) => {
        impl<$parameter: $bound> $name<$parameter> {
            unsafe fn launch(&mut self, team: &Team, blocking: bool) -> Result<Request> {
                let $this = self;
                let (call, input, output, received) = $describe;
                // If the run fails, no earlier block may be left to point past the output.
                Vec::<Block>::clear(received);
                let vectors = vectors((team, true), call, input, output, received)?;
                // SAFETY: all of it lies in the box or behind it, which the caller keeps. `Blocks` lie within their
                // elements.
                unsafe { team.inner.start_vectors(&vectors, blocking) }
            }

            fn plan(&mut self, team: &Team) -> Result<Option<Prepared>> {
                let $this = self;
                let (call, input, output, received) = $describe;
                team.inner.check_vectors(&vectors((team, false), call, input, output, received)?).map(|()| None)
            }
        }

        irregular!($name<$parameter: $bound> holds $buffers);
    };
}

/// A [`Bcast`](crate::Bcast) of a vector whose length only the root knows.
///
/// ```
/// # use allhands::BcastVec;
/// # allhands::threads(3, |world| {
/// let words = if world.rank() == 1 { b"hello".to_vec() } else { Vec::new() };
/// assert_eq!(world.run(BcastVec::new(words, 1))?, b"hello");
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct BcastVec<T: Element> {
    #[allow(clippy::box_collection, reason = "the engine resizes the vector, which must not move meanwhile")]
    buffers: Box<Vec<T>>,
    /// It stays empty.
    #[allow(clippy::box_collection, reason = "as above")]
    table: Box<Vec<Block>>,
    root: usize,
}

impl<T: Element> BcastVec<T> {
    /// On the other ranks, the root's elements replace those of the vector.
    pub fn new(vector: Vec<T>, root: usize) -> Self {
        Self { buffers: Box::new(vector), table: Box::default(), root }
    }
}

of_vectors!(BcastVec<T: Element> holds Vec<T>, |this| {
    ((Irregular::BcastVec, this.root), (on_host(&*this.buffers), &[][..]), &mut *this.buffers, &mut *this.table)
});

/// A [`Gatherv`](crate::Gatherv) whose root does not know the lengths. It gives back its input and the [`Blocks`].
///
/// The root gets a block for each rank, and the others get none.
#[must_use = "an operation does nothing until a team runs it"]
pub struct GatherVec<B: Buffer> {
    buffers: Box<(B, Blocks<B::Element>)>,
    root: usize,
}

impl<B: Buffer> GatherVec<B> {
    /// The input may have any length.
    pub fn new(input: B, root: usize) -> Self {
        Self { buffers: Box::new((input, Blocks::default())), root }
    }
}

of_vectors!(GatherVec<B: Buffer> holds (B, Blocks<B::Element>), |this| {
    let (input, Blocks { elements, table }) = &mut *this.buffers;
    ((Irregular::GatherVec, this.root), (on_host(input), &[][..]), elements, table)
});

/// An [`Allgatherv`](crate::Allgatherv) in which each rank knows only its own length. It gives back its input, and
/// [`Blocks`] with one for each rank.
///
/// ```
/// # use allhands::AllgatherVec;
/// # allhands::threads(3, |world| {
/// let rank = world.rank();
/// let (_, all) = world.start(AllgatherVec::new(vec![rank; rank]))?.wait()?;
/// assert_eq!((all.elements(), all.get(2)), (&[1, 2, 2][..], Some(&[2, 2][..])));
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "an operation does nothing until a team runs it"]
pub struct AllgatherVec<B: Buffer> {
    buffers: Box<(B, Blocks<B::Element>)>,
}

impl<B: Buffer> AllgatherVec<B> {
    /// The input may have any length.
    pub fn new(input: B) -> Self {
        Self { buffers: Box::new((input, Blocks::default())) }
    }
}

of_vectors!(AllgatherVec<B: Buffer> holds (B, Blocks<B::Element>), |this| {
    let (input, Blocks { elements, table }) = &mut *this.buffers;
    ((Irregular::AllgatherVec, 0), (on_host(input), &[][..]), elements, table)
});

/// Defines an operation that sends [`Blocks`] and receives them.
macro_rules! exchange {
    ($(#[$documentation:meta])* $name:ident) => {
        $(#[$documentation])*
        #[must_use = "an operation does nothing until a team runs it"]
        pub struct $name<T: Element> {
            buffers: Box<(Blocks<T>, Blocks<T>)>,
        }

        impl<T: Element> $name<T> {
            /// Each block goes to its rank, which may be this one.
            pub fn new(sent: Blocks<T>) -> Self {
                Self { buffers: Box::new((sent, Blocks::default())) }
            }
        }

        of_vectors!($name<T: Element> holds (Blocks<T>, Blocks<T>), |this| {
            let (sent, Blocks { elements, table }) = &mut *this.buffers;
            ((Irregular::$name, 0), (on_host(&sent.elements), &sent.table[..]), elements, table)
        });
    };
}

exchange! {
    /// An [`Alltoallv`](crate::Alltoallv) in which only the senders know the lengths. It gives back the [`Blocks`]
    /// that it sent, and those that it received: one for each rank, empty if that had none for this one.
    ///
    /// Where most blocks would be empty, a [`SparseExchange`] costs less.
    AlltoallVec
}

exchange! {
    /// Each rank names only its destinations, and learns its sources. It gives back the [`Blocks`] that it sent, and
    /// those that it received: one for each rank that named this one, even with no elements.
    ///
    /// The lengths reach their receivers in `⌈log₂ n⌉` rounds, and the data then goes directly. Nothing else grows
    /// with the team's size.
    ///
    /// ```
    /// # use allhands::SparseExchange;
    /// # allhands::threads(4, |world| {
    /// let rank = world.rank();
    /// let sent = [(rank / 2, vec![rank; 2])].into_iter().collect();
    /// let (_, received) = world.start(SparseExchange::new(sent))?.wait()?;
    /// let sources: Vec<usize> = received.iter().map(|(source, _)| source).collect();
    /// assert_eq!(sources, [&[0, 1][..], &[2, 3], &[], &[]][rank]);
    /// # Ok(()) }).unwrap();
    /// ```
    SparseExchange
}

/// Blocking collectives of vectors whose lengths the receivers do not know.
///
/// A rank that is to receive more than `ALLHANDS_LENGTH_LIMIT` allocates nothing, and revokes the team.
impl Team {
    /// Replaces the other ranks' vectors by the root's. See [`BcastVec`].
    pub fn bcast_vec<T: Element>(&self, vector: &mut Vec<T>, root: usize) -> Result<()> {
        let mut bcast = BcastVec::new(std::mem::take(vector), root);
        let result = crate::Operation::run(&mut bcast, self);
        *vector = *bcast.buffers;
        result
    }

    /// Gives the root each rank's input, and the other ranks no blocks. See [`GatherVec`].
    pub fn gather_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Blocks<T>> {
        self.run(GatherVec::new(input, root)).map(|(_, received)| received)
    }

    /// Gives every rank each rank's input. See [`AllgatherVec`].
    pub fn allgather_vec<T: Element>(&self, input: &[T]) -> Result<Blocks<T>> {
        self.run(AllgatherVec::new(input)).map(|(_, received)| received)
    }

    /// Sends vector `j` to rank `j`, and returns what each rank has sent to this one. See [`AlltoallVec`].
    pub fn alltoall_vec<T: Element>(
        &self,
        vectors: impl IntoIterator<Item: AsRef<[T]>>,
    ) -> Result<Blocks<T>> {
        self.run(AlltoallVec::new(vectors.into_iter().enumerate().collect())).map(|(_, received)| received)
    }

    /// Sends each vector to the rank that it is paired with, and returns those for this one. See [`SparseExchange`].
    pub fn sparse_exchange<T: Element>(
        &self,
        messages: impl IntoIterator<Item = (usize, impl AsRef<[T]>)>,
    ) -> Result<Blocks<T>> {
        self.run(SparseExchange::new(messages.into_iter().collect())).map(|(_, received)| received)
    }
}
