shmem_ring: shmem_ring.c
	$(CC) -std=gnu99 -O2 -o $@ $<
