//! What buffers hold.

use bytemuck::{Pod, Zeroable};

/// Plain data, which can travel as bytes: numbers, arrays of them, and structs that derive [`bytemuck::Pod`].
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     kind: u32,
/// }
///
/// # let world = allhands::Context::from_env()?.world();
/// world.bcast(&mut [Particle { position: [0.0; 3], kind: 7 }], 0)?;
/// # Ok::<(), allhands::Error>(())
/// ```
///
/// A type with padding, pointers or invalid bit patterns is not an element:
///
/// ```compile_fail,E0277
/// # let world = allhands::Context::from_env().unwrap().world();
/// world.bcast(&mut [(1u8, 2u32)], 0);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not plain data, so it cannot be sent",
    note = "use numbers, or a `#[repr(C)]` struct with no padding that derives `bytemuck::Pod`",
    note = "for a `String` or another serde type, enable the feature `serde` and call `bcast_value` or the like",
    note = "for `bool`, or `Located` with a `usize` index, call `allreduce_one` or `allreduce_each`"
)]
pub trait Element: Pod + Send + Sync {}

impl<T: Pod + Send + Sync> Element for T {}

/// A complex number of `f32` or `f64`, laid out as in C and in `num_complex`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

/// A value and where it was found, for [`MinLoc`](crate::MinLoc) and [`MaxLoc`](crate::MaxLoc).
///
/// The index is as wide as the value: `u32` for `i32`, `u32` and `f32`, and `u64` for `i64`, `u64` and `f64`.
/// [`allreduce_one`](crate::Team::allreduce_one) and its kin also take a `usize`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Located<V, I> {
    /// What is compared.
    pub value: V,
    /// Where it comes from. Among equal values, the lowest index wins.
    pub index: I,
}

macro_rules! plain_pairs {
    ($($pair:ty),*) => {$(
        // SAFETY: both fields are numbers.
        unsafe impl Zeroable for $pair {}
        // SAFETY: it is `repr(C)` with two numbers of one size, so it has no padding.
        unsafe impl Pod for $pair {}
    )*};
}
plain_pairs!(Complex<f32>, Complex<f64>);
plain_pairs!(Located<i32, u32>, Located<u32, u32>, Located<f32, u32>);
plain_pairs!(Located<i64, u64>, Located<u64, u64>, Located<f64, u64>);
