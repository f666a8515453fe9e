/* Synchronous ids, endpoints, the QP and SRQ helpers, and the inline functions of rdma_verbs.h. */
#include <rdma/rdma_verbs.h>

#include "connect.h"
#include "process.h"

static void show_held_event(struct end *e)
{
	const struct rdma_cm_event *ev = e->id->event;
	if (!ev)
		printf("%s holds no event\n", e->name);
	else
		printf("%s holds %s \"%.*s\"\n", e->name, rdma_event_str(ev->event), ev->param.conn.private_data_len,
		       ev->param.conn.private_data_len ? (const char *)ev->param.conn.private_data : "");
}

static struct ibv_qp_init_attr *small_qp(void)
{
	static struct ibv_qp_init_attr attr;
	attr = (struct ibv_qp_init_attr){.cap = {8, 8, 2, 2, 16}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
	return &attr;
}

static int endpoint(struct end *e, int flags, const char *node, int port, enum rdma_port_space ps,
		    struct ibv_qp_init_attr *attr)
{
	struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = ps}, *info;
	char service[8];
	snprintf(service, sizeof service, "%d", port);
	MUST(!rdma_getaddrinfo(node, service, &hints, &info));
	int result = rdma_create_ep(&e->id, info, NULL, attr), error = errno;
	rdma_freeaddrinfo(info);
	errno = error;
	return result;
}

static int connect_client(void)
{
	return rdma_connect(client.id, params("knock", 6));
}

/* Leaves the client blocked in rdma_connect, and the server with its request. */
static void endpoints_meet(struct background *connecting, enum rdma_port_space ps)
{
	MUST(!endpoint(&listener, RAI_PASSIVE, host, 0, ps, small_qp()));
	MUST(!rdma_listen(listener.id, 1));
	MUST(!endpoint(&client, 0, host, port_of(listener.id), ps, small_qp()));
	start_call(connecting, connect_client);
	MUST(!rdma_get_request(listener.id, &server.id));
}

static void endpoints_connected(enum rdma_port_space ps)
{
	struct background connecting;
	endpoints_meet(&connecting, ps);
	MUST(!rdma_accept(server.id, PLAIN));
	MUST(ended_within(&connecting, WAIT_MS) && !connecting.result);
	MUST(client.mr = rdma_reg_msgs(client.id, client.buf, sizeof client.buf));
	MUST(server.mr = rdma_reg_msgs(server.id, server.buf, sizeof server.buf));
}

static void show_comp(struct end *e, int (*get)(struct rdma_cm_id *, struct ibv_wc *))
{
	int count = get(e->id, &e->wc);
	printf("%s: got %d, %s, opcode %d, context %d\n", e->name, count, ibv_wc_status_str(e->wc.status),
	       e->wc.opcode, e->wc.wr_id == (uintptr_t)e);
}

SCENARIO(synchronous_resolution, ANY)
{
	SHOW("create", rdma_create_id(NULL, &client.id, NULL, RDMA_PS_TCP));
	fact("has a channel of its own", client.id->channel);
	show_held_event(&client);
	SHOW("no route", rdma_resolve_addr(client.id, NULL, address("198.51.100.9", 1), 500));
	show_held_event(&client);
	SHOW("address", rdma_resolve_addr(client.id, NULL, address(host, UNUSED_PORT), WAIT_MS));
	show_held_event(&client);
	SHOW("route", rdma_resolve_route(client.id, WAIT_MS));
	show_held_event(&client);
	SHOW("destroy", rdma_destroy_id(client.id));
}

SCENARIO(synchronous_connect_to_nobody, ANY)
{
	MUST(!endpoint(&client, 0, host, UNUSED_PORT, RDMA_PS_TCP, small_qp()));
	SHOW("connect", rdma_connect(client.id, NULL));
	rdma_destroy_ep(client.id);
}

SCENARIO(synchronous_reject, IB_CM)
{
	struct background connecting;
	endpoints_meet(&connecting, RDMA_PS_TCP);
	SHOW("reject", rdma_reject(server.id, "go away", 8));
	show_call("connect", &connecting, WAIT_MS);
	show_held_event(&client);
}

SCENARIO(endpoints, ANY)
{
	struct background connecting;
	endpoints_meet(&connecting, RDMA_PS_TCP);
	show_held_event(&server);
	fact("the listener has a QP", listener.id->qp);
	fact("the server has a QP, CQs and channels", server.id->qp && server.id->send_cq && server.id->recv_cq &&
	     server.id->send_cq_channel && server.id->recv_cq_channel);
	fact("and an event channel of its own", server.id->channel != listener.id->channel);
	show_call("connect", &connecting, QUIET_MS);
	SHOW("accept", rdma_accept(server.id, params("enter", 6)));
	show_held_event(&server);
	show_call("connect", &connecting, WAIT_MS);
	show_held_event(&client);
	rdma_destroy_ep(listener.id);
	rdma_destroy_ep(server.id);
	SHOW("disconnect", rdma_disconnect(client.id));
	show_held_event(&client);
	rdma_destroy_ep(client.id);
}

SCENARIO(endpoint_without_a_qp, ANY)
{
	SHOW("active", endpoint(&client, 0, host, UNUSED_PORT, RDMA_PS_TCP, NULL));
	fact("has a device and no QP", client.id->verbs && !client.id->qp);
	SHOW("passive", endpoint(&listener, RAI_PASSIVE, host, 0, RDMA_PS_TCP, NULL));
	SHOW("on the same port", endpoint(&server, RAI_PASSIVE, host, port_of(listener.id), RDMA_PS_TCP, NULL));
	SHOW("no route", endpoint(&server, 0, "198.51.100.9", 1, RDMA_PS_TCP, NULL));
	rdma_destroy_ep(client.id);
	rdma_destroy_ep(listener.id);
}

SCENARIO(inline_messages, ANY)
{
	endpoints_connected(RDMA_PS_TCP);
	strcpy(client.buf, "registered");
	SHOW("post_recv", rdma_post_recv(server.id, &server, server.buf, 32, server.mr));
	SHOW("post_recv", rdma_post_recv(server.id, &server, server.buf + 32, 32, server.mr));
	SHOW("post_send", rdma_post_send(client.id, &client, client.buf, 11, client.mr, 0));
	SHOW("post_send inline", rdma_post_send(client.id, &client, "inline", 7, NULL, IBV_SEND_INLINE));
	for (int i = 0; i < 2; i++) {
		show_comp(&client, rdma_get_send_comp);
		show_comp(&server, rdma_get_recv_comp);
	}
	printf("%s, %s\n", server.buf, server.buf + 32);
	SHOW("dereg", rdma_dereg_mr(client.mr));
}

SCENARIO(inline_read_and_write, ANY)
{
	endpoints_connected(RDMA_PS_TCP);
	struct ibv_mr *writable = rdma_reg_write(server.id, server.buf, 64);
	struct ibv_mr *legible = rdma_reg_read(server.id, server.buf, 64);
	/* iWARP delivers a READ's data as a remote write. */
	struct ibv_mr *sink = rdma_reg_write(client.id, client.buf + 100, 64);
	MUST(writable && legible && sink);
	strcpy(client.buf, "there and back");
	SHOW("post_write", rdma_post_write(client.id, &client, client.buf, 15, client.mr, 0, (uintptr_t)server.buf, writable->rkey));
	show_comp(&client, rdma_get_send_comp);
	SHOW("post_read", rdma_post_read(client.id, &client, client.buf + 100, 15, sink, 0, (uintptr_t)server.buf, legible->rkey));
	show_comp(&client, rdma_get_send_comp);
	puts(client.buf + 100);
}

SCENARIO(inline_vectors, ANY)
{
	endpoints_connected(RDMA_PS_TCP);
	struct ibv_sge from[] = {span(&client, 4, 4), span(&client, 0, 4)}, to[] = {span(&server, 0, 2), span(&server, 8, 6)};
	strcpy(client.buf, "abcdefgh");
	SHOW("post_recvv", rdma_post_recvv(server.id, &server, to, 2));
	SHOW("post_sendv", rdma_post_sendv(client.id, &client, from, 2, 0));
	show_comp(&client, rdma_get_send_comp);
	show_comp(&server, rdma_get_recv_comp);
	printf("%s, %s\n", server.buf, server.buf + 8);
}

SCENARIO(datagram_endpoints, IB_CM)
{
	endpoints_connected(RDMA_PS_UDP);
	struct rdma_ud_param *peer = &client.id->event->param.ud;
	struct ibv_ah *ah = ibv_create_ah(client.id->pd, &peer->ah_attr);
	MUST(ah);
	printf("QP types %d and %d\n", client.id->qp->qp_type, server.id->qp->qp_type);
	strcpy(client.buf, "datagram");
	MUST(!rdma_post_recv(server.id, &server, server.buf, 100, server.mr));
	SHOW("post_ud_send", rdma_post_ud_send(client.id, &client, client.buf, 9, client.mr, 0, ah, peer->qp_num));
	show_comp(&client, rdma_get_send_comp);
	show_comp(&server, rdma_get_recv_comp);
	puts(server.buf + GRH_SIZE);
}

static void bind_client(void)
{
	open_end(&client, RDMA_PS_TCP);
	MUST(!rdma_bind_addr(client.id, address(host, 0)));
}

SCENARIO(qp_helper_makes_cqs, ANY)
{
	struct ibv_qp_init_attr *attr = small_qp();
	bind_client();
	SHOW("create", rdma_create_qp(client.id, NULL, attr));
	struct rdma_cm_id *id = client.id;
	fact("two CQs, each with a channel", id->send_cq != id->recv_cq &&
	     id->send_cq->channel == id->send_cq_channel && id->recv_cq->channel == id->recv_cq_channel);
	fact("their context is the id", id->send_cq->cq_context == id && id->recv_cq->cq_context == id);
	fact("the QP uses them and the id's PD", id->qp->send_cq == id->send_cq && id->qp->pd == id->pd);
	fact("capacities are written back", attr->cap.max_send_wr >= 8 && attr->cap.max_inline_data >= 16);
	rdma_destroy_qp(id);
	fact("anything left", id->qp || id->send_cq || id->recv_cq || id->send_cq_channel || id->recv_cq_channel);
	SHOW("create again", rdma_create_qp(id, NULL, small_qp()));
}

SCENARIO(qp_helper_errors, ANY)
{
	struct ibv_qp_init_attr *attr = small_qp();
	bind_client();
	open_device(&server);
	SHOW("PD of another context", rdma_create_qp(client.id, server.pd, attr));
	attr->cap.max_send_sge = 100000;
	SHOW("too many SGEs", rdma_create_qp(client.id, NULL, attr));
	fact("anything left", client.id->qp || client.id->send_cq || client.id->recv_cq);
	struct ibv_pd *pd = ibv_alloc_pd(client.id->verbs);
	SHOW("the program's PD", rdma_create_qp(client.id, pd, small_qp()));
	fact("the id and the QP have it", client.id->pd == pd && client.id->qp->pd == pd);
}

SCENARIO(extended_qp_helper, ANY)
{
	struct ibv_qp_init_attr_ex attr = {.cap = {8, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	bind_client();
	SHOW("create", rdma_create_qp_ex(client.id, &attr));
	fact("uses the id's PD", client.id->qp->pd == client.id->pd && attr.pd == client.id->pd);
	fact("and new CQs", attr.send_cq == client.id->send_cq && attr.recv_cq == client.id->recv_cq);
}

SCENARIO(srq_helper, ANY)
{
	struct ibv_srq_init_attr shared = {.attr = {.max_wr = 8, .max_sge = 1}};
	requested(PLAIN);
	SHOW("create", rdma_create_srq(server.id, NULL, &shared));
	SHOW("QP", rdma_create_qp(server.id, NULL, small_qp()));
	fact("the QP uses the SRQ", server.id->qp->srq == server.id->srq);
	MUST(server.mr = rdma_reg_msgs(server.id, server.buf, 64));
	SHOW("post_recv", rdma_post_recv(server.id, &server, server.buf, 64, server.mr));
	MUST(!rdma_accept(server.id, PLAIN));
	expect(&client, RDMA_CM_EVENT_ESTABLISHED);
	post_send(&client, SEND, 10);
	show_comp(&server, rdma_get_recv_comp);
	rdma_destroy_qp(server.id);
	rdma_destroy_srq(server.id);
	fact("the id has an SRQ", server.id->srq);
}

SCENARIO(xrc_helpers_without_xrc, ANY)
{
	struct ibv_srq_init_attr_ex shared = {.attr = {.max_wr = 8, .max_sge = 1},
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE, .srq_type = IBV_SRQT_XRC};
	bind_client();
	SHOW("XRC SRQ", rdma_create_srq_ex(client.id, &shared));
	fact("anything left", client.id->srq || client.id->recv_cq || client.id->recv_cq_channel);
}
