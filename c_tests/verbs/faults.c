/* Reliable connections when something is wrong: what each end's completions, events and QP show. */
#include "connect.h"

/* The responder refuses `wr`: both QPs fail, and its memory stays as it was. */
static void refused(struct ibv_send_wr wr, int len)
{
	memset(client.buf, 'c', sizeof client.buf);
	post_send(&client, wr, len);
	completion(&client);
	await_state(&client, IBV_QPS_ERR);
	fact("the target is untouched", filled_with(server.buf, 0, sizeof server.buf));
}

static struct ibv_send_wr with_key(enum ibv_wr_opcode opcode, uint32_t rkey)
{
	struct ibv_send_wr wr = remote(opcode, &server);
	*(opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? &wr.wr.atomic.rkey : &wr.wr.rdma.rkey) = rkey;
	return wr;
}

static void refused_without(int access, enum ibv_wr_opcode opcode)
{
	rc_pair();
	refused(with_key(opcode, region(&server, full_access(&server) & ~access)->rkey), 8);
}

SCENARIO(write_with_a_wrong_key, IB_CM)
{
	rc_pair();
	refused(with_key(IBV_WR_RDMA_WRITE, server.mr->rkey ^ 1), 8);
}

SCENARIO(write_without_permission, IB_CM)
{
	refused_without(IBV_ACCESS_REMOTE_WRITE, IBV_WR_RDMA_WRITE);
}

SCENARIO(read_without_permission, IB_CM)
{
	refused_without(IBV_ACCESS_REMOTE_READ, IBV_WR_RDMA_READ);
}

SCENARIO(atomic_without_permission, IB_CM)
{
	refused_without(IBV_ACCESS_REMOTE_ATOMIC, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

SCENARIO(write_denied_by_the_qp, IB_CM)
{
	server.with.denied_access = IBV_ACCESS_REMOTE_WRITE;
	rc_pair();
	refused(remote(IBV_WR_RDMA_WRITE, &server), 8);
}

static void refused_at(uint64_t address, int len)
{
	struct ibv_send_wr wr = remote(IBV_WR_RDMA_WRITE, &server);
	wr.wr.rdma.remote_addr = address;
	refused(wr, len);
}

SCENARIO(write_past_the_end, IB_CM)
{
	rc_pair();
	refused_at((uintptr_t)server.buf + sizeof server.buf - 2999, 3000);
}

SCENARIO(write_before_the_start, IB_CM)
{
	rc_pair();
	refused_at((uintptr_t)server.buf - 1, 8);
}

SCENARIO(write_whose_range_wraps, IB_CM | BUILT_IN)
{
	rc_pair();
	refused_at(UINT64_MAX - 3, 8);
}

SCENARIO(write_to_another_pd, IB_CM)
{
	rc_pair();
	struct ibv_mr *foreign = ibv_reg_mr(ibv_alloc_pd(server.verbs), server.buf, 64, full_access(&server));
	MUST(foreign);
	refused(with_key(IBV_WR_RDMA_WRITE, foreign->rkey), 8);
}

SCENARIO(write_after_deregistration, IB_CM)
{
	rc_pair();
	struct ibv_send_wr wr = remote(IBV_WR_RDMA_WRITE, &server);
	MUST(!ibv_dereg_mr(server.mr));
	refused(wr, 8);
}

SCENARIO(misaligned_atomic, IB_CM)
{
	rc_pair();
	struct ibv_send_wr wr = remote(IBV_WR_ATOMIC_FETCH_AND_ADD, &server);
	wr.wr.atomic.remote_addr += 4;
	wr.wr.atomic.compare_add = 1;
	if (try_send(&client, wr, 8))
		puts("refused when posted");
	else
		completion(&client);
	fact("the target is untouched", filled_with(server.buf, 0, sizeof server.buf));
}

SCENARIO(responder_learns_of_an_access_error, IB_CM)
{
	rc_pair();
	post_send(&client, with_key(IBV_WR_RDMA_WRITE, server.mr->rkey ^ 1), 8);
	completion(&client);
	await_state(&server, IBV_QPS_ERR);
	async_event_within(&server, 1000);
}

SCENARIO(work_after_an_error_is_flushed, IB_CM)
{
	client.with.selective_signalling = true;
	rc_pair();
	struct ibv_sge sge = span(&client, 0, 8);
	struct ibv_send_wr list[] = {remote(IBV_WR_RDMA_WRITE, &server), with_key(IBV_WR_RDMA_WRITE, server.mr->rkey ^ 1),
		remote(IBV_WR_RDMA_WRITE, &server)}, *bad;
	for (size_t i = 0; i < COUNT(list); i++) {
		list[i].wr_id = i + 1, list[i].sg_list = &sge, list[i].num_sge = 1;
		list[i].wr.rdma.remote_addr += 8 * i;
		list[i].next = i + 1 < COUNT(list) ? &list[i + 1] : NULL;
	}
	list[2].send_flags = IBV_SEND_SIGNALED;
	memset(client.buf, 'c', 8);
	MUST(!ibv_post_send(client.qp, list, &bad));
	completions(&client, 2);
	fact("only the first was done", filled_with(server.buf, 'c', 8) && filled_with(server.buf + 8, 0, 16));
}

static void fails_locally(struct ibv_send_wr wr, struct ibv_sge sge)
{
	post_recv(&server, 64);
	MUST(!try_send_list(&client, wr, &sge, 1));
	completion(&client);
	await_state(&client, IBV_QPS_ERR);
	no_completion(&server);
}

SCENARIO(work_before_an_error_succeeds, IB_CM)
{
	rc_pair();
	struct ibv_sge bytes = span(&client, 0, 3000), word = span(&client, 4000, 8);
	struct ibv_send_wr *bad, list[] = {remote(IBV_WR_RDMA_READ, &server),
		remote(IBV_WR_ATOMIC_FETCH_AND_ADD, &server), remote(IBV_WR_RDMA_WRITE, &server),
		with_key(IBV_WR_RDMA_WRITE, server.mr->rkey ^ 1), SEND};
	for (size_t i = 0; i < COUNT(list); i++) {
		list[i].wr_id = i + 1;
		list[i].sg_list = list[i].opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? &word : &bytes;
		list[i].num_sge = 1;
		list[i].next = i + 1 < COUNT(list) ? &list[i + 1] : NULL;
	}
	MUST(!ibv_post_send(client.qp, list, &bad));
	completions(&client, COUNT(list));
}

SCENARIO(send_with_a_wrong_key, IB_CM)
{
	rc_pair();
	fails_locally(SEND, (struct ibv_sge){(uintptr_t)client.buf, 8, client.mr->lkey ^ 1});
}

SCENARIO(send_past_the_end, IB_CM)
{
	rc_pair();
	fails_locally(SEND, span(&client, sizeof client.buf - 4, 8));
}

SCENARIO(read_into_read_only_memory, IB_CM)
{
	rc_pair();
	fails_locally(remote(IBV_WR_RDMA_READ, &server), (struct ibv_sge){(uintptr_t)client.buf, 8, region(&client, 0)->lkey});
}

SCENARIO(receive_too_small, IB_CM)
{
	rc_pair();
	memset(client.buf, 'c', 101);
	post_recv(&server, 100);
	post_recv(&server, 200);
	post_send(&client, SEND, 101);
	completion(&client);
	completions(&server, 2);
	await_state(&server, IBV_QPS_ERR);
	fact("nothing past the buffer", !server.buf[100]);
}

SCENARIO(receive_into_read_only_memory, IB_CM)
{
	rc_pair();
	MUST(!try_recv_list(&server, &(struct ibv_sge){(uintptr_t)server.buf, 64, region(&server, 0)->lkey}, 1));
	refused(SEND, 8);
	completion(&server);
}

SCENARIO(receiver_not_ready, IB_CM)
{
	client.with.no_rnr_retry = true;
	rc_pair();
	post_send(&client, SEND, 8);
	completion(&client);
	await_state(&client, IBV_QPS_ERR);
	show_state(&server);
}

SCENARIO(write_with_immediate_needs_a_receive, IB_CM)
{
	client.with.no_rnr_retry = true;
	rc_pair();
	post_send(&client, remote(IBV_WR_RDMA_WRITE_WITH_IMM, &server), 8);
	completion(&client);
}

SCENARIO(sender_waits_for_a_receive, IB_CM)
{
	rc_pair();
	post_send(&client, SEND, 2500);
	post_send(&client, remote(IBV_WR_RDMA_WRITE, &server), 8);
	no_completion(&client);
	post_recv(&server, 2500);
	completion(&server);
	completions(&client, 2);
}

SCENARIO(waiting_qp_holds_up_no_other, IB_CM)
{
	rc_pair();
	post_send(&client, SEND, 2500);
	rc_pair();
	exchange(&client, &server);
}

static void goes_unanswered(void)
{
	post_send(&client, SEND, 8);
	post_send(&client, SEND, 8);
	completions(&client, 2);
	await_state(&client, IBV_QPS_ERR);
}

SCENARIO(peer_qp_destroyed, IB_CM)
{
	client.with.few_retries = true;
	rc_pair();
	MUST(!ibv_destroy_qp(server.qp));
	goes_unanswered();
}

SCENARIO(peer_qp_in_error, IB_CM)
{
	client.with.few_retries = true;
	rc_pair();
	MUST(!set_state(&server, IBV_QPS_ERR));
	goes_unanswered();
}

SCENARIO(peer_qp_ready_late, IB_CM)
{
	create_qp(&client, IBV_QPT_RC);
	create_qp(&server, IBV_QPT_RC);
	advance(&client, &server, IBV_QPS_RTS);
	advance(&server, &client, IBV_QPS_INIT);
	post_recv(&server, 8);
	post_send(&client, SEND, 8);
	no_completion(&server);
	advance(&server, &client, IBV_QPS_RTS);
	completion(&server);
	completion(&client);
}

SCENARIO(psns_do_not_agree, IB_CM)
{
	struct ibv_qp_attr attr;
	client.with.few_retries = true;
	create_qp(&client, IBV_QPT_RC);
	create_qp(&server, IBV_QPT_RC);
	advance(&server, &client, IBV_QPS_RTS);
	advance(&client, &server, IBV_QPS_RTR);
	int mask = step_attr(&client, &server, IBV_QPS_RTS, &attr);
	attr.sq_psn += 1000;
	MUST(!ibv_modify_qp(client.qp, &attr, mask));
	post_recv(&server, 8);
	post_send(&client, SEND, 8);
	completion(&client);
	no_completion(&server);
}

SCENARIO(destroy_with_work_outstanding, IB_CM)
{
	rc_pair();
	post_recv(&client, 8);
	post_send(&client, SEND, 8);
	SHOW_STATUS("QP", ibv_destroy_qp(client.qp));
	SHOW_STATUS("region", ibv_dereg_mr(client.mr));
	SHOW_STATUS("CQ", ibv_destroy_cq(client.cq));
	SHOW_STATUS("PD", ibv_dealloc_pd(client.pd));
	show_state(&server);
}

/* iWARP has no negative acknowledgement: the end that finds a fault terminates the connection. */
static void terminated(void)
{
	event(&server);
	event(&client);
	fact("the target is untouched", filled_with(server.buf, 0, sizeof server.buf));
}

SCENARIO(iwarp_write_with_a_wrong_key, IWARP)
{
	rc_pair();
	memset(client.buf, 'c', 8);
	post_send(&client, with_key(IBV_WR_RDMA_WRITE, server.mr->rkey ^ 0x7700), 8);
	terminated();
}

SCENARIO(iwarp_send_without_a_receive, IWARP)
{
	rc_pair();
	memset(client.buf, 'c', 8);
	post_send(&client, SEND, 8);
	terminated();
}
