/* The calls of libc that open or examine one path. */
#include "view.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

/* What programs built with _FORTIFY_SOURCE call. */
int __open_2(const char *, int);
int __open64_2(const char *, int);
int __openat_2(int, const char *, int);
int __openat64_2(int, const char *, int);
char *__realpath_chk(const char *, char *, size_t);

static int fail(int error)
{
	errno = error;
	return -1;
}

/* A real path of the same kind and permissions. */
static const char *stand_in(const struct node *node)
{
	static const char *const paths[] = {
		[NODE_MISSING] = "/proc/sys/wirecm-missing",
		[NODE_DIRECTORY] = "/proc/sys",
		[NODE_FILE] = "/proc/version",
		[NODE_DEVICE] = "/dev/null",
	};

	return paths[node->kind];
}

/* Tools that walk a tree take two directories with one number for a loop. This is FNV-1a. */
static uint32_t inode(const struct node *node)
{
	uint32_t hash = 2166136261;

	for (const char *c = node->path; *c; c++)
		hash = (hash ^ (uint8_t)*c) * 16777619;
	return hash;
}

static int open_node(const struct node *node, int flags)
{
	int fd;

	if (node->kind == NODE_DIRECTORY)
		return fail(EOPNOTSUPP);
	if (node->kind != NODE_FILE)
		return NEXT(open)(stand_in(node), flags & ~O_CREAT);
	if (flags & O_DIRECTORY)
		return fail(ENOTDIR);
	if ((flags & O_ACCMODE) != O_RDONLY)
		return fail(EACCES);
	fd = memfd_create("wirecm-view", flags & O_CLOEXEC ? MFD_CLOEXEC : 0);
	if (fd >= 0 && pwrite(fd, node->text, strlen(node->text), 0) < 0) {
		close(fd);
		return fail(ENOMEM);
	}
	return fd;
}

static FILE *open_stream(const struct node *node, const char *mode)
{
	int access = *mode == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR;
	int fd = open_node(node, access | (strchr(mode, 'e') ? O_CLOEXEC : 0));
	FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);

	if (fd >= 0 && !stream)
		close(fd);
	return stream;
}

static char *resolve(const struct node *node, char *resolved)
{
	if (node->kind == NODE_MISSING) {
		errno = ENOENT;
		return NULL;
	}
	return resolved ? strcpy(resolved, node->path) : strdup(node->path);
}

/* The mode, which is there only when a file may be made. */
#define MODE_AFTER(flags)                                                    \
	({                                                                   \
		mode_t mode = 0;                                             \
		va_list rest;                                                \
		va_start(rest, flags);                                       \
		if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE)     \
			mode = va_arg(rest, mode_t);                         \
		va_end(rest);                                                \
		mode;                                                        \
	})

/* Defines a function whose result for one of our paths is `answer`. */
#define ANSWER(type, name, parameters, arguments, answer)                    \
	EXPORT type name parameters                                          \
	{                                                                    \
		struct node node;                                            \
		if (look_up(path, &node, NULL, NULL))                        \
			return answer;                                       \
		return NEXT(name) arguments;                                 \
	}

/* Defines a function that is asked about the stand-in instead. */
#define REDIRECT(type, name, parameters, arguments) \
	ANSWER(type, name, parameters, arguments, (path = stand_in(&node), NEXT(name) arguments))

/* The same, for one that reports an inode number. */
#define EXAMINE(name, parameters, arguments, number)      \
	ANSWER(int, name, parameters, arguments,          \
	       (path = stand_in(&node), NEXT(name) arguments ?: (status->number = inode(&node), 0)))

/* Before glibc 2.33 there is no `stat` in libc: programs built then call `__xstat`. */
#if __GLIBC_PREREQ(2, 33)
#define STAT_CALLS(bits)                                                                             \
	EXAMINE(stat##bits, (const char *path, struct stat##bits *status), (path, status), st_ino)   \
	EXAMINE(lstat##bits, (const char *path, struct stat##bits *status), (path, status), st_ino)  \
	EXAMINE(fstatat##bits, (int at, const char *path, struct stat##bits *status, int flags),     \
		(at, path, status, flags), st_ino)                                                   \
	EXPORT int __xstat##bits(int version, const char *path, struct stat##bits *status)           \
	{                                                                                            \
		(void)version;                                                                       \
		return stat##bits(path, status);                                                     \
	}                                                                                            \
	EXPORT int __lxstat##bits(int version, const char *path, struct stat##bits *status)          \
	{                                                                                            \
		(void)version;                                                                       \
		return lstat##bits(path, status);                                                    \
	}                                                                                            \
	EXPORT int __fxstatat##bits(int version, int at, const char *path,                           \
				    struct stat##bits *status, int flags)                            \
	{                                                                                            \
		(void)version;                                                                       \
		return fstatat##bits(at, path, status, flags);                                       \
	}
#else
#define STAT_CALLS(bits)                                                                             \
	EXAMINE(__xstat##bits, (int version, const char *path, struct stat##bits *status),           \
		(version, path, status), st_ino)                                                     \
	EXAMINE(__lxstat##bits, (int version, const char *path, struct stat##bits *status),          \
		(version, path, status), st_ino)                                                     \
	EXAMINE(__fxstatat##bits,                                                                    \
		(int version, int at, const char *path, struct stat##bits *status, int flags),       \
		(version, at, path, status, flags), st_ino)
#endif

/* Most calls have a twin with 64 in its name. */
#define CALLS(bits)                                                                                  \
	ANSWER(int, open##bits, (const char *path, int flags, ...), (path, flags, MODE_AFTER(flags)), \
	       open_node(&node, flags))                                                              \
	ANSWER(int, openat##bits, (int at, const char *path, int flags, ...),                        \
	       (at, path, flags, MODE_AFTER(flags)), open_node(&node, flags))                        \
	ANSWER(int, __open##bits##_2, (const char *path, int flags), (path, flags),                  \
	       open_node(&node, flags))                                                              \
	ANSWER(int, __openat##bits##_2, (int at, const char *path, int flags), (at, path, flags),    \
	       open_node(&node, flags))                                                              \
	ANSWER(FILE *, fopen##bits, (const char *path, const char *mode), (path, mode),              \
	       open_stream(&node, mode))                                                             \
	STAT_CALLS(bits)

CALLS()
CALLS(64)

EXAMINE(statx, (int at, const char *path, int flags, unsigned int mask, struct statx *status),
	(at, path, flags, mask, status), stx_ino)

REDIRECT(int, access, (const char *path, int mode), (path, mode))
REDIRECT(int, eaccess, (const char *path, int mode), (path, mode))
REDIRECT(int, euidaccess, (const char *path, int mode), (path, mode))
REDIRECT(int, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
REDIRECT(ssize_t, readlink, (const char *path, char *target, size_t size), (path, target, size))
REDIRECT(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size),
	 (path, name, value, size))
REDIRECT(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size),
	 (path, name, value, size))
REDIRECT(ssize_t, listxattr, (const char *path, char *names, size_t size), (path, names, size))
REDIRECT(ssize_t, llistxattr, (const char *path, char *names, size_t size), (path, names, size))

EXPORT char *realpath(const char *path, char *resolved)
{
	struct node node;

	return look_up(path, &node, NULL, NULL) ? resolve(&node, resolved) : NEWEST(realpath)(path, resolved);
}

ANSWER(char *, __realpath_chk, (const char *path, char *resolved, size_t size), (path, resolved, size),
       resolve(&node, resolved))
ANSWER(char *, canonicalize_file_name, (const char *path), (path), resolve(&node, NULL))
