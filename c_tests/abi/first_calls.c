/* Makes a first call of each library, and says whose code answered and how. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

static void report(const char *function, const void *result)
{
	const char *outcome = result ? "ok" : strerrorname_np(errno);
	Dl_info info;

	dladdr(dlsym(RTLD_DEFAULT, function), &info);
	printf("%s %s %s\n", function, outcome, info.dli_fname);
}

int main(void)
{
	report("rdma_create_event_channel", rdma_create_event_channel());
	report("ibv_get_device_list", ibv_get_device_list(NULL));
	return 0;
}
