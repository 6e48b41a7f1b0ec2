// Does what its arguments say, in order. Most steps take the next argument as their value.
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#define STEP(name) (!strcmp(step, name))

static void must(int is_fine) { if (!is_fine) { perror("steps"); exit(9); } }
static void *hang_in_thread(void *unused) { for (;;) pause(); }
static void hang_in_child(void) { for (;;) pause(); }
static void hang_in_main(void) { for (;;) pause(); }

static int open_shm(const char *name, int flags) {
    int fd = shm_open(name, O_RDWR | flags, 0600);
    must(fd >= 0 && !ftruncate(fd, 4096));
    return fd;
}

static void map(int fd) {
    must(mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) != MAP_FAILED && !close(fd));
}

static void meet(int is_server, const char *port) {
    struct sockaddr_in at = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (is_server) must(!bind(fd, (void *)&at, sizeof at) && !listen(fd, 1) && accept(fd, 0, 0) >= 0);
    else must(!connect(fd, (void *)&at, sizeof at));
}

int main(int argc, char **argv) {
    setbuf(stdout, 0);
    for (char *step; (step = *++argv);) {
        pthread_t thread;
        if STEP("hang") hang_in_main();
        else if STEP("thread") pthread_create(&thread, 0, hang_in_thread, 0);
        else if STEP("child") { if (!fork()) hang_in_child(); }
        else if STEP("crash") raise(SIGSEGV);
        else if STEP("overrun") { volatile char *one = malloc(1); one[1] = 1; free((void *)one); }
        else if STEP("say") puts(*++argv);
        else if STEP("serve") meet(1, *++argv);
        else if STEP("call") meet(0, *++argv);
        else if STEP("await") for (++argv; access(*argv, F_OK);) usleep(5000);
        else if STEP("touch") must(creat(*++argv, 0600) >= 0);
        else if STEP("create") open_shm(*++argv, O_CREAT | O_EXCL);
        else if STEP("create-and-map") map(open_shm(*++argv, O_CREAT | O_EXCL));
        else if STEP("map") map(open_shm(*++argv, 0));
        else if STEP("attach") must(shmat(shmget(atoi(*++argv), 4096, IPC_CREAT | 0600), 0, 0) != (void *)-1);
        else must(0);
    }
}
