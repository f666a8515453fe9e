/* The unreliable transports, UC and UD, with address handles and multicast groups. */
#include "work.h"

static struct ibv_send_wr to_server(uint32_t qkey)
{
	return datagram(&client, path_to_host(&client), server.qp->qp_num, qkey);
}

/* Some devices refuse such a request when it is posted, and others complete it with an error. */
static bool is_refused(struct ibv_send_wr wr, int len)
{
	return try_send(&client, wr, len) || (poll_within(&client, 2000) && client.wc.status);
}

SCENARIO(uc_transfers, IB_CM)
{
	pair(IBV_QPT_UC);
	exchange(&client, &server);
	struct ibv_send_wr write = remote(IBV_WR_RDMA_WRITE_WITH_IMM, &server);
	write.imm_data = htonl(9);
	memset(client.buf, 'u', 2500);
	post_recv(&server, 0);
	post_send(&client, write, 2500);
	completion(&client);
	completion(&server);
	fact("written", filled_with(server.buf, 'u', 2500));
}

SCENARIO(uc_has_no_read, IB_CM | BUILT_IN)
{
	pair(IBV_QPT_UC);
	fact("READ is refused", is_refused(remote(IBV_WR_RDMA_READ, &server), 8));
	pair(IBV_QPT_UC);
	fact("an atomic is refused", is_refused(remote(IBV_WR_ATOMIC_FETCH_AND_ADD, &server), 8));
}

SCENARIO(uc_drops_what_it_cannot_take, IB_CM)
{
	pair(IBV_QPT_UC);
	struct ibv_send_wr write = remote(IBV_WR_RDMA_WRITE, &server);
	write.wr.rdma.rkey ^= 1;
	memset(client.buf, 'u', 8);
	post_send(&client, SEND, 8);
	completion(&client);
	post_send(&client, write, 8);
	completion(&client);
	no_completion(&server);
	fact("the target is untouched", filled_with(server.buf, 0, 8));
	show_state(&server);
	exchange(&client, &server);
}

SCENARIO(datagram_completion, IB_CM)
{
	pair(IBV_QPT_UD);
	struct ibv_send_wr wr = to_server(QKEY);
	wr.opcode = IBV_WR_SEND_WITH_IMM, wr.imm_data = htonl(5);
	strcpy(client.buf, "payload");
	post_recv(&server, GRH_SIZE + 8);
	post_send(&client, wr, 8);
	completion(&client);
	completion(&server);
	printf("\"%s\" after the header, pkey index %d\n", server.buf + GRH_SIZE, server.wc.pkey_index);
	fact("has a GRH", server.wc.wc_flags & IBV_WC_GRH);
	fact("names the sender", server.wc.src_qp == client.qp->qp_num && server.wc.slid == port_attr(&client).lid);
}

SCENARIO(ipv4_header_stands_for_the_grh, ROCE)
{
	const unsigned char *ip = (unsigned char *)server.buf + GRH_SIZE - 20;
	pair(IBV_QPT_UD);
	struct ibv_ah_attr path = path_to_host(&client);
	path.grh.traffic_class = 0x28;
	post_recv(&server, 100);
	post_send(&client, datagram(&client, path, server.qp->qp_num, QKEY), 8);
	succeed(&server);
	printf("version %#x tos %#x ttl %d protocol %d from %d.%d.%d.%d\n", ip[0], ip[1], ip[8], ip[9], ip[12], ip[13], ip[14], ip[15]);
}

SCENARIO(reply_from_the_completion, IB_CM)
{
	pair(IBV_QPT_UD);
	post_recv(&server, 100);
	post_recv(&client, 100);
	post_send(&client, to_server(QKEY), 8);
	succeed(&client);
	succeed(&server);
	struct ibv_ah *ah = ibv_create_ah_from_wc(server.pd, &server.wc, (struct ibv_grh *)server.buf, 1);
	MUST(ah);
	post_send(&server, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ah, server.wc.src_qp, QKEY}}, 12);
	completion(&client);
}

SCENARIO(datagrams_that_are_dropped, IB_CM)
{
	pair(IBV_QPT_UD);
	post_send(&client, to_server(QKEY), 1);
	completion(&client);
	no_completion(&server);
	post_recv(&server, 100);
	post_send(&client, to_server(QKEY + 1), 2);
	completion(&client);
	post_send(&client, datagram(&client, path_to_host(&client), 0xfffff0, QKEY), 3);
	completion(&client);
	post_send(&client, to_server(QKEY), 4);
	completion(&server);
}

SCENARIO(high_qkey_means_the_qps_own, IB_CM)
{
	pair(IBV_QPT_UD);
	post_recv(&server, 100);
	post_send(&client, to_server(0x80000000), 4);
	fact("delivered", poll_within(&server, 2000));
}

SCENARIO(datagram_larger_than_the_mtu, IB_CM)
{
	pair(IBV_QPT_UD);
	int mtu = 128 << port_attr(&client).active_mtu;
	post_recv(&server, sizeof server.buf);
	post_recv(&server, sizeof server.buf);
	post_send(&client, to_server(QKEY), mtu);
	succeed(&client);
	succeed(&server);
	fact("the MTU arrives", server.wc.byte_len == GRH_SIZE + (unsigned)mtu);
	fact("a byte more is refused", is_refused(to_server(QKEY), mtu + 1));
	no_completion(&server);
}

SCENARIO(no_room_for_the_grh, IB_CM)
{
	pair(IBV_QPT_UD);
	post_recv(&server, GRH_SIZE + 7);
	post_send(&client, to_server(QKEY), 8);
	completion(&client);
	completion(&server);
}

SCENARIO(ud_has_no_write, IB_CM | BUILT_IN)
{
	pair(IBV_QPT_UD);
	struct ibv_send_wr wr = to_server(QKEY);
	wr.opcode = IBV_WR_RDMA_WRITE;
	fact("WRITE is refused", is_refused(wr, 8));
}

SCENARIO(send_queue_error, IB_CM)
{
	pair(IBV_QPT_UD);
	MUST(!try_send_list(&client, to_server(QKEY), &(struct ibv_sge){(uintptr_t)client.buf, 8, client.mr->lkey ^ 1}, 1));
	completion(&client);
	show_state(&client);
	SHOW_STATUS("back to RTS", set_state(&client, IBV_QPS_RTS));
}

SCENARIO(address_handles, IB_CM)
{
	open_device(&client);
	struct ibv_ah_attr path = path_to_host(&client), nowhere = path;
	nowhere.port_num = 9;
	SHOW_POINTER("no such port", ibv_create_ah(client.pd, &nowhere));
	SHOW_POINTER("by LID alone", ibv_create_ah(ibv_alloc_pd(client.verbs), &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}));
	struct ibv_ah *ah = ibv_create_ah(client.pd, &path);
	fact("has its PD", ah->pd == client.pd && ah->context == client.verbs);
	SHOW_STATUS("PD", ibv_dealloc_pd(client.pd));
	SHOW_STATUS("handle", ibv_destroy_ah(ah));
	SHOW_STATUS("PD", ibv_dealloc_pd(client.pd));
}

SCENARIO(multicast_attachment, IB_CM)
{
	const union ibv_gid group = {.raw = {0xff, 0x0e, [15] = 0x51}}, unicast = {.raw = {0xfe, 0x80, [15] = 1}};
	create_qp(&client, IBV_QPT_UD);
	create_qp(&server, IBV_QPT_RC);
	advance(&client, &client, IBV_QPS_RTS);
	SHOW_STATUS("a connected QP", ibv_attach_mcast(server.qp, &group, 0xc001));
	SHOW_STATUS("not a group", ibv_attach_mcast(client.qp, &unicast, 0xc001));
	SHOW_STATUS("detach first", ibv_detach_mcast(client.qp, &group, 0xc001));
	SHOW_STATUS("attach", ibv_attach_mcast(client.qp, &group, 0xc001));
	SHOW_STATUS("attach again", ibv_attach_mcast(client.qp, &group, 0xc001));
	SHOW_STATUS("destroy the QP", ibv_destroy_qp(client.qp));
	SHOW_STATUS("detach", ibv_detach_mcast(client.qp, &group, 0xc001));
	SHOW_STATUS("destroy the QP", ibv_destroy_qp(client.qp));
}
