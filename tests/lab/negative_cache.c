/* A stand-in for an NFS client's cache of missing files, to load with LD_PRELOAD.
 *
 * Once a path below $NEGATIVE_CACHE has been found missing, it and all below it stay missing for
 * this process until it opens the directory that holds it, or creates the path itself.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MOST 4096
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
static char *missing[MOST];
static int count;

static int is_hidden(const char *path)
{
	for (int i = 0; i < count; i++) {
		size_t length = strlen(missing[i]);
		if (length && !strncmp(missing[i], path, length) && strchr("/", path[length])) {
			errno = ENOENT;
			return 1;
		}
	}
	return 0;
}

static int note(const char *path, int result)
{
	const char *top = getenv("NEGATIVE_CACHE");
	if (result < 0 && errno == ENOENT && top && strstr(path, top) == path && count < MOST)
		missing[count++] = strdup(path);
	return result;
}

/* Forgets the names in the directory that is the first `length` bytes of `path`. */
static void forget(const char *path, size_t length)
{
	for (int i = 0; i < count; i++)
		if (!strncmp(missing[i], path, length) && strrchr(missing[i], '/') == missing[i] + length)
			missing[i][0] = 0;
}

static void forget_siblings(const char *path)
{
	if (strrchr(path, '/'))
		forget(path, strrchr(path, '/') - path);
}

int stat64(const char *path, struct stat64 *status)
{
	return is_hidden(path) ? -1 : note(path, REAL(stat64)(path, status));
}

int open64(const char *path, int flags, ...)
{
	va_list more;
	va_start(more, flags);
	mode_t mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(more, mode_t) : 0;
	va_end(more);
	if (flags & O_CREAT) {
		forget_siblings(path);
		return REAL(open64)(path, flags, mode);
	}
	return is_hidden(path) ? -1 : note(path, REAL(open64)(path, flags, mode));
}

int mkdir(const char *path, mode_t mode)
{
	forget_siblings(path);
	return REAL(mkdir)(path, mode);
}

DIR *opendir(const char *path)
{
	forget(path, strlen(path));
	return REAL(opendir)(path);
}
