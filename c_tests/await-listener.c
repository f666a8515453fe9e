/*
 * Preloaded into a client in the guest, this holds each rdma_connect until the kernel has a listener
 * on its port. perftest's server calls for a second connection before it listens for it, and the
 * client crashes if it is refused.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	__typeof__(rdma_connect) *next = dlsym(RTLD_NEXT, "rdma_connect");
	char command[128];

	snprintf(command, sizeof(command),
		 "until [ \"$(rdma resource show cm_id state LISTEN src-port %d)\" ]; do sleep 0.05; done",
		 ntohs(rdma_get_dst_port(id)));
	unsetenv("LD_PRELOAD");
	return system(command) ? -1 : next(id, param);
}
