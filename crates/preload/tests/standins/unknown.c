/* With LIBRARY, an MPI that is none of the known ones and has no PMPI names. Without, its program. */
int MPI_Init(int *argc, char ***argv);
int MPI_Comm_rank(long comm, int *rank);
int MPI_Alltoallv(long a, long b, long c, long d, long e, long f, long g, long h, long i);

#ifdef LIBRARY
int MPI_Init(int *argc, char ***argv) { return argv ? *argc + 40 : 0; }
int MPI_Comm_rank(long comm, int *rank) { return *rank = comm; }
int MPI_Alltoallv(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i;
}
#else
int main(int argc, char **argv) {
    return MPI_Init(&argc, &argv) != 41 || MPI_Alltoallv(1, 2, 3, 4, 5, 6, 7, 8, 9) != 285;
}
#endif
