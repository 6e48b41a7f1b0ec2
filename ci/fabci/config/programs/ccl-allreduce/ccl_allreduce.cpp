// Sums vectors of growing size with oneCCL on the CPU. MPI only carries the store's address.
#include <mpi.h>

#include <cstdio>
#include <oneapi/ccl.hpp>
#include <vector>

static bool sums_are_right(int rank, int ranks)
{
	ccl::shared_ptr_class<ccl::kvs> store;
	ccl::kvs::address_type address;
	if (rank == 0) {
		store = ccl::create_main_kvs();
		address = store->get_address();
	}
	MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
	if (rank != 0)
		store = ccl::create_kvs(address);
	auto everyone = ccl::create_communicator(ranks, rank, store);

	bool right = true;
	for (int count = 1; count <= 1 << 18; count *= 64) {
		std::vector<int> mine(count), sums(count);
		for (int index = 0; index < count; index++)
			mine[index] = rank + index % 1000;
		ccl::allreduce(mine.data(), sums.data(), count, ccl::reduction::sum, everyone).wait();
		for (int index = 0; index < count; index++)
			right &= sums[index] == ranks * (ranks - 1) / 2 + ranks * (index % 1000);
	}
	return right;
}

int main(int argc, char **argv)
{
	int rank, ranks;

	ccl::init();
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks < 2 || !sums_are_right(rank, ranks)) {
		std::fprintf(stderr, "ccl_allreduce: rank %d of %d has a wrong sum\n", rank, ranks);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
	MPI_Finalize();
	if (rank == 0)
		std::printf("ccl_allreduce: %d ranks agree\n", ranks);
}
