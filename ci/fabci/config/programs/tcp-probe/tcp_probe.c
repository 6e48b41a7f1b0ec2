/*
 * Measures the TCP link between two hosts, for check-fabric.
 *
 *   tcp_probe interface ADDRESS                   print the name and MTU of its interface, if any
 *   tcp_probe server PORT SECONDS SILENCE
 *   tcp_probe client PORT SECONDS SILENCE ADDRESS
 *
 * The client measures the latency, and then the bandwidth in each direction for SECONDS. Either
 * side fails if the other is silent for SILENCE seconds.
 *
 * Each direction has a connection of its own, which the receiver resets when its time is up. So a
 * slow link takes no longer than a fast one, however much data the sender's buffers hold.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 1 << 18, MOST_PINGS = 200, FIGURE_LENGTH = 32 };
enum { PING = 'p', END_OF_PINGS = 'e' };

/* The stream repeats its first BLOCK bytes. With two copies, any part of it is contiguous. */
static unsigned char pattern[2 * BLOCK], received[BLOCK];
static double seconds, silence;

static void fail(const char *what)
{
	if (errno == EAGAIN || errno == EINPROGRESS)
		fprintf(stderr, "tcp_probe: %s: no answer in %g s\n", what, silence);
	else
		fprintf(stderr, "tcp_probe: %s: %s\n", what, strerror(errno));
	exit(1);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static int configured(int fd)
{
	struct timeval limit = { (time_t)silence, (silence - (time_t)silence) * 1e6 };
	int on = 1;

	if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) ||
	    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit)) ||
	    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)))
		fail("cannot set up a socket");
	return fd;
}

static struct addrinfo *resolve(const char *address, const char *port)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV }, *found;
	int error = getaddrinfo(address, port, &hints, &found);

	if (error) {
		fprintf(stderr, "tcp_probe: cannot resolve %s: %s\n", address, gai_strerror(error));
		exit(1);
	}
	return found;
}

static int connect_to(const struct addrinfo *server)
{
	int fd = socket(server->ai_family, SOCK_STREAM, 0);

	if (fd < 0 || connect(configured(fd), server->ai_addr, server->ai_addrlen))
		fail("cannot connect");
	return fd;
}

/* Listens on IPv6 and IPv4 at once, or on IPv4 alone where the kernel has no IPv6. */
static int listen_on(int port)
{
	struct sockaddr_in6 any6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	struct sockaddr_in any4 = { .sin_family = AF_INET, .sin_port = htons(port) };
	int fd = socket(AF_INET6, SOCK_STREAM, 0), off = 0, failed;

	if (fd >= 0) {
		failed = setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off)) ||
			 bind(fd, (struct sockaddr *)&any6, sizeof(any6));
	} else {
		fd = socket(AF_INET, SOCK_STREAM, 0);
		failed = bind(fd, (struct sockaddr *)&any4, sizeof(any4));
	}
	if (failed || listen(fd, 4))
		fail("cannot listen");
	return fd;
}

static int accept_on(int listener)
{
	int fd = accept(listener, NULL, NULL);

	if (fd < 0)
		fail("the client did not connect");
	return configured(fd);
}

static void send_message(int fd, const void *data, size_t length)
{
	if (send(fd, data, length, MSG_NOSIGNAL) != (ssize_t)length)
		fail("cannot send a message");
}

static void receive_message(int fd, void *data, size_t length)
{
	errno = ECONNRESET; /* the end of the stream sets no errno */
	if (recv(fd, data, length, MSG_WAITALL) != (ssize_t)length)
		fail("a small message did not arrive");
}

/* Sends until the receiver resets the connection. Only the receiver judges what arrived. */
static void send_stream(int fd)
{
	size_t offset = 0;
	ssize_t count;

	while ((count = send(fd, pattern + offset, BLOCK, MSG_NOSIGNAL)) > 0)
		offset = (offset + count) % BLOCK;
	close(fd);
}

/* Returns the bandwidth in MB/s. */
static double receive_stream(int fd)
{
	struct linger reset = { 1, 0 };
	unsigned long long total = 0;
	double began = now(), elapsed;

	do {
		ssize_t count;

		errno = ECONNRESET;
		if ((count = recv(fd, received, BLOCK, 0)) <= 0)
			fail("small messages arrive, but a stream does not (check the path's MTU)");
		if (memcmp(received, pattern + total % BLOCK, count)) {
			fprintf(stderr, "tcp_probe: the data was corrupted after byte %llu\n", total);
			exit(1);
		}
		total += count;
	} while ((elapsed = now() - began) < seconds);
	setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
	close(fd);
	return total / elapsed / 1e6;
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns half of the median round trip, in microseconds. */
static double measure_latency(int fd)
{
	double trips[MOST_PINGS], deadline = now() + seconds;
	char message = PING;
	int count = 0;

	do {
		double began = now();

		send_message(fd, &message, 1);
		receive_message(fd, &message, 1);
		trips[count++] = now() - began;
	} while (count < MOST_PINGS && now() < deadline);
	message = END_OF_PINGS;
	send_message(fd, &message, 1);
	qsort(trips, count, sizeof(*trips), ascending);
	return trips[(count - 1) / 2] / 2 * 1e6;
}

static void run_server(const char *port)
{
	int listener = listen_on(atoi(port)), control = accept_on(listener);
	char message, figure[FIGURE_LENGTH] = "";

	configured(listener); /* only the first connection may take any time to come */
	for (receive_message(control, &message, 1); message == PING;
	     receive_message(control, &message, 1))
		send_message(control, &message, 1);
	send_stream(accept_on(listener));
	snprintf(figure, sizeof(figure), "%.6g", receive_stream(accept_on(listener)));
	send_message(control, figure, sizeof(figure));
}

static void run_client(const char *port, const char *address)
{
	const struct addrinfo *server = resolve(address, port);
	int control = connect_to(server);
	char figure[FIGURE_LENGTH + 1] = "";

	setvbuf(stdout, NULL, _IOLBF, 0);
	printf("latency: %.6g us\n", measure_latency(control));
	printf("from the server: %.6g MB/s\n", receive_stream(connect_to(server)));
	send_stream(connect_to(server));
	receive_message(control, figure, FIGURE_LENGTH);
	printf("to the server: %s MB/s\n", figure);
}

static int has_address(const struct ifaddrs *interface, const struct sockaddr *wanted)
{
	const struct sockaddr *own = interface->ifa_addr;
	in_addr_t wanted4;

	if (!own || own->sa_family != wanted->sa_family)
		return 0;
	if (own->sa_family == AF_INET6)
		return IN6_ARE_ADDR_EQUAL(&((const struct sockaddr_in6 *)own)->sin6_addr,
					  &((const struct sockaddr_in6 *)wanted)->sin6_addr);
	wanted4 = ((const struct sockaddr_in *)wanted)->sin_addr.s_addr;
	if (interface->ifa_flags & IFF_LOOPBACK && ntohl(wanted4) >> 24 == IN_LOOPBACKNET)
		return 1;
	return ((const struct sockaddr_in *)own)->sin_addr.s_addr == wanted4;
}

static void describe_interface(const char *address)
{
	const struct sockaddr *wanted = resolve(address, "0")->ai_addr;
	struct ifreq request = { 0 };
	struct ifaddrs *one;

	if (getifaddrs(&one))
		fail("cannot list the interfaces");
	while (one && !has_address(one, wanted))
		one = one->ifa_next;
	if (!one)
		return;
	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", one->ifa_name);
	if (ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCGIFMTU, &request))
		fail("cannot read the MTU");
	printf("%s %s %d\n", one->ifa_name, one->ifa_flags & IFF_RUNNING ? "up" : "down",
	       request.ifr_mtu);
}

int main(int argc, char **argv)
{
	int is_server = argc == 5 && !strcmp(argv[1], "server");
	int is_client = argc == 6 && !strcmp(argv[1], "client");

	if (argc == 3 && !strcmp(argv[1], "interface")) {
		describe_interface(argv[2]);
		return 0;
	}
	if (!(is_server || is_client) || (seconds = atof(argv[3])) <= 0 ||
	    (silence = atof(argv[4])) <= 0) {
		fprintf(stderr, "usage: tcp_probe interface ADDRESS | server PORT SECONDS SILENCE"
				" | client PORT SECONDS SILENCE ADDRESS\n");
		return 2;
	}
	for (unsigned i = 0; i < BLOCK; i++)
		pattern[i] = pattern[BLOCK + i] = (i * 2654435761u) >> 24;
	if (is_server)
		run_server(argv[2]);
	else
		run_client(argv[2], argv[5]);
	return 0;
}
