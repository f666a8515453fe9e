/* Connections in numbers. */
#include "crowd.h"

struct rdma_conn_param usual_terms = {.responder_resources = 2, .initiator_depth = 2, .retry_count = 7,
	.rnr_retry_count = 7};

struct sockaddr_in host_at(int port)
{
	return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(host)}};
}

struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	MUST(channel);
	return channel;
}

struct rdma_cm_id *new_listener(struct rdma_event_channel *channel, int port, int backlog)
{
	struct sockaddr_in own = host_at(port);
	struct rdma_cm_id *id;
	MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(id, (struct sockaddr *)&own));
	MUST(!rdma_listen(id, backlog));
	return id;
}

struct rdma_cm_id *start_dialling(struct rdma_event_channel *channel, int port)
{
	struct sockaddr_in to = host_at(port);
	struct rdma_cm_id *id;
	MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&to, WAIT_MS));
	return id;
}

int add_qp(struct rdma_cm_id *id)
{
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 8, NULL, NULL, 0);
	struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC,
		.sq_sig_all = 1};
	if (cq && !rdma_create_qp(id, NULL, &attr))
		return 0;
	int error = errno;
	MUST(!cq || !ibv_destroy_cq(cq));
	errno = error;
	return -1;
}

void drop_qp(struct rdma_cm_id *id)
{
	if (!id->qp)
		return;
	struct ibv_cq *cq = id->qp->send_cq;
	rdma_destroy_qp(id);
	MUST(!(errno = ibv_destroy_cq(cq)));
}

void drop(struct rdma_cm_id *id)
{
	drop_qp(id);
	MUST(!rdma_destroy_id(id));
}

struct rdma_cm_event take(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *ev;
	MUST(!rdma_get_cm_event(channel, &ev));
	struct rdma_cm_event copy = *ev;
	MUST(!rdma_ack_cm_event(ev));
	return copy;
}

bool carry_on(const struct rdma_cm_event *ev)
{
	switch (ev->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		MUST(!rdma_resolve_route(ev->id, WAIT_MS));
		return true;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		MUST(!add_qp(ev->id) && !rdma_connect(ev->id, &usual_terms));
		return true;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		MUST(!add_qp(ev->id) && !rdma_accept(ev->id, &usual_terms));
		return true;
	default:
		return false;
	}
}

struct rdma_cm_event outcome(struct rdma_event_channel *channel)
{
	for (;;) {
		struct rdma_cm_event ev = take(channel);
		if (!carry_on(&ev) && ev.event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
			return ev;
	}
}

struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event ev = outcome(channel);
	if (ev.event == type)
		return ev.id;
	printf("expected %s and got %s, status %d\n", rdma_event_str(type), rdma_event_str(ev.event), ev.status);
	exit(1);
}

bool is_terminal(enum rdma_cm_event_type type)
{
	return type == RDMA_CM_EVENT_DISCONNECTED || type == RDMA_CM_EVENT_REJECTED ||
	       type == RDMA_CM_EVENT_UNREACHABLE || type == RDMA_CM_EVENT_CONNECT_ERROR;
}

void serve_all(void)
{
	struct rdma_event_channel *channel = new_channel();
	tell(port_of(new_listener(channel, 0, 0)));
	for (;;) {
		struct rdma_cm_event ev = outcome(channel);
		if (is_terminal(ev.event))
			drop(ev.id);
	}
}

static bool completes(struct rdma_cm_id *id)
{
	struct ibv_wc wc;
	for (long end = now_ms() + WAIT_MS; !ibv_poll_cq(id->qp->send_cq, 1, &wc); usleep(100))
		MUST(now_ms() < end);
	return wc.status == IBV_WC_SUCCESS;
}

void connect_to_self(void)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *listening = new_listener(channel, 0, 1);
	struct rdma_cm_id *active = start_dialling(channel, port_of(listening));
	struct rdma_cm_id *first = await(channel, RDMA_CM_EVENT_ESTABLISHED);
	struct rdma_cm_id *second = await(channel, RDMA_CM_EVENT_ESTABLISHED);
	struct rdma_cm_id *passive = first == active ? second : first;
	MUST(!ibv_post_recv(passive->qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
	MUST(!ibv_post_send(active->qp, &SEND, &(struct ibv_send_wr *){0}));
	MUST(completes(passive) && completes(active));
	drop(active);
	drop(await(channel, RDMA_CM_EVENT_DISCONNECTED));
	drop(listening);
	rdma_destroy_event_channel(channel);
}

void release(struct end *e)
{
	drop(e->id);
	MUST(!e->mr || !ibv_dereg_mr(e->mr));
	e->id = NULL, e->qp = NULL, e->cq = NULL, e->mr = NULL;
}

void join_at(const char *text, struct end *active, struct end *passive)
{
	struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr = {inet_addr(text)}};
	uint8_t soon = 14; /* 67 ms for each try */
	open_end(passive, RDMA_PS_TCP);
	struct rdma_cm_id *listening = passive->id;
	/* A new address takes a moment to reach the device. */
	for (long end = now_ms() + WAIT_MS; rdma_bind_addr(listening, (struct sockaddr *)&place); usleep(10000))
		MUST(now_ms() < end);
	MUST(!rdma_listen(listening, 1));
	ready_for(active, rdma_get_local_addr(listening), RDMA_PS_TCP);
	MUST(!active->with.few_retries ||
	     !rdma_set_option(active->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &soon, sizeof soon));
	MUST(!rdma_connect(active->id, &usual_terms));
	passive->id = take(passive->channel).id;
	make_qp(passive);
	MUST(!rdma_accept(passive->id, &usual_terms));
	expect(active, RDMA_CM_EVENT_ESTABLISHED);
	expect(passive, RDMA_CM_EVENT_ESTABLISHED);
	drop(listening);
}
