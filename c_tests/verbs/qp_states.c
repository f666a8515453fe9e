/* Creating QPs, the state table with its attribute masks, and what each state allows. */
#include "connect.h"

static void try_create(const char *label, struct ibv_qp_init_attr attr)
{
	SHOW_POINTER(label, ibv_create_qp(client.pd, &attr));
}

SCENARIO(qp_creation_limits, ANY)
{
	open_device(&client);
	struct ibv_device_attr device = device_attr(&client);
	struct ibv_qp_init_attr usual = queues(&client, IBV_QPT_RC), a;
	a = usual, a.cap.max_send_wr = device.max_qp_wr + 1, try_create("too many sends", a);
	a = usual, a.cap.max_recv_wr = device.max_qp_wr + 1, try_create("too many receives", a);
	a = usual, a.cap.max_send_sge = device.max_sge + 1, try_create("too many send SGEs", a);
	a = usual, a.cap.max_recv_sge = device.max_sge + 1, try_create("too many receive SGEs", a);
	a = usual, a.cap.max_send_sge = device.max_sge, try_create("the most SGEs", a);
	a = usual, a.qp_type = 77, try_create("no such type", a);
}

SCENARIO(inline_size_is_limited, IB_CM)
{
	open_device(&client);
	struct ibv_qp_init_attr attr = queues(&client, IBV_QPT_RC);
	attr.cap.max_inline_data = 1 << 20;
	try_create("a megabyte inline", attr);
}

SCENARIO(new_qp, ANY)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	create_qp(&client, IBV_QPT_RC);
	create_qp(&server, IBV_QPT_RC);
	struct ibv_qp *qp = client.qp;
	fact("has its parts", qp->context == client.verbs && qp->pd == client.pd && qp->send_cq == client.cq && !qp->srq);
	fact("numbers differ and fit 24 bits", qp->qp_num != server.qp->qp_num && qp->qp_num < 1 << 24);
	SHOW_STATUS("query", ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &init));
	printf("state %d type %d\n", qp->state, init.qp_type);
	fact("capacities are at least those asked for", init.cap.max_send_wr >= QUEUE_DEPTH &&
	     init.cap.max_recv_wr >= QUEUE_DEPTH && init.cap.max_send_sge >= 4 && init.cap.max_inline_data >= INLINE_SIZE);
}

SCENARIO(query_returns_what_was_set, IB_CM)
{
	pair(IBV_QPT_RC);
	struct ibv_qp_attr a = qp_attr(client.qp);
	struct ibv_ah_attr path = path_to_host(&client);
	printf("state %d and %d, MTU %d access %#x port %d pkey index %d\n", a.qp_state, client.qp->state, a.path_mtu,
	       a.qp_access_flags, a.port_num, a.pkey_index);
	printf("PSNs %#x %#x rd_atomic %d %d\n", a.sq_psn, a.rq_psn, a.max_rd_atomic, a.max_dest_rd_atomic);
	printf("timeout %d retry %d rnr_retry %d rnr timer %d\n", a.timeout, a.retry_cnt, a.rnr_retry, a.min_rnr_timer);
	fact("the peer and the path", a.dest_qp_num == server.qp->qp_num && a.ah_attr.dlid == path.dlid &&
	     a.ah_attr.is_global == path.is_global && !memcmp(&a.ah_attr.grh.dgid, &path.grh.dgid, 16));
}

/* For each step, prints which required bits could be left out, and which others could be added. */
static void show_masks(enum ibv_qp_type type)
{
	const int others = IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_AV |
		IBV_QP_PATH_MTU | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_RQ_PSN |
		IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_SQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_DEST_QPN;
	create_qp(&client, type);
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		int dispensable = 0, optional = 0;
		for (int bit = 1; bit <= others; bit <<= 1) {
			struct ibv_qp_attr attr;
			if (!(bit & others))
				continue;
			MUST(!set_state(&client, IBV_QPS_RESET));
			advance(&client, &client, state - 1);
			int required = step_attr(&client, &client, state, &attr);
			if (!ibv_modify_qp(client.qp, &attr, required ^ bit))
				*(required & bit ? &dispensable : &optional) |= bit;
		}
		printf("to state %d: may leave out %#x, may add %#x\n", state, dispensable, optional);
	}
}

SCENARIO(rc_attribute_masks, IB_CM)
{
	show_masks(IBV_QPT_RC);
}

SCENARIO(uc_attribute_masks, IB_CM)
{
	show_masks(IBV_QPT_UC);
}

SCENARIO(ud_attribute_masks, IB_CM)
{
	show_masks(IBV_QPT_UD);
}

SCENARIO(state_table, IB_CM)
{
	const enum ibv_qp_state states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR};
	create_qp(&client, IBV_QPT_RC);
	for (size_t from = 0; from < COUNT(states); from++) {
		printf("from %d to", states[from]);
		for (size_t to = 0; to < COUNT(states); to++) {
			struct ibv_qp_attr attr = {.qp_state = states[to]};
			int mask = IBV_QP_STATE;
			MUST(!set_state(&client, IBV_QPS_RESET));
			advance(&client, &client, states[from] == IBV_QPS_ERR ? IBV_QPS_RTS : states[from]);
			MUST(states[from] != IBV_QPS_ERR || !set_state(&client, IBV_QPS_ERR));
			if (to != from && states[to] >= IBV_QPS_INIT && states[to] <= IBV_QPS_RTS)
				mask = step_attr(&client, &client, states[to], &attr);
			if (!ibv_modify_qp(client.qp, &attr, mask))
				printf(" %d", states[to]);
		}
		printf("\n");
	}
	SHOW_STATUS("no such state", set_state(&client, 42));
}

#define TRY_STEP(label, state, change)                                          \
	do {                                                                    \
		struct ibv_qp_attr a;                                           \
		MUST(!set_state(&client, IBV_QPS_RESET));                       \
		advance(&client, &client, (state) - 1);                         \
		int mask = step_attr(&client, &client, state, &a);              \
		change;                                                         \
		SHOW_STATUS(label, ibv_modify_qp(client.qp, &a, mask));         \
	} while (0)

SCENARIO(attribute_values, IB_CM)
{
	create_qp(&client, IBV_QPT_RC);
	TRY_STEP("port 0", IBV_QPS_INIT, a.port_num = 0);
	TRY_STEP("port 9", IBV_QPS_INIT, a.port_num = 9);
	TRY_STEP("no such MTU", IBV_QPS_RTR, a.path_mtu = 9);
	TRY_STEP("path on port 9", IBV_QPS_RTR, a.ah_attr.port_num = 9);
	show_state(&client);
	TRY_STEP("too many reads", IBV_QPS_RTS, a.max_rd_atomic = 255);
	TRY_STEP("timeout 32", IBV_QPS_RTS, a.timeout = 32);
	show_state(&client);
}

SCENARIO(roce_paths_need_a_gid, ROCE)
{
	create_qp(&client, IBV_QPT_RC);
	TRY_STEP("no GRH", IBV_QPS_RTR, a.ah_attr.is_global = 0);
	TRY_STEP("empty source GID", IBV_QPS_RTR, a.ah_attr.grh.sgid_index = 15);
	TRY_STEP("IPv6 source for an IPv4 peer", IBV_QPS_RTR, a.ah_attr.grh.sgid_index = 0);
}

SCENARIO(posting_by_state, IB_CM)
{
	create_qp(&client, IBV_QPT_RC);
	for (enum ibv_qp_state state = IBV_QPS_RESET; state <= IBV_QPS_RTR; state++) {
		advance(&client, &client, state);
		show_state(&client);
		SHOW_STATUS("  receive", try_recv(&client, 8));
		SHOW_STATUS("  send", try_send(&client, SEND, 8));
	}
}

SCENARIO(receiver_needs_only_rtr, IB_CM)
{
	create_qp(&client, IBV_QPT_RC);
	create_qp(&server, IBV_QPT_RC);
	advance(&client, &server, IBV_QPS_RTS);
	advance(&server, &client, IBV_QPS_RTR);
	exchange(&client, &server);
	async_event_within(&server, 1000);
}

SCENARIO(error_state_flushes_in_order, IB_CM)
{
	pair(IBV_QPT_RC);
	for (int i = 0; i < 3; i++)
		post_send(&client, SEND, 8);
	SHOW_STATUS("client to error", set_state(&client, IBV_QPS_ERR));
	completions(&client, 3);
	fact("the completion names its QP", client.wc.qp_num == client.qp->qp_num);
	async_event_within(&client, QUIET_MS);
}

SCENARIO(posting_in_the_error_state, ANY | BUILT_IN)
{
	rc_pair();
	MUST(!set_state(&client, IBV_QPS_ERR));
	SHOW_STATUS("receive", try_recv(&client, 8));
	completions(&client, 1);
	SHOW_STATUS("send", try_send(&client, SEND, 8));
	completions(&client, 1);
}

SCENARIO(reset_discards_work_and_allows_reuse, IB_CM)
{
	pair(IBV_QPT_RC);
	exchange(&client, &server);
	post_recv(&server, 8);
	MUST(!set_state(&client, IBV_QPS_RESET) && !set_state(&server, IBV_QPS_RESET));
	no_completion(&server);
	join_qps();
	exchange(&client, &server);
	printf("into receive %d\n", (int)server.wc.wr_id);
}

SCENARIO(send_queue_drain, IB_CM)
{
	struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
	pair(IBV_QPT_RC);
	SHOW_STATUS("drain", ibv_modify_qp(client.qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	async_event(&client);
	show_state(&client);
	post_recv(&server, 8);
	SHOW_STATUS("send", try_send(&client, SEND, 8));
	no_completion(&server);
	SHOW_STATUS("resume", set_state(&client, IBV_QPS_RTS));
	completion(&server);
}

SCENARIO(qp_connected_to_itself, IB_CM)
{
	create_qp(&client, IBV_QPT_RC);
	advance(&client, &client, IBV_QPS_RTS);
	struct ibv_send_wr write = remote(IBV_WR_RDMA_WRITE, &client);
	write.wr.rdma.remote_addr += 100;
	strcpy(client.buf, "mirror");
	post_send(&client, write, 7);
	completion(&client);
	puts(client.buf + 100);
}

/* Fills a queue, one request at a time, and prints how the first refusal looks. */
static void fill(int (*post)(struct end *), uint32_t capacity)
{
	int status = 0;
	uint32_t taken = 0;
	while (taken < 100 * QUEUE_DEPTH && !(status = post(&client)))
		taken++;
	fact("took as many as it said it would", taken >= capacity);
	show_status("then", status);
}

static int one_receive(struct end *e)
{
	return try_recv(e, 8);
}

static int one_send(struct end *e)
{
	return try_send(e, SEND, 8);
}

SCENARIO(full_queues, IB_CM)
{
	pair(IBV_QPT_RC);
	struct ibv_qp_cap cap = qp_attr(client.qp).cap;
	fill(one_receive, cap.max_recv_wr);
	fill(one_send, cap.max_send_wr);
}

SCENARIO(bad_request_in_a_list, IB_CM)
{
	struct ibv_sge many[64] = {0};
	pair(IBV_QPT_RC);
	struct ibv_sge one = span(&server, 0, 8);
	struct ibv_recv_wr receives[] = {{1, &receives[1], &one, 1}, {2, &receives[2], many, COUNT(many)}, {3, NULL, &one, 1}}, *bad_recv;
	struct ibv_send_wr sends[] = {SEND, SEND, SEND}, *bad_send;
	sends[0].next = &sends[1], sends[1].next = &sends[2];
	sends[1].sg_list = many, sends[1].num_sge = COUNT(many);
	SHOW_STATUS("receives", ibv_post_recv(server.qp, receives, &bad_recv));
	SHOW_STATUS("sends", ibv_post_send(client.qp, sends, &bad_send));
	printf("stopped at %td and %td\n", bad_recv - receives, bad_send - sends);
	completions(&server, 1);
	completion(&client);
	no_completion(&client);
}

SCENARIO(reset_discards_completions, IB_CM | BUILT_IN)
{
	pair(IBV_QPT_RC);
	post_recv(&client, 8);
	MUST(!set_state(&client, IBV_QPS_ERR) && !set_state(&client, IBV_QPS_RESET));
	no_completion(&client);
}
