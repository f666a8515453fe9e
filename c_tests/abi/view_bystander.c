/* Calls that must act under `wirecm run` as they do without it, on any version of glibc. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHOW(call) printf("%s: %d\n", #call, call)

int main(void)
{
	char *resolved = realpath("/etc/../etc", NULL);
	struct stat status;
	glob_t found;

	puts(resolved ?: "realpath does not allocate");
	free(resolved);
	unlink("dangling");
	SHOW(symlink("nowhere", "dangling"));
	SHOW(glob("dangling", 0, NULL, &found));
	SHOW(stat("dangling", &status));
	SHOW(lstat("dangling", &status));
	SHOW(fstatat(AT_FDCWD, "dangling", &status, AT_SYMLINK_NOFOLLOW));
	SHOW(fstatat(AT_FDCWD, "/sys/class/infiniband/nothing", &status, AT_EMPTY_PATH));
	return 0;
}
