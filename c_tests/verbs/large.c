/* More data than a link can hold, between two processes. Local ones then copy from each other's
 * memory, which must not show: not when it is forbidden, nor when the memory is taken back. */
#include <signal.h>
#include <sys/wait.h>

#include "two_processes.h"

enum { MESSAGES = 12, LEN = 300007, SPLIT = 100003 };

/* At one address in both processes. */
static char big[MESSAGES][LEN];
static struct ibv_mr *big_mr;
static uint32_t peer_key;

static char pattern(int message, int at)
{
	return (message * 31 + at) % 251 + 1;
}

static void fill(void)
{
	for (int message = 0; message < MESSAGES; message++)
		for (int at = 0; at < LEN; at++)
			big[message][at] = pattern(message, at);
}

static bool intact(int count)
{
	for (int message = 0; message < count; message++)
		for (int at = 0; at < LEN; at++)
			if (big[message][at] != pattern(message, at))
				return false;
	return true;
}

static void share_memory(struct end *e)
{
	peer_key = swap_keys(big_mr = ibv_reg_mr(e->pd, big, sizeof big, full_access(e)));
}

static void join_parent(void)
{
	accept_parent();
	share_memory(&server);
}

static pid_t join_child(void (*body)(void))
{
	pid_t child = connect_to_child(body);
	share_memory(&client);
	return child;
}

/* Posts an operation, or with no `wr` a receive, for each message. Their entries are cut unevenly. */
static void post_all(struct end *e, struct ibv_send_wr *wr)
{
	for (int message = 0; message < MESSAGES; message++) {
		uintptr_t start = (uintptr_t)big[message];
		uint32_t first = wr ? SPLIT : LEN - SPLIT;
		struct ibv_sge list[] = {{start, first, big_mr->lkey}, {start + first, LEN - first, big_mr->lkey}};
		if (!wr) {
			MUST(!try_recv_list(e, list, 2));
			continue;
		}
		wr->wr.rdma.remote_addr = start;
		wr->wr.rdma.rkey = peer_key;
		bool whole = wr->opcode == IBV_WR_RDMA_READ && is_iwarp(e->verbs);
		list[0].length = whole ? LEN : first;
		MUST(!try_send_list(e, *wr, list, whole ? 1 : 2));
	}
}

/* How many of the messages succeed before one fails or none comes. */
static int successes(struct end *e, int ms)
{
	int count = 0;
	while (count < MESSAGES && poll_within(e, ms) && e->wc.status == IBV_WC_SUCCESS)
		count++;
	return count;
}

static void take_part(void)
{
	join_parent();
	post_all(&server, NULL);
	tell(0);
	fact("SENDs arrive intact", successes(&server, WAIT_MS) == MESSAGES && intact(MESSAGES));
	memset(big, 0, sizeof big);
	post_recv(&server, 1);
	post_recv(&server, 1);
	tell(0);
	succeed(&server);
	fact("WRITEs arrive intact", intact(MESSAGES));
	tell(0);
	hear();
}

static void transfer_all(struct ibv_send_wr wr, bool then_send)
{
	post_all(&client, &wr);
	if (then_send)
		post_send(&client, SEND, 1);
	MUST(successes(&client, WAIT_MS) == MESSAGES);
	if (then_send)
		succeed(&client);
}

static void send_write_and_read(void)
{
	pid_t child = join_child(take_part);
	fill();
	hear();
	transfer_all(SEND, false);
	hear();
	transfer_all((struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, true);
	hear();
	memset(big, 0, sizeof big);
	transfer_all((struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ}, true);
	fact("READs arrive intact", intact(MESSAGES));
	tell(0);
	await_exit(child);
}

SCENARIO(long_streams, ANY | BUILT_IN)
{
	send_write_and_read();
}

SCENARIO(long_streams_with_no_right_to_read_the_peer, IB_CM | BUILT_IN)
{
	forbid_reading_other_processes();
	send_write_and_read();
}

static void read_from_parent(void)
{
	join_parent();
	hear();
	post_all(&server, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ});
	raise(SIGSTOP);
	fact("what completes is what was registered", intact(successes(&server, WAIT_MS)));
}

static void receive_from_parent(void)
{
	join_parent();
	post_all(&server, NULL);
	raise(SIGSTOP);
	fact("what completes is what was posted", intact(successes(&server, QUIET_MS)));
}

static void await_stop(pid_t child)
{
	int status;
	MUST(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
}

static void reuse_memory_and_wake(pid_t child)
{
	memset(big, 0, sizeof big);
	MUST(!kill(child, SIGCONT));
	await_exit(child);
}

SCENARIO(flushed_sends_give_their_memory_back, IB_CM | BUILT_IN)
{
	pid_t child = join_child(receive_from_parent);
	fill();
	await_stop(child);
	post_all(&client, &SEND);
	MUST(!set_state(&client, IBV_QPS_ERR));
	reuse_memory_and_wake(child);
}

SCENARIO(deregistering_ends_reads_under_way, IB_CM | BUILT_IN)
{
	pid_t child = join_child(read_from_parent);
	fill();
	tell(0);
	await_stop(child);
	poll_within(&client, 0);
	MUST(!ibv_dereg_mr(big_mr));
	reuse_memory_and_wake(child);
}

static void read_from_failing_parent(void)
{
	join_parent();
	MUST(!set_state(&server, IBV_QPS_SQD));
	MUST(!ibv_modify_qp(server.qp, &(struct ibv_qp_attr){.timeout = 12}, IBV_QP_TIMEOUT));
	MUST(!set_state(&server, IBV_QPS_RTS));
	hear();
	post_all(&server, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ});
	raise(SIGSTOP);
	int ended = 0;
	while (ended < MESSAGES && poll_within(&server, WAIT_MS))
		ended++;
	fact("every READ ends", ended == MESSAGES);
}

SCENARIO(reads_from_a_qp_that_fails_run_out_of_retries, IB_CM | BUILT_IN)
{
	pid_t child = join_child(read_from_failing_parent);
	tell(0);
	await_stop(child);
	poll_within(&client, 0);
	MUST(!set_state(&client, IBV_QPS_ERR));
	reuse_memory_and_wake(child);
}
