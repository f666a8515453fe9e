/* A second copy of the library in this process. */
#include "twin.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "scenario.h"

void *load_twin(void)
{
	char path[32];
	Dl_info first;
	MUST(dladdr(dlsym(RTLD_DEFAULT, "rdma_create_id"), &first));
	int original = open(first.dli_fname, O_RDONLY), copy = memfd_create("twin", 0);
	MUST(original >= 0 && copy >= 0);
	while (sendfile(copy, original, NULL, 1 << 30) > 0)
		;
	snprintf(path, sizeof path, "/proc/self/fd/%d", copy);
	void *twin = dlopen(path, RTLD_NOW);
	MUST(twin && !close(original) && !close(copy));
	return twin;
}
