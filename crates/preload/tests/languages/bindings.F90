! The same calls through each of the three Fortran bindings. BINDING is 77, 90 or 2008.
program bindings
#if BINDING == 2008
  use mpi_f08
#elif BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
#if BINDING == 2008
  type(MPI_Comm) :: comm
#else
  integer :: comm
#endif
  integer :: error, rank, ranks, total, peer, round, all(16)
  logical :: flags(2), both(2)
  double precision :: pair(2), least(2)

  call MPI_Init(error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  do round = 1, 2
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_split(MPI_COMM_WORLD, 0, merge(rank, -rank, round == 1), comm, error)
    call MPI_Comm_rank(comm, rank, error)
    call MPI_Barrier(comm, error)
    total = rank
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, error)
    if (total /= ranks * (ranks - 1) / 2) error stop 'the sum is wrong'
    flags = [.true., rank == 0]
    call MPI_Allreduce(flags, both, 2, MPI_LOGICAL, MPI_LAND, comm, error)
    if (any(both .neqv. [.true., .false.])) error stop 'the conjunction is wrong'
    pair = [dble(-rank), dble(rank)]
    call MPI_Allreduce(pair, least, 1, MPI_2DOUBLE_PRECISION, MPI_MINLOC, comm, error)
    if (nint(least(2)) /= ranks - 1) error stop 'the location is wrong'
    call MPI_Allgather(rank, 1, MPI_INTEGER, all, 1, MPI_INTEGER, comm, error)
    if (any(all(:ranks) /= [(peer, peer = 0, ranks - 1)])) error stop 'the allgather is wrong'
    call MPI_Comm_free(comm, error)
  end do
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Finalize(error)
  print '(a, i0, a)', 'rank ', rank, ' expects: barrier 2 allreduce 6 allgather 2'
end program
