ring: ring.c
	$(CC) -std=c99 -O2 -o $@ $<
