/* Steps of connection management. */
#include "connect.h"

/* What these helpers return lives until the process ends, as the ends do. */
static void *forever(size_t size)
{
	static _Alignas(16) char arena[1 << 20];
	static size_t used;
	size_t start = __atomic_fetch_add(&used, (size + 15) & ~(size_t)15, __ATOMIC_RELAXED);
	MUST(start + size <= sizeof arena);
	return arena + start;
}

struct sockaddr *address(const char *text, int port)
{
	void *storage = forever(sizeof(struct sockaddr_storage));
	struct sockaddr_in *v4 = storage;
	struct sockaddr_in6 *v6 = storage;
	if (strchr(text, ':')) {
		*v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
		MUST(inet_pton(AF_INET6, text, &v6->sin6_addr) == 1);
	} else {
		*v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
		MUST(inet_pton(AF_INET, text, &v4->sin_addr) == 1);
	}
	return storage;
}

const char *address_text(const struct sockaddr *address)
{
	const struct sockaddr_in *v4 = (const void *)address;
	const struct sockaddr_in6 *v6 = (const void *)address;
	char *text = forever(INET6_ADDRSTRLEN);
	if (!address)
		return "none";
	if (address->sa_family == AF_INET)
		return inet_ntop(AF_INET, &v4->sin_addr, text, INET6_ADDRSTRLEN);
	if (address->sa_family == AF_INET6)
		return inet_ntop(AF_INET6, &v6->sin6_addr, text, INET6_ADDRSTRLEN);
	snprintf(text, INET6_ADDRSTRLEN, "family %d", address->sa_family);
	return text;
}

int port_of(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

struct rdma_conn_param *params(const char *text, int len)
{
	struct rdma_conn_param *p = forever(sizeof *p);
	*p = (struct rdma_conn_param){.private_data = len ? strcpy(forever(256), text) : NULL,
		.private_data_len = len, .responder_resources = 2, .initiator_depth = 2,
		.retry_count = 7, .rnr_retry_count = 7};
	return p;
}

void open_end(struct end *e, enum rdma_port_space ps)
{
	MUST(e->channel || (e->channel = rdma_create_event_channel()));
	MUST(!rdma_create_id(e->channel, &e->id, e, ps));
}

int set_flag(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

static void say_event(struct end *e, const struct rdma_cm_event *ev)
{
	int len = ev->param.conn.private_data_len;
	SAY("%s: %s status ", e->name, rdma_event_str(ev->event) + strlen("RDMA_CM_EVENT_"));
	/* A refusal is -ECONNRESET on siw and -ECONNREFUSED on other iWARP devices. */
	if ((ev->status == -ECONNRESET || ev->status == -ECONNREFUSED) && is_iwarp(ev->id->verbs))
		SAY("refused");
	else
		SAY("%d", ev->status);
	if (len)
		SAY(" data[%d] \"%.*s\"", len, len < 12 ? len : 12, e->data);
	SAY("\n");
}

int event_within(struct end *e, int ms)
{
	struct rdma_cm_event *ev;
	if (!readable(e->channel->fd, ms)) {
		SAY("%s: no event\n", e->name);
		return -1;
	}
	MUST(!rdma_get_cm_event(e->channel, &ev));
	e->last = *ev;
	if (ev->param.conn.private_data_len)
		memcpy(e->data, ev->param.conn.private_data, ev->param.conn.private_data_len);
	say_event(e, ev);
	if (ev->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		server.id = ev->id;
		server.channel = ev->id->channel;
	}
	MUST(!rdma_ack_cm_event(ev));
	return e->last.event;
}

int event(struct end *e)
{
	return event_within(e, WAIT_MS);
}

int no_event(struct end *e)
{
	return event_within(e, QUIET_MS);
}

void expect(struct end *e, enum rdma_cm_event_type type)
{
	muted++;
	int got = event(e);
	muted--;
	if (got == (int)type)
		return;
	printf("set-up failed: %s expected %s and got %s, status %d\n", e->name, rdma_event_str(type),
	       got < 0 ? "nothing" : rdma_event_str(got), e->last.status);
	exit(1);
}

struct rdma_cm_event *held_event(struct end *e)
{
	struct rdma_cm_event *ev;
	MUST(readable(e->channel->fd, WAIT_MS));
	MUST(!rdma_get_cm_event(e->channel, &ev));
	return ev;
}

int listen_at(const char *text, enum rdma_port_space ps)
{
	open_end(&listener, ps);
	MUST(!rdma_bind_addr(listener.id, address(text, 0)));
	MUST(!rdma_listen(listener.id, 16));
	return port_of(listener.id);
}

int listen_on(enum rdma_port_space ps)
{
	return listen_at(host, ps);
}

void resolve_to(struct end *e, struct sockaddr *destination)
{
	MUST(!rdma_resolve_addr(e->id, NULL, destination, WAIT_MS));
	expect(e, RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(e->id, WAIT_MS));
	expect(e, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void resolve(struct end *e, int port)
{
	resolve_to(e, address(host, port));
}

static struct ibv_qp_init_attr queues_for_id(struct end *e)
{
	e->verbs = e->id->verbs;
	e->pd = e->id->pd;
	return queues(e, e->id->qp_type);
}

void make_qp(struct end *e)
{
	struct ibv_qp_init_attr attr = queues_for_id(e);
	MUST(!rdma_create_qp(e->id, NULL, &attr));
	e->qp = e->id->qp;
}

uint32_t own_qp(struct end *e)
{
	struct ibv_qp_init_attr attr = queues_for_id(e);
	MUST(e->qp = ibv_create_qp(e->pd, &attr));
	return e->qp->qp_num;
}

void advance_own_qp(struct end *e, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = {.qp_state = state};
	int mask;
	MUST(!rdma_init_qp_attr(e->id, &attr, &mask));
	MUST(!(errno = ibv_modify_qp(e->qp, &attr, mask)));
}

void ready_for(struct end *e, struct sockaddr *destination, enum rdma_port_space ps)
{
	open_end(e, ps);
	resolve_to(e, destination);
	make_qp(e);
}

void dial(struct end *e, struct sockaddr *destination)
{
	ready_for(e, destination, RDMA_PS_TCP);
	MUST(!rdma_connect(e->id, PLAIN));
}

void ready(enum rdma_port_space ps)
{
	ready_for(&client, address(host, listen_on(ps)), ps);
}

void requested(struct rdma_conn_param *p)
{
	ready(RDMA_PS_TCP);
	MUST(!rdma_connect(client.id, p));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
}

void accepted(struct rdma_conn_param *p)
{
	make_qp(&server);
	MUST(!rdma_accept(server.id, p));
	expect(&client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&server, RDMA_CM_EVENT_ESTABLISHED);
}

void connected(struct rdma_conn_param *p)
{
	requested(p);
	accepted(p);
}

void rc_pair(void)
{
	open_device(&client);
	if (is_iwarp(client.verbs))
		connected(PLAIN);
	else
		pair(IBV_QPT_RC);
}
