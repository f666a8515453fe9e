/* Datagram service lookup (SIDR) and multicast, and their absence on iWARP. */
#include "connect.h"

static void looked_up(enum rdma_port_space ps, struct rdma_conn_param *p)
{
	ready(ps);
	MUST(!rdma_connect(client.id, p));
	event(&listener);
}

static struct ibv_send_wr to_last_peer(struct end *e)
{
	const struct rdma_ud_param *peer = &e->last.param.ud;
	return datagram(e, peer->ah_attr, peer->qp_num, peer->qkey);
}

static void answer_and_send(void)
{
	make_qp(&server);
	SHOW("accept", rdma_accept(server.id, PLAIN));
	event(&client);
	post_recv(&server, GRH_SIZE + 10);
	post_send(&client, to_last_peer(&client), 10);
	completion(&server);
}

SCENARIO(datagram_qp_is_ready_at_once, IB_CM)
{
	ready(RDMA_PS_UDP);
	show_state(&client);
	printf("qkey %#x\n", qp_attr(client.qp).qkey);
}

SCENARIO(lookup_data_limits, IB_CM)
{
	ready(RDMA_PS_UDP);
	SHOW("request of 181", rdma_connect(client.id, params("x", 181)));
	looked_up(RDMA_PS_UDP, params("x", 180));
	make_qp(&server);
	SHOW("reply of 137", rdma_accept(server.id, params("x", 137)));
	event(&client);
	looked_up(RDMA_PS_UDP, PLAIN);
	make_qp(&server);
	SHOW("reply of 136", rdma_accept(server.id, params("x", 136)));
}

SCENARIO(lookup_over_ipv6_wildcard, IB_CM)
{
	ready_for(&client, address(HOST6, listen_at("::", RDMA_PS_UDP)), RDMA_PS_UDP);
	MUST(!rdma_connect(client.id, PLAIN));
	event(&listener);
	printf("from %s, QP type %d\n", address_text(rdma_get_peer_addr(server.id)), server.id->qp_type);
	answer_and_send();
}

SCENARIO(lookup_with_own_qp_number, IB_CM)
{
	struct rdma_conn_param *reply = PLAIN;
	looked_up(RDMA_PS_UDP, PLAIN);
	reply->qp_num = 0x4242;
	SHOW("accept", rdma_accept(server.id, reply));
	event(&client);
	printf("QP number %#x qkey %#x\n", client.last.param.ud.qp_num, client.last.param.ud.qkey);
	SHOW("accept again", rdma_accept(server.id, reply));
	no_event(&client);
}

SCENARIO(lookup_destroyed_unanswered, IB_CM)
{
	looked_up(RDMA_PS_UDP, PLAIN);
	SHOW("destroy", rdma_destroy_id(server.id));
	event(&client);
}

SCENARIO(lookup_abandoned, IB_CM)
{
	looked_up(RDMA_PS_UDP, PLAIN);
	rdma_destroy_qp(client.id);
	SHOW("destroy", rdma_destroy_id(client.id));
	make_qp(&server);
	SHOW("accept", rdma_accept(server.id, PLAIN));
	no_event(&server);
	no_event(&client);
}

SCENARIO(disconnect_after_a_lookup, IB_CM)
{
	looked_up(RDMA_PS_UDP, PLAIN);
	answer_and_send();
	SHOW("disconnect", rdma_disconnect(client.id));
	show_state(&client);
	no_event(&server);
}

SCENARIO(lookup_in_the_ipoib_port_space, IB)
{
	looked_up(RDMA_PS_IPOIB, PLAIN);
	answer_and_send();
}

static void bind_datagram_end(struct end *e)
{
	open_end(e, RDMA_PS_UDP);
	MUST(!rdma_bind_addr(e->id, address(host, 0)));
}

static int join_as(struct end *e, const char *group, uint32_t flags)
{
	struct rdma_cm_join_mc_attr_ex attr = {.addr = address(group, 0), .join_flags = flags,
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS};
	return rdma_join_multicast_ex(e->id, &attr, e);
}

static void member(struct end *e, const char *group, uint32_t flags)
{
	bind_datagram_end(e);
	make_qp(e);
	MUST(!join_as(e, group, flags));
	expect(e, RDMA_CM_EVENT_MULTICAST_JOIN);
}

SCENARIO(multicast_join_event, IB_CM)
{
	const struct rdma_ud_param *group = &client.last.param.ud;
	bind_datagram_end(&client);
	SHOW("join", rdma_join_multicast(client.id, address("239.1.1.1", 0), &server));
	event(&client);
	fact("the event has the join's context", group->private_data == &server);
	printf("QP number %#x qkey %#x global %d port %d\n", group->qp_num, group->qkey,
	       group->ah_attr.is_global, group->ah_attr.port_num);
	fact("the GID ends in the group's address", !memcmp(group->ah_attr.grh.dgid.raw + 13, "\1\1\1", 3));
	SHOW("leave", rdma_leave_multicast(client.id, address("239.1.1.1", 0)));
	SHOW("leave again", rdma_leave_multicast(client.id, address("239.1.1.1", 0)));
}

SCENARIO(multicast_join_errors, IB_CM)
{
	struct rdma_cm_join_mc_attr_ex attr = {.addr = address("239.1.1.2", 0)};
	open_end(&client, RDMA_PS_UDP);
	SHOW("unbound", rdma_join_multicast(client.id, attr.addr, NULL));
	MUST(!rdma_bind_addr(client.id, address("0.0.0.0", 0)));
	SHOW("no device", rdma_join_multicast(client.id, attr.addr, NULL));
	bind_datagram_end(&client);
	SHOW("bad family", rdma_join_multicast(client.id, &(struct sockaddr){.sa_family = AF_UNIX}, NULL));
	SHOW("no address in the mask", rdma_join_multicast_ex(client.id, &attr, NULL));
	attr.comp_mask = RDMA_CM_JOIN_MC_ATTR_RESERVED;
	SHOW("unknown mask", rdma_join_multicast_ex(client.id, &attr, NULL));
	SHOW("unknown flags", join_as(&client, "239.1.1.2", RDMA_MC_JOIN_FLAG_RESERVED));
	SHOW("leave without joining", rdma_leave_multicast(client.id, attr.addr));
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(client.id, address(host, 0)));
	SHOW("connected port space", rdma_join_multicast(client.id, attr.addr, NULL));
	no_event(&client);
}

SCENARIO(leaving_withdraws_the_join_event, IB_CM)
{
	bind_datagram_end(&client);
	MUST(!rdma_join_multicast(client.id, address("239.1.1.3", 0), NULL));
	MUST(readable(client.channel->fd, WAIT_MS));
	SHOW("leave", rdma_leave_multicast(client.id, address("239.1.1.3", 0)));
	no_event(&client);
	MUST(!rdma_join_multicast(client.id, address("239.1.1.3", 0), NULL));
	SHOW("destroy while joined", rdma_destroy_id(client.id));
	no_event(&client);
}

SCENARIO(synchronous_join, IB_CM)
{
	MUST(!rdma_create_id(NULL, &client.id, NULL, RDMA_PS_UDP));
	MUST(!rdma_resolve_addr(client.id, address(host, 0), address(host, 0), WAIT_MS));
	SHOW("join", rdma_join_multicast(client.id, address("239.1.1.4", 0), NULL));
	puts(rdma_event_str(client.id->event->event));
	SHOW("destroy", rdma_destroy_id(client.id));
}

SCENARIO(joining_attaches_the_qp, IB_CM)
{
	member(&client, "239.1.1.5", RDMA_MC_JOIN_FLAG_FULLMEMBER);
	SHOW_STATUS("destroy the QP while joined", ibv_destroy_qp(client.qp));
	SHOW("leave", rdma_leave_multicast(client.id, address("239.1.1.5", 0)));
	SHOW_STATUS("destroy the QP", ibv_destroy_qp(client.qp));
}

static void deliver_to(const char *group)
{
	static struct end second = {.name = "second member"};
	member(&client, group, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
	member(&server, group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	member(&second, group, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	for (int i = 0; i < 2; i++) {
		post_recv(&client, 100);
		post_recv(&server, 100);
		post_recv(&second, 100);
	}
	post_send(&client, to_last_peer(&client), 20);
	completion(&client);
	completion(&server);
	completion(&second);
	no_completion(&client);
	SHOW("the second leaves", rdma_leave_multicast(second.id, address(group, 0)));
	post_send(&client, to_last_peer(&client), 30);
	completion(&server);
	no_completion(&second);
}

SCENARIO(multicast_delivery, IB_CM | BUILT_IN)
{
	deliver_to("239.1.1.6");
}

SCENARIO(multicast_delivery_over_ipv6, IB_CM | BUILT_IN)
{
	host = HOST6;
	deliver_to("ff0e::1:6");
}

SCENARIO(full_member_hears_itself, IB_CM | BUILT_IN)
{
	member(&client, "239.1.1.7", RDMA_MC_JOIN_FLAG_FULLMEMBER);
	post_recv(&client, 100);
	post_send(&client, to_last_peer(&client), 20);
	int received = 0;
	for (int i = 0; i < 2; i++) {
		succeed(&client);
		received += client.wc.opcode == IBV_WC_RECV;
	}
	printf("received %d\n", received);
}

SCENARIO(iwarp_has_no_datagrams, IWARP)
{
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_UD};
	bind_datagram_end(&client);
	SHOW("UD QP", rdma_create_qp(client.id, NULL, &attr));
	SHOW("join", rdma_join_multicast(client.id, address("239.1.1.8", 0), NULL));
}
