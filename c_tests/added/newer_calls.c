/* RDMACM_1.4: user events and asynchronous address lookup, which the recorded rdma-core lacks. */
#include "connect.h"
#include "process.h"

static void show_user_event(struct end *e)
{
	struct rdma_cm_event *ev = held_event(e);
	printf("user event %d, status %d, argument %#llx, own id %d\n", ev->event == RDMA_CM_EVENT_USER, ev->status,
	       (unsigned long long)ev->param.arg, ev->id == e->id);
	MUST(!rdma_ack_cm_event(ev));
}

SCENARIO(user_events, ANY | BUILT_IN)
{
	open_end(&client, RDMA_PS_TCP);
	SHOW("write", rdma_write_cm_event(client.id, RDMA_CM_EVENT_USER, -5, 0xfedcba9876543210));
	SHOW("write", rdma_write_cm_event(client.id, RDMA_CM_EVENT_USER, 7, 1));
	show_user_event(&client);
	show_user_event(&client);
	SHOW("another type", rdma_write_cm_event(client.id, RDMA_CM_EVENT_ESTABLISHED, 0, 0));
	SHOW("write", rdma_write_cm_event(client.id, RDMA_CM_EVENT_USER, 0, 0));
	SHOW("destroy", rdma_destroy_id(client.id));
	no_event(&client);
}

/* Each round leaves an id that has ended with its channel, and whose handle is free for the next. */
SCENARIO(user_event_of_a_request, ANY | BUILT_IN)
{
	int port = listen_on(RDMA_PS_TCP), own = 0;
	for (int round = 0; round < 8; round++) {
		struct end abandoned = {0};
		ready_for(&client, address(host, port), RDMA_PS_TCP);
		open_end(&abandoned, RDMA_PS_TCP);
		rdma_destroy_event_channel(abandoned.channel);
		MUST(!rdma_connect(client.id, PLAIN));
		expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
		MUST(!rdma_write_cm_event(server.id, RDMA_CM_EVENT_USER, 0, 0));
		expect(&server, RDMA_CM_EVENT_USER);
		own += server.last.id == server.id;
		MUST(!rdma_destroy_id(abandoned.id) && !rdma_reject(server.id, NULL, 0));
		expect(&client, RDMA_CM_EVENT_REJECTED);
	}
	printf("events that name the request's id: %d\n", own);
}

static int take_an_event(void)
{
	struct rdma_cm_event *ev;
	return rdma_get_cm_event(client.channel, &ev) ?: rdma_ack_cm_event(ev);
}

SCENARIO(user_event_wakes_a_thread, ANY | BUILT_IN)
{
	struct background waiter;
	connected(PLAIN);
	start_call(&waiter, take_an_event);
	MUST(!rdma_write_cm_event(client.id, RDMA_CM_EVENT_USER, 0, 0));
	show_call("get event", &waiter, WAIT_MS);
	exchange(&client, &server);
}

#define HINTS(flags) (&(struct rdma_addrinfo){.ai_flags = (flags), .ai_port_space = RDMA_PS_TCP})

SCENARIO(resolve_addrinfo, ANY | BUILT_IN)
{
	struct rdma_addrinfo *info;
	open_end(&client, RDMA_PS_TCP);
	SHOW("query first", rdma_query_addrinfo(client.id, &info));
	SHOW("resolve", rdma_resolve_addrinfo(client.id, host, "7471", HINTS(RAI_DNS | RAI_NUMERICHOST)));
	event(&client);
	SHOW("resolve before the query", rdma_resolve_addrinfo(client.id, host, "7471", NULL));
	SHOW("query", rdma_query_addrinfo(client.id, &info));
	printf("%s port %d\n", address_text(info->ai_dst_addr), ntohs(((struct sockaddr_in *)info->ai_dst_addr)->sin_port));
	resolve_to(&client, info->ai_dst_addr);
	rdma_freeaddrinfo(info);
	SHOW("query again", rdma_query_addrinfo(client.id, &info));
}

SCENARIO(resolve_addrinfo_errors, ANY | BUILT_IN)
{
	struct rdma_addrinfo *info;
	open_end(&client, RDMA_PS_TCP);
	SHOW("both ways at once", rdma_resolve_addrinfo(client.id, NULL, "1", HINTS(RAI_DNS | RAI_SA)));
	SHOW("a node for the administrator", rdma_resolve_addrinfo(client.id, host, "1", HINTS(RAI_SA)));
	SHOW("not numeric", rdma_resolve_addrinfo(client.id, "no.such.name.invalid", "1", HINTS(RAI_NUMERICHOST)));
	expect(&client, RDMA_CM_EVENT_ADDRINFO_ERROR);
	fact("ADDRINFO_ERROR with a status", client.last.status);
	SHOW("query", rdma_query_addrinfo(client.id, &info));
	SHOW("resolve", rdma_resolve_addrinfo(client.id, host, "1", HINTS(RAI_NUMERICHOST)));
	SHOW("destroy at once", rdma_destroy_id(client.id));
	no_event(&client);
}
