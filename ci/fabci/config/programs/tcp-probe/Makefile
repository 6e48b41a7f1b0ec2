# A static program also runs on hosts of other distributions. Not every compiler can make one.
tcp_probe: tcp_probe.c
	$(CC) -std=gnu99 -O2 -static -o $@ $< || $(CC) -std=gnu99 -O2 -o $@ $<
