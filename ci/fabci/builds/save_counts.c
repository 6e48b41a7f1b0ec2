/* Linked into every program and library of a build in mode cov.
 *
 * gcov writes its counts when a process exits, which a process that is ended by a signal never
 * does. This writes them on the signals that ask a process to stop. It also keeps a file for as
 * long as the process has counts that are not written, so that fabci can name those that lost them.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NOWHERE "/dev/null"

/* Each library has its own counts and its own copy of these functions. */
__attribute__((visibility("hidden"))) void __gcov_dump(void);
__attribute__((visibility("hidden"))) void __gcov_reset(void);
extern char *program_invocation_short_name;

static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP};
static struct sigaction previous[NSIG];
static char marker[4096];
static pid_t owner;
static int saved_stderr = -1;

static void remove_marker(void)
{
    if (owner == getpid())
        unlink(marker);
}

/* With this priority it runs after the program's own destructors, and just before gcov's. */
__attribute__((destructor(101))) static void finish(void)
{
    const char *directory = getenv("GCOV_PREFIX");
    int nowhere;

    remove_marker();
    if (!directory || strcmp(directory, NOWHERE))
        return;
    /* gcov would complain about each file that it cannot write. */
    saved_stderr = dup(STDERR_FILENO);
    nowhere = open(NOWHERE, O_WRONLY);
    dup2(nowhere, STDERR_FILENO);
    close(nowhere);
}

/* The process goes on if this is a library that is being unloaded. */
static void restore_stderr(void)
{
    if (saved_stderr >= 0) {
        dup2(saved_stderr, STDERR_FILENO);
        close(saved_stderr);
    }
}

/* It has to run after gcov's destructor, and the attribute refuses the priorities for that. */
__attribute__((section(".fini_array.00001"), used)) static void (*last)(void) = restore_stderr;

static void save_counts(int number, siginfo_t *info, void *context)
{
    struct sigaction *next = &previous[number];

    __gcov_dump();
    __gcov_reset(); /* the process may go on, and must not write the same counts again */
    if (next->sa_handler == SIG_DFL) {
        remove_marker();
        sigaction(number, next, NULL);
        raise(number);
    } else if (next->sa_flags & SA_SIGINFO) {
        next->sa_sigaction(number, info, context);
    } else {
        next->sa_handler(number);
    }
}

__attribute__((constructor)) static void start(void)
{
    const char *directory = getenv("GCOV_PREFIX"), *test = getenv("GCOV_FABCI_TEST");
    struct sigaction action = {.sa_sigaction = save_counts, .sa_flags = SA_SIGINFO};
    char host[256] = "";
    int file;

    if (!directory) /* the counts would go to where it was compiled, which is in the cache */
        setenv("GCOV_PREFIX", NOWHERE, 1);
    if (!directory || !test)
        return;
    owner = getpid();
    mkdir(directory, 0777);
    gethostname(host, sizeof(host) - 1);
    snprintf(marker, sizeof(marker), "%s/%s.%d.unsaved", directory, host, (int)owner);
    file = open(marker, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (file >= 0) {
        dprintf(file, "%s\n%s\n", program_invocation_short_name, test);
        close(file);
    }
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < sizeof(stop_signals) / sizeof(*stop_signals); i++) {
        int number = stop_signals[i];

        sigaction(number, NULL, &previous[number]);
        /* A handler that was there first keeps its say on whether system calls are restarted. */
        action.sa_flags = SA_SIGINFO | (previous[number].sa_flags & SA_RESTART);
        if (previous[number].sa_handler != SIG_IGN)
            sigaction(number, &action, NULL);
    }
}
