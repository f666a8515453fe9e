/* Completion queues and their channels, and shared receive queues. */
#include <signal.h>

#include "connect.h"
#include "process.h"

static void deliver(unsigned flags)
{
	post_recv(&server, 8);
	post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = flags}, 8);
	succeed(&client);
}

static void cq_event_within(struct end *e, int ms)
{
	struct ibv_cq *cq;
	void *context;
	if (!readable(e->completions->fd, ms)) {
		printf("%s: no CQ event\n", e->name);
		return;
	}
	MUST(!ibv_get_cq_event(e->completions, &cq, &context));
	printf("%s: CQ event, ", e->name);
	fact("with its CQ and context", cq == e->cq && context == e);
	ibv_ack_cq_events(cq, 1);
}

static void pair_with_a_channel(void)
{
	server.with.completion_channel = true;
	rc_pair();
}

SCENARIO(cq_creation_limits, ANY)
{
	struct ibv_wc wc;
	open_device(&client);
	SHOW_POINTER("no entries", ibv_create_cq(client.verbs, 0, NULL, NULL, 0));
	SHOW_POINTER("too many", ibv_create_cq(client.verbs, device_attr(&client).max_cqe + 1, NULL, NULL, 0));
	SHOW_POINTER("no such vector", ibv_create_cq(client.verbs, 1, NULL, NULL, client.verbs->num_comp_vectors));
	struct ibv_cq *cq = ibv_create_cq(client.verbs, 100, &client, NULL, 0);
	fact("at least as large as asked", cq->cqe >= 100 && cq->cq_context == &client);
	SHOW("poll when empty", ibv_poll_cq(cq, 1, &wc));
}

/* UCX goes to sleep on this, with no further poll. */
SCENARIO(completion_between_an_empty_poll_and_arming, IB_CM | BUILT_IN)
{
	pair_with_a_channel();
	post_send(&client, SEND, 8);
	MUST(!poll_within(&server, 0));
	post_recv(&server, 8);
	succeed(&client);
	MUST(!ibv_req_notify_cq(server.cq, 0));
	cq_event_within(&server, WAIT_MS);
	MUST(!ibv_req_notify_cq(server.cq, 0));
	cq_event_within(&server, QUIET_MS);
}

SCENARIO(one_event_for_each_request, ANY)
{
	pair_with_a_channel();
	deliver(0);
	succeed(&server);
	cq_event_within(&server, QUIET_MS);
	SHOW_STATUS("arm", ibv_req_notify_cq(server.cq, 0));
	SHOW_STATUS("arm again", ibv_req_notify_cq(server.cq, 0));
	deliver(0);
	deliver(0);
	cq_event_within(&server, WAIT_MS);
	cq_event_within(&server, QUIET_MS);
	completions(&server, 2);
}

SCENARIO(solicited_events, ANY)
{
	pair_with_a_channel();
	MUST(!ibv_req_notify_cq(server.cq, 1));
	deliver(0);
	completion(&server);
	cq_event_within(&server, QUIET_MS);
	deliver(IBV_SEND_SOLICITED);
	cq_event_within(&server, WAIT_MS);
}

SCENARIO(an_error_counts_as_solicited, IB_CM)
{
	pair_with_a_channel();
	MUST(!ibv_req_notify_cq(server.cq, 1));
	post_recv(&server, 4);
	post_send(&client, SEND, 8);
	cq_event_within(&server, 2000);
}

static int wait_for_cq_event(void)
{
	struct ibv_cq *cq;
	void *context;
	return ibv_get_cq_event(server.completions, &cq, &context);
}

static void ignore(int signal)
{
	(void)signal;
}

SCENARIO(waiting_for_a_cq_event, ANY)
{
	struct background waiter;
	void *result;
	pair_with_a_channel();
	MUST(!ibv_req_notify_cq(server.cq, 0));
	MUST(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
	start_call(&waiter, wait_for_cq_event);
	show_interrupted("signalled", &waiter);
	start_call(&waiter, wait_for_cq_event);
	MUST(!pthread_cancel(waiter.thread) && !pthread_join(waiter.thread, &result));
	fact("cancelled", result == PTHREAD_CANCELED);
	start_call(&waiter, wait_for_cq_event);
	deliver(0);
	show_call("woken", &waiter, WAIT_MS);
	set_nonblocking(server.completions->fd);
	SHOW("not blocking", wait_for_cq_event());
}

static int destroy_server_cq(void)
{
	return ibv_destroy_cq(server.cq);
}

static void queue_a_cq_event(void)
{
	pair_with_a_channel();
	MUST(!ibv_req_notify_cq(server.cq, 0));
	deliver(0);
	MUST(readable(server.completions->fd, WAIT_MS) && !ibv_destroy_qp(server.qp));
}

SCENARIO(destroying_a_cq_waits_for_the_ack, ANY)
{
	struct background destroyer;
	queue_a_cq_event();
	MUST(!wait_for_cq_event());
	start_call(&destroyer, destroy_server_cq);
	show_call("destroy", &destroyer, QUIET_MS);
	ibv_ack_cq_events(server.cq, 1);
	show_call("destroy", &destroyer, WAIT_MS);
}

SCENARIO(destroying_a_cq_withdraws_its_events, ANY)
{
	queue_a_cq_event();
	SHOW_STATUS("destroy", destroy_server_cq());
	fact("readable", readable(server.completions->fd, 0));
	SHOW_STATUS("channel", ibv_destroy_comp_channel(server.completions));
}

SCENARIO(poll_takes_several, IB_CM)
{
	struct ibv_wc wc[8];
	rc_pair();
	for (int i = 0; i < 6; i++)
		deliver(0);
	completions(&server, 1);
	SHOW("none", ibv_poll_cq(server.cq, 0, wc));
	SHOW("three", ibv_poll_cq(server.cq, 3, wc));
	printf("numbers %d to %d\n", (int)wc[0].wr_id, (int)wc[2].wr_id);
	completions(&server, 2);
}

SCENARIO(cq_resize, IB_CM)
{
	rc_pair();
	for (int i = 0; i < 5; i++)
		deliver(0);
	SHOW_STATUS("below its contents", ibv_resize_cq(server.cq, 1));
	SHOW_STATUS("past the limit", ibv_resize_cq(server.cq, device_attr(&server).max_cqe + 1));
	SHOW_STATUS("larger", ibv_resize_cq(server.cq, 1000));
	fact("has the new size", server.cq->cqe >= 1000);
	completions(&server, 5);
}

SCENARIO(cq_overrun, IB_CM)
{
	open_device(&server);
	MUST(server.cq = ibv_create_cq(server.verbs, 2, NULL, NULL, 0));
	MUST(server.cq->cqe < QUEUE_DEPTH);
	rc_pair();
	for (int i = 0; i <= server.cq->cqe; i++) {
		post_recv(&server, 8);
		post_send(&client, SEND, 8);
	}
	async_event(&server);
}

SCENARIO(extended_cq, IB_CM)
{
	struct ibv_cq_init_attr_ex attr = {.cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS};
	struct ibv_poll_cq_attr poll = {0};
	open_device(&server);
	struct ibv_cq_ex *cq = ibv_create_cq_ex(server.verbs, &attr);
	MUST(cq);
	server.cq = ibv_cq_ex_to_cq(cq);
	rc_pair();
	SHOW_STATUS("empty", ibv_start_poll(cq, &poll));
	for (int i = 0; i < 2; i++) {
		post_recv(&server, 64);
		post_send(&client, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(70 + i)}, 10 + i);
	}
	deliver(0);
	succeed(&client);
	succeed(&client);
	for (int i = 0; i < 2; i++) {
		SHOW_STATUS("poll", i ? ibv_next_poll(cq) : ibv_start_poll(cq, &poll));
		printf("number %d status %d opcode %d, %u bytes, immediate %u, own QP %d\n", (int)cq->wr_id, cq->status,
		       ibv_wc_read_opcode(cq), ibv_wc_read_byte_len(cq), ntohl(ibv_wc_read_imm_data(cq)),
		       ibv_wc_read_qp_num(cq) == server.qp->qp_num);
	}
	ibv_end_poll(cq);
	completions(&server, 1);
	attr.wc_flags = IBV_WC_EX_WITH_TM_INFO;
	SHOW_POINTER("with tag matching", ibv_create_cq_ex(server.verbs, &attr));
}

static void pair_with_an_srq(void)
{
	server.with.shared_receive_queue = true;
	rc_pair();
}

static int set_limit(uint32_t limit)
{
	return ibv_modify_srq(server.srq, &(struct ibv_srq_attr){.srq_limit = limit}, IBV_SRQ_LIMIT);
}

static struct ibv_srq_attr srq_attr(void)
{
	struct ibv_srq_attr attr;
	MUST(!ibv_query_srq(server.srq, &attr));
	return attr;
}

SCENARIO(srq_creation_limits, ANY)
{
	open_device(&server);
	struct ibv_device_attr device = device_attr(&server);
	SHOW_POINTER("no entries", ibv_create_srq(server.pd, &(struct ibv_srq_init_attr){.attr = {0, 1, 0}}));
	SHOW_POINTER("too many", ibv_create_srq(server.pd, &(struct ibv_srq_init_attr){.attr = {device.max_srq_wr + 1, 1, 0}}));
	SHOW_POINTER("too many SGEs", ibv_create_srq(server.pd, &(struct ibv_srq_init_attr){.attr = {1, device.max_srq_sge + 1, 0}}));
}

SCENARIO(srq_serves_several_qps, ANY)
{
	pair_with_an_srq();
	struct ibv_qp *first_client = client.qp, *first_server = server.qp;
	rc_pair();
	exchange(&client, &server);
	fact("on the second QP", server.wc.qp_num == server.qp->qp_num);
	client.qp = first_client;
	exchange(&client, &server);
	fact("on the first QP", server.wc.qp_num == first_server->qp_num);
}

SCENARIO(qp_with_an_srq_takes_no_receive, IB_CM | BUILT_IN)
{
	struct ibv_recv_wr wr = {0}, *bad;
	pair_with_an_srq();
	SHOW_STATUS("post", ibv_post_recv(server.qp, &wr, &bad));
}

SCENARIO(srq_limit_event, IB_CM)
{
	pair_with_an_srq();
	for (int i = 0; i < 4; i++)
		post_recv(&server, 8);
	SHOW_STATUS("past its size", set_limit(srq_attr().max_wr + 1));
	SHOW_STATUS("limit 3", set_limit(3));
	for (int left = 3; left > 0; left--) {
		printf("limit %u\n", srq_attr().srq_limit);
		post_send(&client, SEND, 8);
		succeed(&server);
		async_event_within(&server, left == 2 ? WAIT_MS : QUIET_MS);
	}
}

SCENARIO(srq_full_and_resized, IB_CM)
{
	int status = 0;
	pair_with_an_srq();
	for (int i = 0; i < 100 * QUEUE_DEPTH && !status; i++)
		status = try_recv(&server, 8);
	show_status("full", status);
	SHOW_STATUS("resize", ibv_modify_srq(server.srq, &(struct ibv_srq_attr){.max_wr = 200}, IBV_SRQ_MAX_WR));
	fact("has the new size", srq_attr().max_wr >= 200);
	SHOW_STATUS("one more", try_recv(&server, 8));
	post_send(&client, SEND, 8);
	completions(&server, 1);
}

SCENARIO(failed_qp_leaves_the_srq_alone, IB_CM)
{
	pair_with_an_srq();
	post_recv(&server, 8);
	MUST(!set_state(&server, IBV_QPS_ERR));
	async_event_within(&server, 1000);
	no_completion(&server);
	rc_pair();
	post_send(&client, SEND, 8);
	completions(&server, 1);
}

SCENARIO(sender_waits_for_an_empty_srq, IB_CM)
{
	pair_with_an_srq();
	post_send(&client, SEND, 8);
	no_completion(&client);
	post_recv(&server, 8);
	completion(&server);
	completion(&client);
}
