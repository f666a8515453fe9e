/*
 * A preload that shows wirecm's built-in devices under /sys/class/infiniband and /dev/infiniband.
 *
 * It answers the calls of libc that take an absolute path there, from what verbs say at that
 * moment, so it needs no privilege and leaves nothing on disk. Every other call passes through.
 */
#ifndef WIRECM_VIEW_H
#define WIRECM_VIEW_H

/* Each function must be defined under its own name, not as a checked or 64-bit alias. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

#define FOUND_ONCE(function, search)                                         \
	({                                                                   \
		static void *_Atomic found;                                  \
		if (!found)                                                  \
			found = search;                                      \
		(__typeof__(&function))found;                                \
	})

/* The definition of a function that ours hides. */
#define NEXT(function) FOUND_ONCE(function, dlsym(RTLD_NEXT, #function))

/*
 * The same, for a function of which libc keeps several versions. Before glibc 2.36, RTLD_NEXT finds
 * the oldest, and the oldest realpath refuses to allocate its result. A library's handle finds the
 * newest. Getting one may allocate, so this is not for calls that an allocator makes as it starts.
 */
#define NEWEST(function) FOUND_ONCE(function, newest(#function))

static inline void *newest(const char *name)
{
	void *next = dlsym(RTLD_NEXT, name), *library;
	Dl_info where;

	if (dladdr(next, &where) && (library = dlopen(where.dli_fname, RTLD_LAZY | RTLD_NOLOAD))) {
		next = dlsym(library, name);
		dlclose(library);
	}
	return next;
}

enum node_kind { NODE_MISSING, NODE_DIRECTORY, NODE_FILE, NODE_DEVICE };

enum { PATH_ROOM = 256 };

struct node {
	enum node_kind kind;
	char path[PATH_ROOM]; /* with no ".", ".." or spare slash */
	char text[128];       /* a file's content */
};

/* Receives a directory's entries, some of them more than once. */
typedef void entry_sink(void *argument, const char *name, enum node_kind kind);

/* Whether the path is one of ours; if so it fills in the node. `sink` may be NULL. */
bool look_up(const char *path, struct node *node, entry_sink *sink, void *argument);

#endif
