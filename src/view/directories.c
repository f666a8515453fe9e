/* The calls of libc that list a directory. */
#include "view.h"

#include <dirent.h>
#include <errno.h>
#include <glob.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* Programs still call readdir_r. */

_Static_assert(sizeof(struct dirent) == sizeof(struct dirent64), "one entry serves both forms of a call");

/* One of our directories, open. Its address is the program's DIR. */
struct listing {
	atomic_bool taken;
	bool out_of_memory;
	struct dirent *entries;
	long count, next;
};

/* A fixed table tells ours from libc's by address, with no lock for a fork to catch held. */
enum { MOST_LISTINGS = 256 };
static struct listing listings[MOST_LISTINGS];

static struct listing *ours(DIR *directory)
{
	return (uintptr_t)directory - (uintptr_t)listings < sizeof(listings) ? (struct listing *)directory : NULL;
}

static void append(void *argument, const char *name, enum node_kind kind)
{
	static const unsigned char types[] = {
		[NODE_DIRECTORY] = DT_DIR, [NODE_FILE] = DT_REG, [NODE_DEVICE] = DT_CHR};
	struct listing *listing = argument;
	struct dirent *entries, *entry;

	for (long i = 0; i < listing->count; i++)
		if (!strcmp(listing->entries[i].d_name, name))
			return;
	entries = reallocarray(listing->entries, listing->count + 1, sizeof(*entries));
	if (!entries) {
		listing->out_of_memory = true;
		return;
	}
	listing->entries = entries;
	entry = &entries[listing->count++];
	*entry = (struct dirent){
		.d_ino = listing->count, .d_off = listing->count, .d_reclen = sizeof(*entry), .d_type = types[kind]};
	snprintf(entry->d_name, sizeof(entry->d_name), "%s", name);
}

/* Whether the path is one of ours. If it is, but cannot be listed, there are no entries and errno says why. */
static bool list(const char *path, struct listing *listing)
{
	struct node node;

	if (!look_up(path, &node, append, listing))
		return false;
	append(listing, ".", NODE_DIRECTORY);
	append(listing, "..", NODE_DIRECTORY);
	if (node.kind != NODE_DIRECTORY || listing->out_of_memory) {
		free(listing->entries);
		listing->entries = NULL;
		errno = node.kind == NODE_DIRECTORY ? ENOMEM : node.kind == NODE_MISSING ? ENOENT : ENOTDIR;
	}
	return true;
}

static struct dirent *take_next(struct listing *listing)
{
	return listing->next >= 0 && listing->next < listing->count ? &listing->entries[listing->next++] : NULL;
}

EXPORT DIR *opendir(const char *path)
{
	struct listing found = {0};

	if (!list(path, &found))
		return NEXT(opendir)(path);
	if (!found.entries)
		return NULL;
	for (struct listing *slot = listings; slot < listings + MOST_LISTINGS; slot++) {
		if (!atomic_exchange(&slot->taken, true)) {
			slot->entries = found.entries;
			slot->count = found.count;
			slot->next = 0;
			return (DIR *)slot;
		}
	}
	free(found.entries);
	errno = EMFILE;
	return NULL;
}

EXPORT int closedir(DIR *directory)
{
	struct listing *listing = ours(directory);

	if (!listing)
		return NEXT(closedir)(directory);
	free(listing->entries);
	listing->taken = false;
	return 0;
}

EXPORT int dirfd(DIR *directory)
{
	if (!ours(directory))
		return NEXT(dirfd)(directory);
	errno = ENOTSUP;
	return -1;
}

EXPORT long telldir(DIR *directory)
{
	return ours(directory) ? ours(directory)->next : NEXT(telldir)(directory);
}

EXPORT void seekdir(DIR *directory, long position)
{
	if (ours(directory))
		ours(directory)->next = position;
	else
		NEXT(seekdir)(directory, position);
}

EXPORT void rewinddir(DIR *directory)
{
	if (ours(directory))
		ours(directory)->next = 0;
	else
		NEXT(rewinddir)(directory);
}

typedef int entry_filter(const struct dirent *);
typedef int entry_order(const struct dirent **, const struct dirent **);

/* Hands over a listing as scandir does. */
static int scan(struct listing *listing, struct dirent ***result, entry_filter *keep, entry_order *order)
{
	struct dirent **kept = listing->entries ? calloc(listing->count, sizeof(*kept)) : NULL;
	int count = 0;

	for (struct dirent *entry; kept && (entry = take_next(listing));) {
		if (keep && !keep(entry))
			continue;
		if ((kept[count] = malloc(sizeof(*entry)))) {
			*kept[count++] = *entry;
			continue;
		}
		while (count)
			free(kept[--count]);
		free(kept);
		kept = NULL;
	}
	free(listing->entries);
	if (!kept)
		return -1;
	if (order)
		qsort(kept, count, sizeof(*kept), (int (*)(const void *, const void *))order);
	*result = kept;
	return count;
}

/* Each of these has a twin with 64 in its name. libc's own scandir and glob do not call ours. */
#define CALLS(bits)                                                                                        \
	EXPORT struct dirent##bits *readdir##bits(DIR *directory)                                          \
	{                                                                                                  \
		return ours(directory) ? (void *)take_next(ours(directory)) : NEXT(readdir##bits)(directory); \
	}                                                                                                  \
	EXPORT int readdir##bits##_r(DIR *directory, struct dirent##bits *entry, struct dirent##bits **result) \
	{                                                                                                  \
		struct dirent *next;                                                                       \
		if (!ours(directory))                                                                      \
			return NEXT(readdir##bits##_r)(directory, entry, result);                          \
		next = take_next(ours(directory));                                                         \
		*result = next ? memcpy(entry, next, offsetof(struct dirent, d_name) + strlen(next->d_name) + 1) : NULL; \
		return 0;                                                                                  \
	}                                                                                                  \
	EXPORT int scandir##bits(const char *path, struct dirent##bits ***result,                          \
				 int (*keep)(const struct dirent##bits *),                                 \
				 int (*order)(const struct dirent##bits **, const struct dirent##bits **)) \
	{                                                                                                  \
		struct listing found = {0};                                                                \
		if (!list(path, &found))                                                                   \
			return NEXT(scandir##bits)(path, result, keep, order);                             \
		return scan(&found, (struct dirent ***)result, (entry_filter *)keep, (entry_order *)order); \
	}                                                                                                  \
	EXPORT int glob##bits(const char *pattern, int flags, int (*on_error)(const char *, int),          \
			      glob##bits##_t *found)                                                       \
	{                                                                                                  \
		if (!(flags & GLOB_ALTDIRFUNC) && strstr(pattern, "/infiniband")) {                        \
			flags |= GLOB_ALTDIRFUNC;                                                          \
			found->gl_opendir = (void *)opendir;                                               \
			found->gl_readdir = (void *)readdir##bits;                                         \
			found->gl_closedir = (void *)closedir;                                             \
			found->gl_stat = stat##bits;                                                       \
			found->gl_lstat = lstat##bits;                                                     \
		}                                                                                          \
		return NEWEST(glob##bits)(pattern, flags, on_error, found);                                \
	}

CALLS()
CALLS(64)
