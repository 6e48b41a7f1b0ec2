/* Each PE puts a block to its neighbour, gets it back, and adds to a counter on PE 0. */
#include <shmem.h>
#include <stdio.h>

enum { WORDS = 4096 };

static long inbox[WORDS], outbox[WORDS], returned[WORDS];
static long counter;

static void check(int is_right, const char *what)
{
	if (!is_right) {
		fprintf(stderr, "shmem_ring: PE %d: %s\n", shmem_my_pe(), what);
		shmem_global_exit(1);
	}
}

int main(void)
{
	shmem_init();
	int me = shmem_my_pe(), pes = shmem_n_pes();
	int next = (me + 1) % pes, previous = (me + pes - 1) % pes;

	check(pes > 1, "it is alone");
	for (int word = 0; word < WORDS; word++)
		outbox[word] = (long)me * WORDS + word + 1;
	shmem_barrier_all();
	shmem_long_put(inbox, outbox, WORDS, next);
	shmem_long_atomic_add(&counter, me + 1, 0);
	shmem_barrier_all();
	shmem_long_get(returned, inbox, WORDS, next);
	for (int word = 0; word < WORDS; word++) {
		check(inbox[word] == (long)previous * WORDS + word + 1, "a put arrived wrong");
		check(returned[word] == outbox[word], "a get arrived wrong");
	}
	check(me != 0 || counter == (long)pes * (pes + 1) / 2, "an atomic add was lost");
	shmem_barrier_all();
	if (me == 0) {
		printf("shmem_ring: %d PEs agree\n", pes);
		fflush(stdout);
	}
	shmem_finalize();
	return 0;
}
