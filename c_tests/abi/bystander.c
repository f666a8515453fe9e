/* Makes no RDMA call, and prints what a library could have changed in its process. */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
	char line[256];
	FILE *status;
	DIR *descriptors;

	printf("errno %d\n", errno);
	descriptors = opendir("/proc/self/fd");
	for (struct dirent *entry; (entry = readdir(descriptors));)
		printf("descriptor %s\n", entry->d_name);
	status = fopen("/proc/self/status", "r");
	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, "Threads", 7) || (!strncmp(line, "Sig", 3) && line[3] != 'Q'))
			fputs(line, stdout);
	return 0;
}
