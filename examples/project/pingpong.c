/* Usage: pingpong PORT for the server, and pingpong PORT ADDRESS for the client. */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>

#include "frames.h"

enum { ROUNDS = 200 };

static void give(int peer, const struct frame *frame)
{
    if (send(peer, frame, sizeof *frame, 0) != sizeof *frame)
        err(1, "send");
}

static void take(int peer, struct frame *frame)
{
    if (recv(peer, frame, sizeof *frame, MSG_WAITALL) != sizeof *frame || !frame_is_intact(frame))
        errx(1, "a frame was lost or damaged");
}

static double microseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    if (argc < 2)
        errx(2, "usage: pingpong PORT [ADDRESS]");
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    struct sockaddr *place = (struct sockaddr *)&address;
    struct frame frame = frame_make("ping");
    int peer = socket(AF_INET, SOCK_STREAM, 0);

    if (argc == 2) {
        if (bind(peer, place, sizeof address) || listen(peer, 1) || (peer = accept(peer, 0, 0)) < 0)
            err(1, "port %s", argv[1]);
        for (int i = 0; i < ROUNDS; i++) {
            take(peer, &frame);
            give(peer, &frame);
        }
        return 0;
    }
    if (inet_pton(AF_INET, argv[2], &address.sin_addr) != 1 || connect(peer, place, sizeof address))
        err(1, "%s", argv[2]);
    double start = microseconds();
    for (int i = 0; i < ROUNDS; i++) {
        give(peer, &frame);
        take(peer, &frame);
    }
    printf("round trip: %.2f us\n", (microseconds() - start) / ROUNDS);
    return 0;
}
