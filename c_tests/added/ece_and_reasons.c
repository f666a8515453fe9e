/* The calls that wirecm adds for ECE and for reject reasons. */
#include "ece_and_reasons.h"

static const struct ibv_ece offer = {.vendor_id = 0xabcdef, .options = 0x80000007};

static void show_remote_ece(struct end *e)
{
	struct ibv_ece ece = {0};
	SHOW("get_remote_ece", rdma_get_remote_ece(e->id, &ece));
	printf("  %s sees vendor %#x options %#x\n", e->name, ece.vendor_id, ece.options);
}

static void show_reject(void)
{
	uint8_t len = 0xff;
	struct rdma_cm_event *ev = held_event(&client);
	const char *data = rdma_consumer_reject_data(client.id, ev, &len);
	printf("%s: %s; ", rdma_event_str(ev->event), rdma_reject_msg(client.id, ev->status));
	if (data)
		printf("the consumer's data[%d] \"%.*s\"\n", len, len, data);
	else
		printf("no consumer's data, length %d\n", len);
	MUST(!rdma_ack_cm_event(ev));
}

static void reject_with(struct sockaddr *listening, int reason)
{
	dial(&client, listening);
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	printf("reason %d, ", reason);
	SHOW("reject", rdma_reject(server.id, "why", 4, reason));
	show_reject();
}

void use_the_added_calls(struct sockaddr *listening)
{
	ready_for(&client, listening, RDMA_PS_TCP);
	SHOW("connect_ece", rdma_connect_ece(client.id, params("hello", 6), &offer));
	event(&listener);
	make_qp(&server);
	SHOW("accept_ece", rdma_accept_ece(server.id, params("welcome", 8), &(struct ibv_ece){.vendor_id = offer.vendor_id, .options = 5}));
	show_remote_ece(&server);
	event(&client);
	show_remote_ece(&client);
	event(&server);
	exchange(&client, &server);
	reject_with(listening, 28);
	reject_with(listening, 35);
}

SCENARIO(added_calls, ANY | BUILT_IN)
{
	use_the_added_calls(address(host, listen_on(RDMA_PS_TCP)));
}

SCENARIO(added_calls_through_the_kernel, ROCE | KERNEL)
{
	use_the_added_calls(address(host, listen_on(RDMA_PS_TCP)));
	dial(&client, rdma_get_local_addr(listener.id));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	SHOW("a reason that the kernel does not take", rdma_reject_reason(server.id, NULL, 0, 3));
}

SCENARIO(any_reject_reason, IB_CM | BUILT_IN)
{
	struct sockaddr *listening = address(host, listen_on(RDMA_PS_TCP));
	reject_with(listening, 0);
	reject_with(listening, 3);
	dial(&client, listening);
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	SHOW("reason 200", rdma_reject_reason(server.id, "odd", 3, 200));
	event(&client);
}

SCENARIO(three_argument_reject, ANY)
{
	requested(PLAIN);
	SHOW("reject", rdma_reject(server.id, "plain", 5));
	event(&client);
}

SCENARIO(no_listener_is_no_consumer, IB_CM)
{
	dial(&client, address(host, UNUSED_PORT));
	show_reject();
}

SCENARIO(null_ece_is_the_plain_call, ANY)
{
	ready(RDMA_PS_TCP);
	SHOW("connect_ece", rdma_connect_ece(client.id, PLAIN, NULL));
	event(&listener);
	make_qp(&server);
	SHOW("accept_ece", rdma_accept_ece(server.id, PLAIN, NULL));
	event(&client);
	event(&server);
	exchange(&client, &server);
}

SCENARIO(accept_with_another_vendor, IB_CM)
{
	ready(RDMA_PS_TCP);
	MUST(!rdma_connect_ece(client.id, PLAIN, &offer));
	event(&listener);
	make_qp(&server);
	SHOW("another vendor", rdma_accept_ece(server.id, PLAIN, &(struct ibv_ece){.vendor_id = 0x123456}));
	SHOW("the same vendor", rdma_accept_ece(server.id, PLAIN, &offer));
	event(&client);
}

static struct ibv_ece qp_ece(struct end *e)
{
	struct ibv_ece ece = {0};
	MUST(!ibv_query_ece(e->qp, &ece));
	return ece;
}

SCENARIO(qps_keep_the_options_that_both_offer, ROCE | BUILT_IN)
{
	connected(PLAIN);
	struct ibv_ece both = qp_ece(&client);
	fact("a vendor and options", both.vendor_id && both.options);
	fact("the same at both ends", qp_ece(&server).options == both.options);
	ready(RDMA_PS_TCP);
	SHOW_STATUS("clear the client's", ibv_set_ece(client.qp, &(struct ibv_ece){.vendor_id = both.vendor_id}));
	MUST(!rdma_connect(client.id, PLAIN));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	accepted(PLAIN);
	printf("options %#x and %#x\n", qp_ece(&client).options, qp_ece(&server).options);
	exchange(&client, &server);
}
