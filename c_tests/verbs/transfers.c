/* Reliable connections when all goes well: every operation, flag and shape of message. */
#include "connect.h"

static struct ibv_send_wr flagged(struct ibv_send_wr wr, unsigned flags)
{
	wr.send_flags = flags;
	return wr;
}

static void fill_pattern(char *bytes, size_t len, unsigned seed)
{
	for (size_t i = 0; i < len; i++)
		bytes[i] = (char)((i + seed) * 2654435761u >> 13);
}

SCENARIO(message_sizes, ANY)
{
	const int sizes[] = {0, 1, 3, 1023, 1024, 1025, 4096, 4097, sizeof client.buf - 1};
	rc_pair();
	for (size_t i = 0; i < COUNT(sizes); i++) {
		fill_pattern(client.buf, sizes[i], i);
		memset(server.buf, '-', sizeof server.buf);
		post_recv(&server, sizeof server.buf);
		post_send(&client, SEND, sizes[i]);
		succeed(&client);
		succeed(&server);
		printf("%u bytes, ", server.wc.byte_len);
		fact("intact, and nothing after them", !memcmp(client.buf, server.buf, sizes[i]) && server.buf[sizes[i]] == '-');
	}
	fact("the completion names its QP", server.wc.qp_num == server.qp->qp_num);
}

SCENARIO(large_transfers, ANY)
{
	enum { LEN = (1 << 20) + 13 };
	static char ours[LEN], theirs[LEN];
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
	rc_pair();
	struct ibv_mr *near = ibv_reg_mr(client.pd, ours, LEN, full_access(&client));
	struct ibv_mr *far = ibv_reg_mr(server.pd, theirs, LEN, full_access(&server));
	MUST(near && far && !try_recv_list(&server, &(struct ibv_sge){(uintptr_t)theirs, LEN, far->lkey}, 1));
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		struct ibv_send_wr wr = {.opcode = opcodes[i], .wr.rdma = {(uintptr_t)theirs, far->rkey}};
		fill_pattern(opcodes[i] == IBV_WR_RDMA_READ ? theirs : ours, LEN, i);
		MUST(!try_send_list(&client, wr, &(struct ibv_sge){(uintptr_t)ours, LEN, near->lkey}, 1));
		completion(&client);
		/* An iWARP sender completes before the data is placed; a READ waits for what precedes it. */
		wr.opcode = IBV_WR_RDMA_READ;
		post_send(&client, wr, 1);
		succeed(&client);
		fact("equal", !memcmp(ours, theirs, LEN));
	}
}

SCENARIO(messages_keep_their_order, ANY)
{
	bool in_order = true;
	rc_pair();
	for (int round = 0; round < 20; round++) {
		for (int i = 0; i < QUEUE_DEPTH; i++)
			post_recv(&server, 2000);
		for (int i = 0; i < QUEUE_DEPTH; i++)
			post_send(&client, SEND, 1 + i * 120);
		for (uint32_t i = 0; i < QUEUE_DEPTH; i++) {
			succeed(&client);
			succeed(&server);
			in_order &= server.wc.byte_len == 1 + i * 120 && server.wc.wr_id == round * QUEUE_DEPTH + i + 1 &&
				    client.wc.wr_id == server.wc.wr_id;
		}
	}
	fact("in order", in_order);
}

SCENARIO(immediate_data, IB_CM)
{
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM};
	rc_pair();
	for (size_t i = 0; i < COUNT(opcodes); i++)
		for (int len = 0; len <= 2500; len += 2500) {
			struct ibv_send_wr wr = remote(opcodes[i], &server);
			wr.imm_data = htonl(0xfeed0000 + len);
			post_recv(&server, opcodes[i] == IBV_WR_SEND_WITH_IMM ? len : 0);
			post_send(&client, wr, len);
			completion(&client);
			completion(&server);
		}
}

SCENARIO(senders_completion_tells_of_immediate_data, IB_CM)
{
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM};
	rc_pair();
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		post_recv(&server, 8);
		post_send(&client, remote(opcodes[i], &server), 8);
		succeed(&client);
		printf("opcode %d: flags %#x\n", opcodes[i], client.wc.wc_flags);
	}
}

SCENARIO(write_takes_no_receive, ANY)
{
	rc_pair();
	post_recv(&server, 8);
	post_send(&client, remote(IBV_WR_RDMA_WRITE, &server), 100);
	completion(&client);
	no_completion(&server);
	post_send(&client, SEND, 8);
	completions(&server, 1);
}

SCENARIO(empty_operations_need_no_key, IB_CM)
{
	rc_pair();
	post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, 0);
	completion(&client);
	post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ}, 0);
	completion(&client);
}

SCENARIO(scatter_and_gather, ANY)
{
	rc_pair();
	struct ibv_sge from[] = {span(&client, 9000, 1500), span(&client, 0, 1), span(&client, 3000, 1499)};
	struct ibv_sge to[] = {span(&server, 8000, 1000), span(&server, 5, 501), span(&server, 2000, 4000)};
	memset(client.buf + 9000, 'a', 1500), memset(client.buf, 'b', 1), memset(client.buf + 3000, 'c', 1499);
	MUST(!try_recv_list(&server, to, COUNT(to)) && !try_send_list(&client, SEND, from, COUNT(from)));
	completion(&server);
	fact("placed in order", filled_with(server.buf + 8000, 'a', 1000) && filled_with(server.buf + 5, 'a', 500) &&
	     server.buf[505] == 'b' && filled_with(server.buf + 2000, 'c', 1499));
	fact("and nowhere else", !server.buf[4] && !server.buf[506] && !server.buf[3499] && !server.buf[9000]);
}

SCENARIO(read_scatters, IB_CM)
{
	rc_pair();
	struct ibv_sge to[] = {span(&client, 100, 3), span(&client, 0, 4)};
	strcpy(server.buf, "abcdefg");
	MUST(!try_send_list(&client, remote(IBV_WR_RDMA_READ, &server), to, COUNT(to)));
	completion(&client);
	printf("%s, %s: %u bytes\n", client.buf + 100, client.buf, client.wc.byte_len);
}

SCENARIO(more_reads_than_the_depth, ANY)
{
	rc_pair();
	for (int i = 0; i < 6; i++)
		post_send(&client, remote(IBV_WR_RDMA_READ, &server), 3000);
	completions(&client, 6);
}

SCENARIO(inline_data_is_copied_at_once, IB_CM)
{
	char first[] = "not ", second[] = "registered";
	struct ibv_sge list[] = {{(uintptr_t)first, 4, 0}, {(uintptr_t)second, sizeof second, 0}};
	rc_pair();
	SHOW_STATUS("post", try_send_list(&client, flagged(SEND, IBV_SEND_INLINE), list, COUNT(list)));
	memset(second, 'x', sizeof second);
	post_recv(&server, 64);
	completion(&server);
	puts(server.buf);
}

SCENARIO(inline_limit, IB_CM)
{
	rc_pair();
	int limit = qp_attr(client.qp).cap.max_inline_data;
	SHOW_STATUS("past the limit", try_send(&client, flagged(remote(IBV_WR_RDMA_WRITE, &server), IBV_SEND_INLINE), limit + 1));
	SHOW_STATUS("at the limit", try_send(&client, flagged(remote(IBV_WR_RDMA_WRITE, &server), IBV_SEND_INLINE), limit));
	completion(&client);
}

SCENARIO(unsignalled_work, ANY)
{
	client.with.selective_signalling = true;
	rc_pair();
	for (int i = 1; i <= 6; i++)
		post_send(&client, flagged(remote(IBV_WR_RDMA_WRITE, &server), i % 3 ? 0 : IBV_SEND_SIGNALED), 8);
	completions(&client, 2);
	no_completion(&client);
}

SCENARIO(unsignalled_work_fills_the_queue, IB_CM)
{
	int status = 0;
	client.with.selective_signalling = true;
	rc_pair();
	for (int i = 0; i < 8 * QUEUE_DEPTH && !status; i++) {
		status = try_send(&client, remote(IBV_WR_RDMA_WRITE, &server), 8);
		MUST(!poll_within(&client, 10));
	}
	show_status("with no completion to free them", status);
}

SCENARIO(fence_waits_for_a_read, ANY)
{
	rc_pair();
	memset(server.buf, 'r', 4000);
	struct ibv_sge landing = span(&server, 8000, 4000);
	MUST(!try_recv_list(&server, &landing, 1));
	post_send(&client, remote(IBV_WR_RDMA_READ, &server), 4000);
	post_send(&client, flagged(SEND, IBV_SEND_FENCE), 4000);
	completions(&client, 2);
	succeed(&server);
	fact("the SEND carried what the READ fetched", filled_with(server.buf + 8000, 'r', 4000));
}

static uint64_t word(const struct end *e)
{
	uint64_t value;
	memcpy(&value, e->buf, sizeof value);
	return value;
}

static void atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
	struct ibv_send_wr wr = remote(opcode, &server);
	wr.wr.atomic.compare_add = compare_add;
	wr.wr.atomic.swap = swap;
	post_send(&client, wr, 8);
	completion(&client);
	printf("  was %#llx, is %#llx\n", (unsigned long long)word(&client), (unsigned long long)word(&server));
}

SCENARIO(atomics, IB_CM)
{
	rc_pair();
	atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0x1ffffffff, 0);
	atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0);
	atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 5, 6);
	atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0x200000000, UINT64_MAX);
	atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 3, 0);
}

SCENARIO(target_makes_no_call, ANY)
{
	volatile char *last = server.buf + 4999;
	rc_pair();
	memset(client.buf, 'w', 5000);
	post_send(&client, remote(IBV_WR_RDMA_WRITE, &server), 5000);
	for (long end = now_ms() + WAIT_MS; !*last && now_ms() < end;)
		usleep(100);
	fact("the WRITE arrived", *last == 'w');
}

static struct ibv_qp_ex *extended_pair(void)
{
	create_qp(&server, IBV_QPT_RC);
	open_device(&client);
	struct ibv_qp_init_attr basic = queues(&client, IBV_QPT_RC);
	struct ibv_qp_init_attr_ex attr = {.send_cq = client.cq, .recv_cq = client.cq, .cap = basic.cap,
		.qp_type = IBV_QPT_RC, .pd = client.pd, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
			IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
			IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP};
	MUST(client.qp = ibv_create_qp_ex(client.verbs, &attr));
	join_qps();
	return ibv_qp_to_qp_ex(client.qp);
}

static void next_request(struct ibv_qp_ex *qp)
{
	qp->wr_id = ++client.posted;
	qp->wr_flags = IBV_SEND_SIGNALED;
}

SCENARIO(work_request_builder, IB_CM)
{
	struct ibv_qp_ex *qp = extended_pair();
	uint64_t target = (uintptr_t)server.buf + 1024;
	struct ibv_sge halves[] = {span(&client, 4, 4), span(&client, 0, 4)};
	strcpy(client.buf, "abcdefgh");
	post_recv(&server, 64);
	ibv_wr_start(qp);
	next_request(qp), ibv_wr_rdma_write(qp, server.mr->rkey, target), ibv_wr_set_sge_list(qp, 2, halves);
	next_request(qp), ibv_wr_rdma_read(qp, server.mr->rkey, target), ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.buf + 100, 8);
	next_request(qp), ibv_wr_atomic_fetch_add(qp, server.mr->rkey, target + 8, 7), ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.buf + 200, 8);
	next_request(qp), ibv_wr_send_imm(qp, htonl(42)), ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.buf, 9);
	SHOW_STATUS("complete", ibv_wr_complete(qp));
	completions(&client, 4);
	completion(&server);
	printf("read %s, added %d, sent %s\n", client.buf + 100, server.buf[1032] + server.buf[1039], server.buf);
	fact("a plain QP has no builder", !ibv_qp_to_qp_ex(server.qp));
}

SCENARIO(builder_abort, IB_CM)
{
	struct ibv_qp_ex *qp = extended_pair();
	post_recv(&server, 64);
	ibv_wr_start(qp);
	next_request(qp), ibv_wr_send(qp), ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.buf, 1);
	ibv_wr_abort(qp);
	no_completion(&server);
	ibv_wr_start(qp);
	next_request(qp), ibv_wr_send(qp), ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.buf, 2);
	SHOW_STATUS("complete", ibv_wr_complete(qp));
	completions(&client, 1);
	completion(&server);
}

SCENARIO(builder_inline_data, IB_CM)
{
	struct ibv_qp_ex *qp = extended_pair();
	ibv_wr_start(qp);
	next_request(qp), ibv_wr_send(qp), ibv_wr_set_inline_data(qp, client.buf, sizeof client.buf);
	fact("too much is refused", ibv_wr_complete(qp));
	post_recv(&server, 64);
	ibv_wr_start(qp);
	next_request(qp), ibv_wr_send(qp), ibv_wr_set_inline_data(qp, "inline", 7);
	SHOW_STATUS("complete", ibv_wr_complete(qp));
	completion(&server);
	puts(server.buf);
}
