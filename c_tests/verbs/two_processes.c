/* An RC connection between two processes. */
#include "two_processes.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

pid_t connect_to_child(void (*body)(void))
{
	pid_t child = spawn(body);
	dial(&client, address(host, hear()));
	expect(&client, RDMA_CM_EVENT_ESTABLISHED);
	return child;
}

void accept_parent(void)
{
	tell(listen_on(RDMA_PS_TCP));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	make_qp(&server);
	MUST(!rdma_accept(server.id, PLAIN));
	expect(&server, RDMA_CM_EVENT_ESTABLISHED);
}

uint32_t swap_keys(const struct ibv_mr *mr)
{
	MUST(mr);
	tell(mr->rkey);
	return hear();
}

void forbid_reading_other_processes(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = {COUNT(rules), rules};
	MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}
