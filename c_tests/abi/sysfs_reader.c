/* Looks for an RDMA device in sysfs with the calls that UCX, NCCL and MPI libraries use. */
#include <dirent.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static int visible(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

int main(void)
{
	FILE *type = fopen("/sys/class/infiniband/wirecm0/ports/1/gid_attrs/types/0", "re");
	struct dirent **devices;
	char text[PATH_MAX];
	glob_t found;

	if (scandir("/sys/class/infiniband", &devices, visible, alphasort) == 1)
		printf("scandir %s\n", devices[0]->d_name);
	if (glob("/sys/class/infiniband/*/ports/?/state", 0, NULL, &found) == 0)
		printf("glob %s\n", found.gl_pathv[0]);
	if (realpath("/sys/class/infiniband//wirecm0/ports/../device/", text))
		printf("realpath %s\n", text);
	if (type && fgets(text, sizeof(text), type))
		printf("fopen %s", text);
	return 0;
}
