/* Passes a frame from each rank to the next, and back to the first. */
#include <mpi.h>
#include <stdio.h>

#include "frames.h"

int main(int argc, char **argv)
{
    struct frame sent = frame_make("around"), got = {0};
    int rank, size;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 0) {
        MPI_Sendrecv(&sent, sizeof sent, MPI_BYTE, 1 % size, 0, &got, sizeof got, MPI_BYTE,
                     size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(&got, sizeof got, MPI_BYTE, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(&got, sizeof got, MPI_BYTE, (rank + 1) % size, 0, MPI_COMM_WORLD);
    }
    if (!frame_is_intact(&got))
        MPI_Abort(MPI_COMM_WORLD, 1);
    if (rank == 0)
        printf("the frame went around %d ranks\n", size);
    return MPI_Finalize();
}
