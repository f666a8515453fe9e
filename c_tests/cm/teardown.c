/* Disconnecting and destroying, at every stage and in odd orders. */
#include "connect.h"

static void destroy(struct end *e)
{
	if (e->id->qp)
		rdma_destroy_qp(e->id);
	printf("%s: ", e->name);
	SHOW("destroy", rdma_destroy_id(e->id));
}

/* Prints how many DISCONNECTED events come, leaving TIMEWAIT_EXIT aside. */
static void count_disconnects(struct end *e)
{
	int count = 0;
	muted++;
	for (int type = event(e); type >= 0; type = no_event(e))
		count += type == RDMA_CM_EVENT_DISCONNECTED;
	muted--;
	printf("%s: %d DISCONNECTED\n", e->name, count);
}

SCENARIO(server_disconnects_first, ANY)
{
	connected(PLAIN);
	SHOW("server disconnect", rdma_disconnect(server.id));
	event(&client);
	SHOW("client disconnect", rdma_disconnect(client.id));
	event(&server);
}

SCENARIO(both_disconnect_at_once, ANY)
{
	connected(PLAIN);
	SHOW("client disconnect", rdma_disconnect(client.id));
	SHOW("server disconnect", rdma_disconnect(server.id));
	count_disconnects(&client);
	count_disconnects(&server);
}

SCENARIO(disconnect_twice, ANY)
{
	connected(PLAIN);
	SHOW("disconnect", rdma_disconnect(client.id));
	SHOW("again", rdma_disconnect(client.id));
	count_disconnects(&server);
	MUST(!rdma_disconnect(server.id));
	count_disconnects(&client);
	SHOW("once more", rdma_disconnect(client.id));
	SHOW("connect the used id", rdma_connect(client.id, PLAIN));
}

SCENARIO(disconnect_waits_for_the_peer, IB_CM)
{
	connected(PLAIN);
	MUST(!rdma_disconnect(client.id));
	event(&server);
	no_event(&client);
	destroy(&server);
	event(&client);
	event(&client);
}

SCENARIO(disconnect_flushes_receives, ANY)
{
	connected(PLAIN);
	for (int i = 0; i < 3; i++)
		post_recv(&client, 64);
	MUST(!rdma_disconnect(client.id));
	completions(&client, 3);
	no_completion(&client);
}

SCENARIO(message_then_disconnect, ANY)
{
	connected(PLAIN);
	post_recv(&server, 64);
	post_send(&client, SEND, 64);
	succeed(&client);
	MUST(!rdma_disconnect(client.id));
	event(&server);
	completion(&server);
}

SCENARIO(disconnect_before_the_reply, IB_CM)
{
	requested(PLAIN);
	SHOW("client disconnect", rdma_disconnect(client.id));
	show_state(&client);
	SHOW("server disconnect", rdma_disconnect(server.id));
	no_event(&server);
	no_event(&client);
}

/* An id gets no events between its request and its accept. */
SCENARIO(client_gives_up, IB_CM)
{
	requested(PLAIN);
	make_qp(&server);
	destroy(&client);
	event_within(&server, 1000);
	SHOW("accept", rdma_accept(server.id, PLAIN));
}

SCENARIO(request_destroyed_unanswered, ANY)
{
	requested(PLAIN);
	destroy(&server);
	event(&client);
}

SCENARIO(destroy_after_accept, IB_CM)
{
	requested(PLAIN);
	make_qp(&server);
	MUST(!rdma_accept(server.id, PLAIN));
	MUST(readable(client.channel->fd, WAIT_MS));
	destroy(&client);
	event(&server);
}

SCENARIO(server_destroys_established, ANY)
{
	connected(PLAIN);
	destroy(&server);
	event(&client);
	SHOW("disconnect", rdma_disconnect(client.id));
	destroy(&client);
}

SCENARIO(listener_destroyed_with_a_request_queued, ANY)
{
	dial(&client, address(host, listen_on(RDMA_PS_TCP)));
	MUST(readable(listener.channel->fd, WAIT_MS));
	destroy(&listener);
	no_event(&listener);
	event(&client);
}

SCENARIO(request_outlives_its_listener, IB_CM)
{
	requested(PLAIN);
	destroy(&listener);
	accepted(PLAIN);
	exchange(&client, &server);
}

SCENARIO(connection_outlives_its_listener, ANY)
{
	connected(PLAIN);
	destroy(&listener);
	exchange(&client, &server);
	no_event(&client);
}

SCENARIO(port_is_free_once_the_listener_is_gone, IB_CM)
{
	open_end(&listener, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(listener.id, address(host, 22201)) && !rdma_listen(listener.id, 1));
	dial(&client, address(host, 22201));
	expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	accepted(PLAIN);
	destroy(&listener);
	dial(&client, address(host, 22201));
	event(&client);
	open_end(&listener, RDMA_PS_TCP);
	SHOW("bind beside the connection", rdma_bind_addr(listener.id, address(host, 22201)));
}

SCENARIO(qp_destroyed_behind_the_ids_back, ANY)
{
	connected(PLAIN);
	SHOW_STATUS("destroy the CQ in use", ibv_destroy_cq(client.cq));
	SHOW_STATUS("destroy the QP", ibv_destroy_qp(client.qp));
	SHOW("destroy the id", rdma_destroy_id(client.id));
	event(&server);
}

SCENARIO(qp_destroyed_before_disconnect, IB_CM)
{
	connected(PLAIN);
	rdma_destroy_qp(client.id);
	fact("the id has a QP", client.id->qp);
	no_event(&server);
	SHOW("disconnect", rdma_disconnect(client.id));
	event(&server);
}

SCENARIO(qp_destroyed_before_the_reply, IB_CM)
{
	requested(PLAIN);
	rdma_destroy_qp(client.id);
	make_qp(&server);
	SHOW("accept", rdma_accept(server.id, PLAIN));
	event(&client);
}

SCENARIO(qp_broken_before_the_reply, IB_CM)
{
	requested(PLAIN);
	MUST(!set_state(&client, IBV_QPS_ERR));
	make_qp(&server);
	SHOW("accept", rdma_accept(server.id, PLAIN));
	expect(&client, RDMA_CM_EVENT_CONNECT_ERROR);
	fact("CONNECT_ERROR with a status", client.last.status);
	destroy(&client);
	event(&server);
}

SCENARIO(qp_leaves_rts, ANY)
{
	connected(PLAIN);
	MUST(!set_state(&client, IBV_QPS_ERR));
	event_within(&server, is_iwarp(server.verbs) ? WAIT_MS : QUIET_MS);
}

SCENARIO(everything_released_in_order, ANY)
{
	connected(PLAIN);
	exchange(&client, &server);
	MUST(!rdma_disconnect(client.id));
	expect(&server, RDMA_CM_EVENT_DISCONNECTED);
	for (struct end **e = (struct end *[]){&server, &client, NULL}; *e; e++) {
		rdma_destroy_qp((*e)->id);
		SHOW_STATUS("region", ibv_dereg_mr((*e)->mr));
		SHOW_STATUS("CQ", ibv_destroy_cq((*e)->cq));
		destroy(*e);
		(*e)->cq = NULL;
	}
	destroy(&listener);
	rdma_destroy_event_channel(client.channel);
	rdma_destroy_event_channel(listener.channel);
	client.channel = listener.channel = NULL;
	connected(PLAIN);
	exchange(&client, &server);
}
