/* Rank 0 reads 1 MiB from the last rank's window with MPI_Get, and checks it.
 *
 * The argument is the kind of window: allocate (as in osu_get_latency), create or shared.
 * With "none", the program only initialises MPI.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { SIZE = 1 << 16, REPEATS = 16 };

static char own[SIZE], copy[SIZE];

static void read_window(const char *kind, int rank, int last)
{
	char *memory = own;
	MPI_Win window;

#ifdef SHARED
	if (!strcmp(kind, "shared"))
		MPI_Win_allocate_shared(SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
	else
#endif
	if (!strcmp(kind, "allocate"))
		MPI_Win_allocate(SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
	else
		MPI_Win_create(memory, SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	memset(memory, rank, SIZE);
	MPI_Win_fence(0, window);
	for (int repeat = 0; repeat < REPEATS; repeat++) {
		if (rank == 0)
			MPI_Get(copy, SIZE, MPI_CHAR, last, 0, SIZE, MPI_CHAR, window);
		MPI_Win_fence(0, window);
	}
	if (rank == 0 && (copy[0] != last || copy[SIZE - 1] != last))
		MPI_Abort(MPI_COMM_WORLD, 1);
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (strcmp(argv[1], "none"))
		read_window(argv[1], rank, ranks - 1);
	MPI_Finalize();
	if (rank == 0)
		printf("one_sided: %d ranks are done\n", ranks);
	return 0;
}
