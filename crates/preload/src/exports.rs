//! The MPI functions that this library defines.
//!
//! Apart from the large-count forms they are all in MPI 3.0, since a program that finds a symbol defined may
//! conclude that its MPI has that function.

use std::ffi::c_int;

use allhands_core::Collective::*;

use crate::communicator::{Communicator, Lineage};
use crate::decode::{Plain, Vector};
use crate::mpi::{Handle, Mpi};
use crate::narrow::{self, Kind};
use crate::symbol::{Symbol, define};
use crate::world::World;
use crate::{Word, serve};

/// Defines a collective and its large-count form. Each argument whose width differs between them has a [`Kind`].
macro_rules! collectives {
    ($($label:literal $small:ident $large:ident ($($argument:ident $(: $kind:ident)?),*; $comm:ident) $decode:expr;)*) => {$(
        define!($small [SYMBOL] ($($argument,)* $comm) => {
            serve::collective($label, $comm, false, $decode, || SYMBOL.pass_on([$($argument,)* $comm]))
        });
        define!($large [SYMBOL] ($($argument,)* $comm) => {
            static SMALL: Symbol = Symbol::new(stringify!($small));
            const KINDS: [Kind; [$(stringify!($argument)),*].len() + 1] = [$([$(Kind::$kind,)? Kind::Other][0],)* Kind::Other];
            serve::collective($label, $comm, true, $decode, || narrow::pass_on(&SYMBOL, &SMALL, KINDS, [$($argument,)* $comm]))
        });
    )*};
}

define!(Barrier [SYMBOL] (comm) => serve::collective("barrier", comm, false, |it| it.barrier(), || SYMBOL.pass_on([comm])));

collectives! {
    "bcast" Bcast Bcast_c (buffer, count: Count, datatype, root; comm)
        |it| it.bcast(Plain(buffer, count, datatype), root);

    "allreduce" Allreduce Allreduce_c (send, receive, count: Count, datatype, op; comm)
        |it| it.reduce(Allreduce, send, Plain(receive, count, datatype), op, 0);
    "reduce" Reduce Reduce_c (send, receive, count: Count, datatype, op, root; comm)
        |it| it.reduce(Reduce, send, Plain(receive, count, datatype), op, root);
    "scan" Scan Scan_c (send, receive, count: Count, datatype, op; comm)
        |it| it.reduce(Scan, send, Plain(receive, count, datatype), op, 0);
    "exscan" Exscan Exscan_c (send, receive, count: Count, datatype, op; comm)
        |it| it.reduce(Exscan, send, Plain(receive, count, datatype), op, 0);
    "reduce_scatter_block" Reduce_scatter_block Reduce_scatter_block_c
        (send, receive, count: Count, datatype, op; comm)
        |it| it.reduce(ReduceScatter, send, Plain(receive, count, datatype), op, 0);
    "reduce_scatter" Reduce_scatter Reduce_scatter_c (send, receive, counts: LocalArray, datatype, op; comm)
        |it| it.reduce_scatter(send, Plain(receive, counts, datatype), op);

    "allgather" Allgather Allgather_c (own, count: Count, datatype, all, each: Count, all_type; comm)
        |it| it.gather(Allgather, Plain(own, count, datatype), Plain(all, each, all_type), 0);
    "gather" Gather Gather_c (own, count: Count, datatype, all, each: Count, all_type, root; comm)
        |it| it.gather(Gather, Plain(own, count, datatype), Plain(all, each, all_type), root);
    "scatter" Scatter Scatter_c (all, each: Count, all_type, own, count: Count, datatype, root; comm)
        |it| it.gather(Scatter, Plain(own, count, datatype), Plain(all, each, all_type), root);

    "allgatherv" Allgatherv Allgatherv_c
        (own, count: Count, datatype, all, counts: Array, offsets: Array, all_type; comm)
        |it| it.gatherv(Allgatherv, Plain(own, count, datatype), Vector(all, counts, offsets, all_type), 0);
    "gatherv" Gatherv Gatherv_c
        (own, count: Count, datatype, all, counts: RootArray, offsets: RootArray, all_type, root; comm)
        |it| it.gatherv(Gatherv, Plain(own, count, datatype), Vector(all, counts, offsets, all_type), root);
    "scatterv" Scatterv Scatterv_c
        (all, counts: RootArray, offsets: RootArray, all_type, own, count: Count, datatype, root; comm)
        |it| it.gatherv(Scatterv, Plain(own, count, datatype), Vector(all, counts, offsets, all_type), root);

    "alltoall" Alltoall Alltoall_c (send, sent: Count, send_type, receive, count: Count, datatype; comm)
        |it| it.alltoall(Plain(send, sent, send_type), Plain(receive, count, datatype));
    "alltoallv" Alltoallv Alltoallv_c
        (send, sent: SendArray, from: SendArray, send_type, receive, counts: Array, to: Array, datatype; comm)
        |it| it.alltoallv(Vector(send, sent, from, send_type), Vector(receive, counts, to, datatype), false);
    "alltoallw" Alltoallw Alltoallw_c
        (send, sent: SendArray, from: SendArray, send_types, receive, counts: Array, to: Array, types; comm)
        |it| it.alltoallv(Vector(send, sent, from, send_types), Vector(receive, counts, to, types), true);
}

/// Defines functions that always go to the MPI, only for the report to show them.
macro_rules! unserved {
    ($reason:literal: $($label:literal $name:ident ($($argument:ident)*))*) => {$(
        define!($name [SYMBOL] ($($argument),*) => serve::unserved($label, $reason, || SYMBOL.pass_on([$($argument),*])));
    )*};
}

unserved! {
    "a non-blocking call":
    "ibarrier" Ibarrier (a b)
    "ibcast" Ibcast (a b c d e f)
    "iallreduce" Iallreduce (a b c d e f g)
    "ireduce" Ireduce (a b c d e f g h)
    "iscan" Iscan (a b c d e f g)
    "iexscan" Iexscan (a b c d e f g)
    "ireduce_scatter_block" Ireduce_scatter_block (a b c d e f g)
    "ireduce_scatter" Ireduce_scatter (a b c d e f g)
    "iallgather" Iallgather (a b c d e f g h)
    "igather" Igather (a b c d e f g h i)
    "iscatter" Iscatter (a b c d e f g h i)
    "iallgatherv" Iallgatherv (a b c d e f g h i)
    "igatherv" Igatherv (a b c d e f g h i j)
    "iscatterv" Iscatterv (a b c d e f g h i j)
    "ialltoall" Ialltoall (a b c d e f g h)
    "ialltoallv" Ialltoallv (a b c d e f g h i j)
    "ialltoallw" Ialltoallw (a b c d e f g h i j)
}

unserved! {
    "a neighbourhood collective":
    "neighbor_allgather" Neighbor_allgather (a b c d e f g)
    "neighbor_allgatherv" Neighbor_allgatherv (a b c d e f g h)
    "neighbor_alltoall" Neighbor_alltoall (a b c d e f g)
    "neighbor_alltoallv" Neighbor_alltoallv (a b c d e f g h i)
    "neighbor_alltoallw" Neighbor_alltoallw (a b c d e f g h i)
}

/// Defines constructors that all ranks of the first argument call. The new handle goes to the one in brackets.
macro_rules! constructors {
    ($($name:ident ($parent:ident $($before:ident)* [$new:ident] $($after:ident)*))*) => {$(
        define!($name [SYMBOL] ($parent, $($before,)* $new $(, $after)*) => {
            let code = SYMBOL.pass_on([$parent, $($before,)* $new $(, $after)*]);
            constructed(code, $parent, $new, |_, _, parent| Some(parent.next_child()))
        });
    )*};
}

// The ranks of a communicator that is made in any other way agree on its id at its first collective.
constructors! {
    Comm_dup (parent [new])
    Comm_dup_with_info (parent info [new])
    Comm_idup (parent [new] request)
    Comm_split (parent color key [new])
    Comm_split_type (parent kind key info [new])
    Comm_create (parent group [new])
    Cart_create (parent dimensions lengths periods reorder [new])
    Cart_sub (parent kept [new])
    Graph_create (parent nodes index edges reorder [new])
    Dist_graph_create (parent count sources degrees targets weights info reorder [new])
    Dist_graph_create_adjacent (parent ins sources in_weights outs targets out_weights info reorder [new])
}

define!(Comm_create_group [SYMBOL] (parent, group, tag, new) => {
    constructed(SYMBOL.pass_on([parent, group, tag, new]), parent, new, |mpi, parent, state| {
        let ranks = mpi.with_group(parent, |all| mpi.translate(mpi.handle(group), all))?;
        Some(state.next_child_of(&ranks, tag as u32))
    })
});

define!(Comm_free [SYMBOL] (comm) => freed(comm, || SYMBOL.pass_on([comm])));
define!(Comm_disconnect [SYMBOL] (comm) => freed(comm, || SYMBOL.pass_on([comm])));

define!(Init [SYMBOL] (argc, argv) => initialized(SYMBOL.pass_on([argc, argv])));
define!(Init_thread [SYMBOL] (argc, argv, wanted, given) => initialized(SYMBOL.pass_on([argc, argv, wanted, given])));

fn initialized(code: c_int) -> c_int {
    match Mpi::get() {
        Some(mpi) if code == 0 => World::open(mpi).err().unwrap_or(0),
        _ => code,
    }
}

/// Notes the communicator at `new`, if the constructor's `code` says that there is one.
unsafe fn constructed(
    code: c_int,
    parent: Word,
    new: Word,
    lineage: impl FnOnce(&Mpi, Handle, &Communicator) -> Option<Lineage>,
) -> c_int {
    if let Some(mpi) = Mpi::get().filter(|_| code == 0) {
        // SAFETY: the MPI has accepted the parent, and has written a handle to `new`.
        let (parent, new) = unsafe { (mpi.handle(parent), mpi.handle_at(new, 0)) };
        // A rank that is left out counts the child too.
        let lineage = lineage(mpi, parent, Communicator::of(mpi, parent, &mut None));
        if new != mpi.comm_null {
            Communicator::register(new, lineage.unwrap_or_default());
        }
    }
    code
}

/// Runs a destructor of the communicator at `place`.
unsafe fn freed(place: Word, free: impl FnOnce() -> c_int) -> c_int {
    match Mpi::get().filter(|_| place != 0) {
        // SAFETY: the program passes the address of a communicator's handle.
        Some(mpi) => Communicator::free(unsafe { mpi.handle_at(place, 0) }, free),
        None => free(),
    }
}
