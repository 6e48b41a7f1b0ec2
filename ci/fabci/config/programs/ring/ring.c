/* Passes messages of growing size around all ranks, and checks every byte at every hop. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGEST = 1 << 20, GROWTH = 32 };

static unsigned char expected(int hop, int offset)
{
	return (unsigned char)(hop * 131 + offset * 7 + (offset >> 8));
}

static void send_on(unsigned char *data, int size, int rank, int ranks)
{
	for (int offset = 0; offset < size; offset++)
		data[offset] = expected(rank, offset);
	MPI_Send(data, size, MPI_BYTE, (rank + 1) % ranks, 0, MPI_COMM_WORLD);
}

static void receive(unsigned char *data, int size, int rank, int ranks)
{
	int sender = (rank + ranks - 1) % ranks, count;
	MPI_Status status;

	MPI_Recv(data, size, MPI_BYTE, sender, 0, MPI_COMM_WORLD, &status);
	MPI_Get_count(&status, MPI_BYTE, &count);
	for (int offset = 0; offset < size; offset++) {
		if (count != size || data[offset] != expected(sender, offset)) {
			fprintf(stderr, "ring: rank %d got a wrong byte at %d of %d\n", rank, offset, size);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
}

int main(int argc, char **argv)
{
	unsigned char *data = malloc(LARGEST);
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	/* A launcher of another MPI starts each rank as a world of its own. */
	if (ranks < 2 || !data) {
		fprintf(stderr, "ring: %s\n", data ? "this rank is alone" : "out of memory");
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
	for (int size = 1; size <= LARGEST; size *= GROWTH) {
		if (rank == 0)
			send_on(data, size, rank, ranks);
		receive(data, size, rank, ranks);
		if (rank != 0)
			send_on(data, size, rank, ranks);
	}
	MPI_Finalize();
	if (rank == 0)
		printf("ring: %d ranks passed every message on\n", ranks);
	free(data);
	return 0;
}
